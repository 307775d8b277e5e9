"""The rollouts of problems: each round's groups, and their completions. All ranks call each method.

Shapes: B groups, G completions a group, N canvas positions.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product

import numpy as np
import torch
from torch import Tensor

from canvasanneal import distributed
from canvasanneal.conversation import read_reply
from canvasanneal.errors import RunError
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.rl.contexts import Contexts
from canvasanneal.rl.likelihood import (
    IGNORED,
    before_certain_end,
    blank_view,
    live_positions,
    one_step_entropy,
)
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.sampling.batcher import fit_settings, text_settings
from canvasanneal.sampling.budget import tokens_run
from canvasanneal.sampling.sampler import sample
from canvasanneal.tasks.rewards.functions import TrainerState
from canvasanneal.tasks.rewards.grading import Grade, Grader
from canvasanneal.training.batching import frozen_logprobs
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.keyed import Stream
from canvasanneal.training.order import Order

_LONGEST_TOKEN = 256  # characters, so that no more of a trace is tokenised than a canvas could hold
_RETRY_KEYS = 1 << 48  # beyond every group's own key


@dataclass
class Actor:
    config: TrainConfig
    problems: Sequence[Problem]
    skeleton: Policy
    grader: Grader
    seconds: float = 0.0
    """The time spent on sampling so far, on this rank."""

    def __post_init__(self) -> None:
        subsets = [problem.example.subset for problem in self.problems]
        self._order = Order(Stream.RL_ORDER, self.config.seed, subsets, self.config.task)

    def starts(self, number: int) -> list[Start]:
        """The groups of a round, on blank canvases."""
        config, length = self.config, self.config.sampling.length
        assert self.skeleton.tokenizer is not None
        order = self._order.batch(number, config.batch_size)
        problems = [self.problems[index] for index in order]
        texts = (problem.opening.rest(problem.example.trace or "") for problem in problems)
        traces = self.skeleton.tokenizer.encode_batch([text[: length * _LONGEST_TOKEN] for text in texts])
        return [
            Start(
                example=problem.example,
                prompt=problem.prompt,
                opening=problem.opening.text,
                trace=trace[: length - config.curriculum.reserve],
                canvas_N=torch.full((length,), self.skeleton.mask_id),
                round=number,
                slot=slot,
                key=number * len(problems) + slot,
                progress=config.progress(number),
                is_last=config.ends_curriculum(number),
                rng=Stream.CURRICULUM.rng(config.seed, number, slot),
            )
            for slot, (problem, trace) in enumerate(zip(problems, traces, strict=True))
        ]

    def sample(self, policy: Policy, starts: Sequence[Start], size: int) -> Rollouts:
        """`size` completions of each start's canvas, on every rank. Their grading begins at once."""
        tokens_BGN, commit_step_BGN, logprobs_BGN, entropy_BGN = self._denoise(policy, starts, size)
        live_BGN = live_positions(tokens_BGN, policy.stop_ids)
        return Rollouts(
            starts=list(starts),
            tokens_BGN=tokens_BGN,
            commit_step_BGN=commit_step_BGN,
            logprobs_BGN=logprobs_BGN,
            entropy_BGN=entropy_BGN,
            live_BGN=live_BGN,
            counted_BGN=before_certain_end(logprobs_BGN, live_BGN, self.config.objective.certainty),
            grading=self._grade(starts, tokens_BGN, commit_step_BGN),
        )

    def retry(self, start: Start, attempt: int) -> Start:
        """A start of the same group, with noise and an `rng` of its own for each attempt from 0."""
        size = self.config.group_size
        key = _RETRY_KEYS * (1 + attempt // size) + start.key * size + attempt % size
        return replace(start, key=key, rng=Stream.HINTS.rng(self.config.seed, start.key, attempt))

    def resample(self, policy: Policy, rollouts: Rollouts, starts: Sequence[Start]) -> Rollouts:
        """One graded completion of each start. The round's metrics count them, kept or not."""
        retries = self.sample(policy, starts, 1).graded()
        for start, attempts in zip(starts, retries.attempts, strict=True):
            rollouts.attempts[start.slot] += attempts
        return retries

    def trace_logprobs(self, policy: Policy, starts: Sequence[Start]) -> list[Tensor]:
        """The log-probability of each token of each trace, from a blank canvas or else causally."""
        config, views = self.config, []
        for start in (starts[turn] for turn in distributed.my_turns(len(starts))):
            trace_N = np.pad(
                start.trace, (0, len(start.canvas_N) - len(start.trace)), constant_values=IGNORED
            )
            views.append(
                blank_view(
                    Contexts.shared(start.prompt.numpy(), 1),
                    trace_N[None],
                    policy.mask_id,
                    config.sampling.causal,
                )
            )
        scores = distributed.in_turn_order(frozen_logprobs(policy, views, config.engine.micro_batch_tokens))
        return [row[0, : len(start.trace)] for start, row in zip(starts, scores, strict=True)]

    def entropies(self, policy: Policy, starts: Sequence[Start], completions_BN: Tensor) -> list[Tensor]:
        """The entropy [N] of that same prediction at each position of a completion of each start."""
        return distributed.in_turn_order(
            one_step_entropy(
                policy, starts[b].prompt.numpy(), completions_BN[b].numpy(), self.config.sampling.causal
            )
            for b in distributed.my_turns(len(starts))
        )

    def _denoise(self, policy: Policy, starts: Sequence[Start], size: int) -> list[Tensor]:
        """The fields of `Samples`, each [B, G, N]. The rows are dealt to the ranks by what they cost."""
        config, began, sampling = self.config, time.perf_counter(), fit_settings(policy, self.config.sampling)
        costs = [tokens_run(policy, sampling, len(start.prompt), start.canvas_N) for start in starts]
        shares = distributed.deal_rows(costs, size, distributed.size())
        try:
            samples = sample(
                policy,
                [start.prompt for start in starts],
                canvases=[start.canvas_N for start in starts],
                keys=[start.key for start in starts],
                group_size=size,
                seed=config.seed,
                rows=shares[distributed.rank()],
                hints=True,
                config=text_settings(policy, config.sampling),
            )
        except RunError as error:
            step = starts[0].round * config.updates_per_round + 1
            raise RunError(f"the rollouts of training step {step} failed: {error}") from error
        self.seconds += time.perf_counter() - began
        order, parts = np.argsort(list(chain(*shares))), distributed.gather(list(vars(samples).values()))
        return [torch.cat(rows)[order].unflatten(0, (len(starts), size)) for rows in zip(*parts, strict=True)]

    def _grade(
        self, starts: Sequence[Start], tokens_BGN: Tensor, commit_step_BGN: Tensor
    ) -> Callable[[], list[list[Grade]]]:
        """A function that waits for the grades. Groups stay whole, since rewards may compare rows."""
        tokenizer, size = self.skeleton.tokenizer, tokens_BGN.shape[1]
        assert tokenizer is not None
        given_BG = (commit_step_BGN < 0).cumprod(dim=2).sum(dim=2).tolist()
        rows = list(product(distributed.my_turns(len(starts)), range(size)))
        tokens = tokens_BGN.tolist()
        grading = self.grader.submit(
            [read_reply(tokenizer, starts[b].opening, tokens[b][g], given_BG[b][g]) for b, g in rows],
            [starts[b].example for b, _ in rows],
            [tokenizer.live_ids(tokens_BGN[row]) for row in rows],
            TrainerState(starts[0].round * self.config.updates_per_round if starts else 0, self.config.steps),
        )
        return lambda: distributed.in_turn_order(
            grading.result()[first : first + size] for first in range(0, len(rows), size)
        )
