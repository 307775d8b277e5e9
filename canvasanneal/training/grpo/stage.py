"""CanvasAnneal: Algorithm 1, with μ updates from each round of rollouts."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from canvasanneal import distributed
from canvasanneal.errors import RunError
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.engines.base import Engine, twin
from canvasanneal.training.grpo.actor import Grades
from canvasanneal.training.grpo.guidance.base import GUIDES
from canvasanneal.training.grpo.learner import Learner
from canvasanneal.training.grpo.metrics import Round, Scored, completions_of, round_metrics, round_samples
from canvasanneal.training.keyed import Stream
from canvasanneal.training.stage import Outcome, Stage

logger = logging.getLogger(__name__)


class Reinforcement(Stage):
    label = "RL"
    buffer: Round

    def __init__(
        self, config: TrainConfig, problems: Sequence[Problem], skeleton: Policy, grader: Grader
    ) -> None:
        self.config, self.problems = config, problems
        self.steps, self.steps_per_round = config.steps, config.updates_per_round
        self.guide = GUIDES[config.guidance.name](config, grader)
        self.learner = Learner(config, skeleton.mask_id, skeleton.block_size)
        self.reference_weights: dict[str, Tensor] = {}
        self.round_metrics: dict[str, Any] = {}
        untraced = sum(not problem.example.trace for problem in problems)
        if untraced and (config.curriculum.p_pure < 1 or config.guidance.name == "igpo"):
            logger.warning(
                "%d of %d examples have no trace, and run from a blank canvas", untraced, len(problems)
            )

    def update(self, engine: Engine, step: int) -> Outcome:
        started = time.perf_counter()
        number, place = divmod(step - 1, self.steps_per_round)
        problems = self.problems_of(number)
        samples: tuple[dict[str, Any], ...] = ()
        rollout_time = 0.0
        if place == 0:
            try:
                with engine.whole_policy() as policy:
                    samples, rollout_time = self._collect(policy, number, problems)
            except RunError as error:
                raise RunError(f"the rollouts of training step {step} failed: {error}") from error
        learned = self.learner.update(engine, step, problems, self.buffer)
        times = {"rollout_time": rollout_time, "update_time": time.perf_counter() - started - rollout_time}
        return Outcome({"round": number + 1, **learned, **self.round_metrics, **times}, samples)

    def _collect(
        self, policy: Policy, number: int, problems: Sequence[Problem]
    ) -> tuple[tuple[dict[str, Any], ...], float]:
        """Lines 3 to 17: fill the buffer. Returns some samples, and the longest time that a rank sampled."""
        assert policy.tokenizer is not None
        started = time.perf_counter()
        plans = self.guide.plan(policy, number, problems)
        slots = distributed.my_share([plan.expected_work for plan in plans])
        groups, grading = self.guide.roll_out(policy, [plans[slot] for slot in slots])
        seconds = time.perf_counter() - started

        # While the rewards are graded, score the completions for all of this round's updates.
        mine = [
            (slot, problems[slot], completions_of(group, policy.stop_ids))
            for slot, group in zip(slots, groups, strict=True)
        ]
        frozen = self.learner.frozen_scores(policy, self.config.steps_of(number), mine)
        parts = zip(slots, groups, grading(), frozen, strict=True)
        scored = distributed.merge(
            {slot: Scored(group, grades, *scores) for slot, group, grades, scores in parts}
        )
        self.buffer = Round.of(scored, policy.stop_ids)

        grades, seconds = [each.grades for each in scored], max(distributed.gather(seconds))
        self.guide.observe(number, plans, grades)
        self.round_metrics = (
            round_metrics(plans, grades, self.buffer) | self._throughput(grades, seconds) | self.guide.state
        )
        _warn_of_failed_rewards(number, grades)
        return round_samples(plans, scored, policy.tokenizer), seconds

    def problems_of(self, number: int) -> list[Problem]:
        batch = Stream.RL_ORDER.batch(self.config.seed, number, self.config.batch_size, len(self.problems))
        return [self.problems[index] for index in batch]

    def begin(self, engine: Engine, stored: Callable[[str], Tensor] | None, record: Any) -> None:
        if stored:
            self.buffer = Round.restore(stored)
            self.round_metrics, self.guide.state = record["round"], record["guidance"]
        if self.config.objective.kl_weight > 0:
            with engine.whole_policy() as policy:
                self.reference_weights = {
                    name: stored(f"reference/{name}").to(weight.device) if stored else weight.detach().clone()
                    for name, weight in engine.trained.items()
                }
                self.learner.reference = twin(policy, self.reference_weights)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.buffer.tensors()
        yield from ((f"reference/{name}", weight) for name, weight in self.reference_weights.items())

    def record(self) -> Any:
        return {"round": self.round_metrics, "guidance": self.guide.state}

    def _throughput(self, grades: Sequence[Grades], seconds: float) -> dict[str, Any]:
        rollouts = sum(group.sampled for group in grades)
        return {
            "rollouts": self.round_metrics.get("rollouts", 0) + rollouts,
            "tokens_per_second": rollouts * self.config.sampling.length / seconds,
        }


def _warn_of_failed_rewards(number: int, grades: Sequence[Grades]) -> None:
    if errors := [score.error for group in grades for score in group.scores if score.error]:
        logger.warning(
            "round %d: %d completions have no reward, and are left out: %s",
            number + 1,
            len(errors),
            errors[0],
        )
