"""From problems to rollouts: each round's groups, and their completions on this rank."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch

from canvasanneal import distributed
from canvasanneal.errors import RunError
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.rl.likelihood import live_positions
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.sampling.batcher import text_settings
from canvasanneal.sampling.sampler import sample
from canvasanneal.tasks.rewards.functions import TrainerState
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.keyed import Stream


@dataclass
class Actor:
    config: TrainConfig
    problems: Sequence[Problem]
    skeleton: Policy
    grader: Grader
    seconds: float = 0.0
    """Spent on sampling so far, on this rank."""

    def starts(self, number: int) -> list[Start]:
        """The groups of a round, on blank canvases."""
        config, length = self.config, self.config.sampling.length
        assert self.skeleton.tokenizer is not None
        order = Stream.RL_ORDER.batch(config.seed, number, config.batch_size, len(self.problems))
        problems = [self.problems[index] for index in order]
        traces = self.skeleton.tokenizer.encode_batch([problem.example.trace or "" for problem in problems])
        return [
            Start(
                example=problem.example,
                prompt=problem.prompt,
                trace=trace[: length - config.curriculum.reserve],
                canvas_N=torch.full((length,), self.skeleton.mask_id),
                round=number,
                slot=slot,
                key=number * len(problems) + slot,
                progress=config.progress(number),
                rng=Stream.CURRICULUM.rng(config.seed, number, slot),
            )
            for slot, (problem, trace) in enumerate(zip(problems, traces, strict=True))
        ]

    def my_share(self, starts: Sequence[Start]) -> list[Start]:
        """Dealt by the tokens in a denoising step, times the positions left to fill."""
        work = [
            (len(start.prompt) + len(start.canvas_N))
            * (int((start.canvas_N == self.skeleton.mask_id).sum()) + 1)
            for start in starts
        ]
        return [starts[slot] for slot in distributed.my_share(work)]

    def sample(self, policy: Policy, starts: Sequence[Start], group_size: int | None = None) -> Rollouts:
        """Completions of each start's canvas. Their grading begins at once."""
        assert policy.tokenizer is not None
        config, size, began = self.config, group_size or self.config.group_size, time.perf_counter()
        done = starts[0].round * config.updates_per_round if starts else 0
        try:
            samples = sample(
                policy,
                [start.prompt for start in starts],
                canvases=[start.canvas_N for start in starts],
                keys=[start.key for start in starts],
                group_size=size,
                seed=config.seed,
                **asdict(text_settings(policy, config.sampling)),
            )
        except RunError as error:
            raise RunError(f"the rollouts of training step {done + 1} failed: {error}") from error
        self.seconds += time.perf_counter() - began
        grading = self.grader.submit(
            [policy.tokenizer.decode(row) for row in samples.tokens.tolist()],
            [start.example for start in starts for _ in range(size)],
            list(map(policy.tokenizer.live_ids, samples.tokens)) if config.task.rewards else None,
            TrainerState(done, config.steps),
        )
        tokens_BGN = samples.tokens.view(len(starts), size, config.sampling.length)
        return Rollouts(
            starts=list(starts),
            tokens_BGN=tokens_BGN,
            commit_step_BGN=samples.commit_step.view_as(tokens_BGN),
            logprobs_BGN=samples.logprobs.view_as(tokens_BGN),
            live_BGN=live_positions(tokens_BGN, policy.stop_ids),
            counted_BGN=torch.ones_like(tokens_BGN, dtype=torch.bool),
            grading=grading,
            dropped=[[] for _ in starts],
        )

    def gather(self, mine: Rollouts) -> Rollouts:
        """Every rank holds the whole round, so that any number of ranks can resume from it."""
        return Rollouts.join(distributed.gather(mine))
