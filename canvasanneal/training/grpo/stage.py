"""Algorithm 1 as a stage of a run: what it logs, and what it keeps in order to resume."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from canvasanneal import distributed
from canvasanneal.errors import InputError, RunError
from canvasanneal.methods.loading import get_guidance
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.rl.guidance import revises
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.runs import upgrade
from canvasanneal.runs.checkpoint import Checkpoint
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.engines.base import Engine, twin
from canvasanneal.training.grpo.actor import Actor
from canvasanneal.training.grpo.learner import Learner
from canvasanneal.training.grpo.loop import anneal
from canvasanneal.training.grpo.metrics import reward_faults, round_metrics, round_samples
from canvasanneal.training.grpo.supervised import supervised_terms
from canvasanneal.training.stage import Logs, Stage

logger = logging.getLogger(__name__)


class Reinforcement(Stage):
    label = "RL"
    rollouts: Rollouts

    def __init__(
        self, config: TrainConfig, problems: Sequence[Problem], skeleton: Policy, grader: Grader
    ) -> None:
        self.config, self.steps, self.steps_per_round = config, config.steps, config.updates_per_round
        self.actor, self.learner = Actor(config, problems, skeleton, grader), Learner(config, skeleton)
        self.guidance = guidance = get_guidance(config.guidance.name)
        guidance.config, guidance.mask_id, guidance.actor = config, skeleton.mask_id, self.actor
        self._refuse_maskings(skeleton)
        self._reference_tensors: list[tuple[str, Tensor]] = []
        self._round_metrics: dict[str, Any] = {}
        untraced = sum(not problem.example.has_trace for problem in problems)
        if untraced and (config.curriculum.p_pure < 1 or revises(guidance)):
            logger.warning(
                "%d of %d examples have no trace, and run from a blank canvas", untraced, len(problems)
            )

    def begin(self, engine: Engine, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            starts = self.actor.starts((checkpoint.step - 1) // self.steps_per_round)
            self.rollouts = Rollouts.restore(starts, checkpoint.tensor, checkpoint.shard_of)
            record = checkpoint.record["stage"]
            self._round_metrics, self.guidance.state = record["round"], record["guidance"]
        if self.config.objective.kl_weight > 0:
            with engine.whole_policy() as policy:
                weights = {
                    name: (
                        engine.stored.join(name, checkpoint.tensor, "reference/")
                        if checkpoint
                        else weight.detach().clone()
                    ).to(weight.device)
                    for name, weight in engine.trained.items()
                }
                self.learner.scorer.reference = twin(policy, weights)
            for name, weight in weights.items():
                self._reference_tensors += engine.stored.split(name, weight, "reference/")
        if checkpoint:
            scorer, updates = self.learner.scorer, len(self.config.steps_of(starts[0].round))
            has_ratio, has_reference = scorer.objective.has_ratio, scorer.reference is not None
            if upgrade.lacks_scores(self.rollouts, updates, has_ratio, has_reference):
                with engine.whole_policy() as policy:
                    self.rollouts = scorer.with_frozen_scores(policy, self.rollouts)

    def updates(self, engine: Engine, done: int) -> Iterator[Logs]:
        begun, rounds = (-(-steps // self.steps_per_round) for steps in (done, self.steps))
        for step in range(done + 1, min(begun * self.steps_per_round, self.steps) + 1):  # of a stored round
            yield self._logs(self.learner.update(engine, step, self.rollouts))
        latest, to_come = None, range(begun, rounds)
        for rollouts, learned in anneal(engine, self.guidance, self.actor, self.learner, to_come):
            self.rollouts = rollouts
            yield self._logs(learned) if rollouts is latest else self._first_logs(learned)
            latest = rollouts

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.rollouts.tensors()
        yield from self._reference_tensors

    def record(self) -> Any:
        return {"round": self._round_metrics, "guidance": self.guidance.state}

    def _refuse_maskings(self, skeleton: Policy) -> None:
        config = self.config
        if not self.learner.scorer.objective.replays:
            skeleton.require_mask(
                f"the objective {config.objective.name}", "set objective.name to trajectory"
            )
        for term in supervised_terms(config):
            skeleton.require_mask(f"objective.{term}", "set it to 0")
        if self.guidance.needs_mask:
            skeleton.require_mask(f"the guidance {config.guidance.name}", "set guidance.name to canvasanneal")

    def _logs(self, learned: dict[str, Any], seconds: float = 0.0, samples: Sequence[dict] = ()) -> Logs:
        number = self.rollouts.starts[0].round + 1
        for name in learned.keys() & self._round_metrics.keys():
            raise InputError(f"the objective logs {name}, which the run logs too: rename it")
        return Logs({"round": number, **learned, **self._round_metrics, "rollout_time": seconds}, samples)

    def _first_logs(self, learned: dict[str, Any]) -> Logs:
        """The logs of a round's first update, which also describe the round."""
        skeleton, task, rollouts = self.actor.skeleton, self.actor.grader.task, self.rollouts
        seconds, self.actor.seconds = max(distributed.gather(self.actor.seconds)), 0.0
        grades = [grade for group in rollouts.attempts for _, grade in group]
        turns = sum(grade.transcript.turns if grade.transcript else 1 for grade in grades)
        self._round_metrics = {
            **round_metrics(rollouts, skeleton, task),
            "rollouts": self._round_metrics.get("rollouts", 0) + len(grades),
            "tokens_per_second": turns * self.config.sampling.length / seconds,
            **self._guidance_numbers(),
        }
        self.reward_faults = reward_faults(rollouts)
        if errors := [grade.error for group in rollouts.grades for grade in group if grade.error]:
            message = "round %d: %d completions have no reward, and are left out: %s"
            logger.warning(message, rollouts.starts[0].round + 1, len(errors), errors[0])
        samples = round_samples(rollouts, skeleton, task, self.config.log_all_groups)
        return self._logs(learned, seconds, samples)

    def _guidance_numbers(self) -> dict[str, float]:
        """The numbers in the guidance's state. One that a checkpoint would change fails at once."""
        try:
            stored = json.loads(json.dumps(self.guidance.state))
        except (TypeError, ValueError) as error:
            raise RunError(f"the guidance's state must hold only JSON values: {error}") from error
        if stored != self.guidance.state:
            raise RunError(
                "the guidance's state would change in a checkpoint: use text keys, lists and no NaN"
            )
        return {name: value for name, value in stored.items() if isinstance(value, int | float)}
