"""The rollouts of problems: each round's groups, and their completions. All ranks call each method.

Shapes: B groups, G completions a group, T turns a completion, L canvas positions, N = T * L, C tokens of
context.
"""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canvasanneal import distributed
from canvasanneal.conversation import Opening
from canvasanneal.episodes import Episode, Job, play, release
from canvasanneal.errors import RunError
from canvasanneal.grouping import grouped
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
from canvasanneal.tasks.rewards.functions import TrainerState
from canvasanneal.tasks.rewards.grading import Grade, Grader
from canvasanneal.training.batching import frozen_logprobs
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.teacher import Help, teacher_help, turn_canvases
from canvasanneal.training.keyed import Stream
from canvasanneal.training.order import Order

_RETRY_KEYS = 1 << 48  # beyond every group's own key
_SAMPLED = {
    "tokens": torch.int64,
    "commit_step": torch.int64,
    "logprobs": torch.float32,
    "entropy": torch.float32,
}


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

    @property
    def recorded_steps(self) -> int:
        """The most steps of a canvas on record. Those that are not scored need not be gathered or stored."""
        return getattr(self.config.objective, "states", None) or sys.maxsize

    def starts(self, number: int) -> list[Start]:
        """The groups of a round, on blank canvases."""
        config, length = self.config, self.config.sampling.length
        problems = [self.problems[index] for index in self._order.batch(number, config.batch_size)]
        return [
            Start(
                example=problem.example,
                prompt=problem.prompt,
                opening=problem.opening.text,
                trace=given.trace,
                turn_ends=given.turn_ends,
                canvas_N=given.blank(length, config.curriculum.reserve, self.skeleton.mask_id),
                round=number,
                slot=slot,
                key=number * len(problems) + slot,
                progress=config.progress(number),
                is_last=config.ends_curriculum(number),
                rng=Stream.CURRICULUM.rng(config.seed, number, slot),
            )
            for slot, (problem, given) in enumerate(zip(problems, map(self._help, problems), strict=True))
        ]

    def sample(self, policy: Policy, starts: Sequence[Start], size: int) -> Rollouts:
        """`size` episodes of each start, on every rank. Their grading begins at once."""
        groups = self._play(policy, starts, size)
        tensors, length = _stacked(groups, size, self.config.sampling.length), self.config.sampling.length
        tokens_BGTL, logprobs_BGTL = (
            tensors[name].unflatten(2, (tensors["context_BGT"].shape[2], length))
            for name in ("tokens_BGN", "logprobs_BGN")
        )
        played_BGT1 = tensors["context_BGT"][..., None] >= 0
        live_BGTL = live_positions(tokens_BGTL, policy.stop_ids) & played_BGT1
        counted_BGTL = before_certain_end(logprobs_BGTL, live_BGTL, self.config.objective.certainty)
        return Rollouts(
            starts=list(starts),
            live_BGN=live_BGTL.flatten(2),
            counted_BGN=counted_BGTL.flatten(2),
            writes={
                (b, g, t): turn.writes
                for b, group in enumerate(groups)
                for g, episode in enumerate(group)
                for t, turn in enumerate(episode.turns)
                if turn.writes
            },
            grading=self._grade(starts, groups),
            **tensors,
        )

    def retry(self, start: Start, attempt: int) -> Start:
        """A start of the same group, with noise and an `rng` of its own for each attempt from 0."""
        size = self.config.group_size
        key = _RETRY_KEYS * (1 + attempt // size) + start.key * size + attempt % size
        return replace(start, key=key, rng=Stream.HINTS.rng(self.config.seed, start.key, attempt))

    def resample(self, policy: Policy, rollouts: Rollouts, starts: Sequence[Start]) -> Rollouts:
        """One graded completion of each start. The round's metrics count them, kept or not."""
        retries = self.sample(policy, starts, 1).graded()
        rollouts.match_turns(retries)
        for start, attempts in zip(starts, retries.attempts, strict=True):
            rollouts.attempts[start.slot] += attempts
        return retries

    def trace_logprobs(self, policy: Policy, starts: Sequence[Start]) -> list[Tensor]:
        """The log-probability of each token of each trace, from a blank canvas or else causally.

        A transcript's turns are each scored after the teacher's earlier turns and results.
        """
        policy.require_mask("actor.trace_logprobs")
        config, views = self.config, []
        for start in (starts[turn] for turn in distributed.my_turns(len(starts))):
            context, results = start.prompt, self._help(_problem(start)).results if start.turn_ends else ()
            for reply, following in zip_longest(start.trace.tensor_split(start.turn_ends), results):
                reply_L = np.pad(reply, (0, config.sampling.length - len(reply)), constant_values=IGNORED)
                shown = Contexts.shared(context.numpy(), 1)
                views.append(blank_view(shown, reply_L[None], policy.mask_id, config.sampling.causal))
                context = context if following is None else torch.cat([context, reply, following])
        scores = frozen_logprobs(policy, views, config.engine.micro_batch_tokens)
        turns = (row[view.scored_GN] for view, row in zip(views, scores, strict=True))
        return distributed.in_turn_order(
            torch.cat(list(islice(turns, len(starts[b].turn_ends) + 1)))
            for b in distributed.my_turns(len(starts))
        )

    def entropies(
        self, policy: Policy, rollouts: Rollouts, places: Sequence[tuple[int, int]]
    ) -> list[Tensor]:
        """The entropy [N] of that same prediction at each position of the completions at (group, row)."""
        policy.require_mask("actor.entropies")

        def entropy(group: int, row: int) -> Tensor:
            contexts, tokens_GN, _, _ = rollouts.arrays(group)
            tokens_TL = tokens_GN[row].reshape(-1, rollouts.length)
            entropy_TL = torch.zeros(tokens_TL.shape)
            for turn in np.flatnonzero(contexts.length_GT[row] >= 0).tolist():
                context = contexts[row * len(tokens_TL) + turn]
                entropy_TL[turn] = one_step_entropy(
                    policy, context, tokens_TL[turn], self.config.sampling.causal
                )
            return entropy_TL.flatten()

        return distributed.in_turn_order(entropy(*places[turn]) for turn in distributed.my_turns(len(places)))

    def _help(self, problem: Problem) -> Help:
        length, reserve = self.config.sampling.length, self.config.curriculum.reserve
        return teacher_help(problem, self.grader.task, self.skeleton, length, reserve)

    def _play(self, policy: Policy, starts: Sequence[Start], size: int) -> list[list[Episode]]:
        """Each start's episodes. Those that another rank played have their turns alone."""
        config, began, members = self.config, time.perf_counter(), self._my_members(policy, starts, size)
        jobs = [
            Job(
                _problem(start),
                start.key,
                members.get(b, ()),
                turn_canvases(start.canvas_N, start.turn_ends, config.sampling.length, policy),
            )
            for b, start in enumerate(starts)
        ]
        try:
            sampling = text_settings(policy, config.sampling)
            recorded = self.recorded_steps
            mine = play(
                policy, sampling, self.grader.environments, [jobs[b] for b in members], config.seed, recorded
            )
        except RunError as error:
            step = starts[0].round * config.updates_per_round + 1
            raise RunError(f"the rollouts of training step {step} failed: {error}") from error
        self.seconds += time.perf_counter() - began
        first_row = {job: b * size for b, job in enumerate(jobs)}
        own = {first_row[each.job] + each.member: each for each in mine}
        parts = distributed.merge(
            {row: (each.history, each.opening, each.turns) for row, each in own.items()}
        )
        return [
            [own.get(first + g) or Episode(job, g, *parts[first + g]) for g in range(size)]
            for job, first in first_row.items()
        ]

    def _my_members(self, policy: Policy, starts: Sequence[Start], size: int) -> dict[int, list[int]]:
        """This rank's rows of each group, dealt by what they cost.

        With tools, a rank plays the groups that it grades, since their environments cannot move.
        """
        if any(self.grader.task.of(start.example).settings.has_tools for start in starts):
            return {b: list(range(size)) for b in distributed.my_turns(len(starts))}
        sampling = fit_settings(policy, self.config.sampling)
        costs = [tokens_run(policy, sampling, len(start.prompt), start.canvas_N) for start in starts]
        rows = distributed.deal_rows(costs, size, distributed.size())[distributed.rank()]
        return {b: [row % size for row in own] for b, own in grouped(rows, lambda row: row // size).items()}

    def _grade(self, starts: Sequence[Start], groups: list[list[Episode]]) -> Callable[[], list[list[Grade]]]:
        """A function that waits for the grades. Groups stay whole, since rewards may compare rows."""
        mine = [groups[b] for b in distributed.my_turns(len(starts))]
        episodes = list(chain(*mine))
        grading = self.grader.submit(
            [episode.reply(self.skeleton) for episode in episodes],
            [episode.job.problem.example for episode in episodes],
            [episode.ids(self.skeleton) for episode in episodes],
            TrainerState(starts[0].round * self.config.updates_per_round if starts else 0, self.config.steps),
            [episode.transcript for episode in episodes],
        )

        def wait() -> list[list[Grade]]:
            grades = iter(grading.result())
            release(episodes)
            return distributed.in_turn_order(list(islice(grades, len(group))) for group in mine)

        return wait


def _problem(start: Start) -> Problem:
    return Problem(start.example, start.prompt, Opening(start.opening))


def _stacked(groups: list[list[Episode]], size: int, length: int) -> dict[str, Any]:
    """The fields of `Rollouts` that the sampler gives. Turns that were never reached hold zeros."""
    episodes = list(chain(*groups))
    most = max([1, *(len(episode.turns) for episode in episodes)])
    places = [row * most + turn for row, each in enumerate(episodes) for turn in range(len(each.turns))]
    turns = [turn for episode in episodes for turn in episode.turns]
    context_T = torch.full((len(episodes) * most,), -1)
    context_T[places] = torch.tensor([turn.context for turn in turns], dtype=torch.int64)
    longest = max([1, *(len(episode.history) for episode in episodes)])
    history_RC = torch.zeros(len(episodes), longest, dtype=torch.int32)
    for row, episode in enumerate(episodes):
        history_RC[row, : len(episode.history)] = episode.history
    fields = {
        "context_BGT": context_T.view(len(groups), size, most),
        "history_BGC": history_RC.view(len(groups), size, longest),
    }
    for name, dtype in _SAMPLED.items():
        values_TL = torch.zeros(len(context_T), length, dtype=dtype)
        if turns:
            values_TL[places] = torch.stack([getattr(turn, name) for turn in turns])
        fields[f"{name}_BGN"] = values_TL.view(len(groups), size, most * length)
    return fields
