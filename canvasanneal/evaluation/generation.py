"""Completions from a blank canvas, graded while the model goes on to the next ones."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain

from canvasanneal.episodes import Episode, Job, Player, release
from canvasanneal.evaluation.replies import Generation, Group
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.environments.hosts import Environments
from canvasanneal.tasks.rewards.grading import Grade, Grader

_FULL_BATCH = 96  # completions, as in a round of the paper's training, which task.reward_timeout has to cover
_SECONDS_BETWEEN_COUNTS = 0.5


@dataclass(kw_only=True)
class _Played(Generation):
    episode: Episode | None
    """What grading needs of it, until then."""


def complete(
    policy: Policy,
    problems: Mapping[int, Problem],
    environments: Environments,
    sampling: SamplingConfig,
    samples: int,
    seed: int,
    advance: Callable[[float], None],
) -> Iterator[Group]:
    """Each problem's ungraded completions as they finish, and an empty group after every denoising step.

    Noise is keyed by a problem's index, so it does not depend on the rank, the batch or a restart.
    `advance` is told of the work done since its last call, in problems, with their finished blocks counted.
    """
    if not problems:
        return
    jobs = [Job(problem, index, range(samples)) for index, problem in problems.items()]
    groups: dict[Job, Group] = defaultdict(list)
    with Player(policy, sampling, environments, jobs, seed) as player:
        told, told_at = 0.0, time.monotonic()
        while player:
            for episode in player.step():
                groups[episode.job].append(_generation(policy, episode, sampling.length))
                if len(groups[episode.job]) == samples:
                    yield sorted(groups.pop(episode.job), key=lambda row: row.sample)
            if not player or time.monotonic() > told_at + _SECONDS_BETWEEN_COUNTS:
                done = len(problems) - (len(player) - player.finished_share()) / samples
                advance(done - told)
                told, told_at = done, time.monotonic()
            yield []


def grade(
    groups: Iterable[Group], examples: Sequence[Example], grader: Grader, receive: Callable[[Group], None]
) -> None:
    """Fill in each group's grades and hand it over, without making `groups` wait for the grader.

    Groups that arrive in one step, or while the grader is busy, are graded as one batch.
    """
    waiting: list[Group] = []
    pending: deque[tuple[list[Group], Future[list[Grade]]]] = deque()

    def submit() -> None:
        batch, rows = waiting.copy(), list(chain(*waiting))
        waiting.clear()
        texts, ids = [row.reply for row in rows], [row.token_ids for row in rows]
        played = [episode.transcript if episode else None for episode in map(_episode, rows)]
        asked = [examples[row.index] for row in rows]
        pending.append((batch, grader.submit(texts, asked, ids, transcripts=played)))

    def hand_over(wait: bool) -> None:
        while pending and (wait or pending[0][1].done()):
            batch, scores = pending.popleft()
            for row, score in zip(chain(*batch), scores.result(), strict=True):
                row.take(score, grader.task, examples[row.index])
                if isinstance(row, _Played) and row.episode:
                    release([row.episode])
                    row.episode = None
            try:
                for group in batch:
                    receive(group)
            except BaseException:
                waiting.clear()
                pending.clear()  # it may have written half a line, which has to stay the last
                raise

    try:
        for group in groups:
            if group:
                waiting.append(group)
            hand_over(wait=False)
            if sum(map(len, waiting)) >= _FULL_BATCH or (waiting and not group and not pending):
                submit()
    finally:
        if waiting:
            submit()
        hand_over(wait=True)  # what has been sampled is kept, whatever stopped the rest


def _generation(policy: Policy, episode: Episode, length: int) -> Generation:
    reply = episode.reply(policy)
    return _Played(
        length=length,
        index=episode.job.key,
        sample=episode.member,
        source=episode.job.problem.example.source,
        cut_off=reply.cut_off,
        text=str(reply),
        token_ids=episode.ids(policy),
        episode=episode,
    )


def _episode(row: Generation) -> Episode | None:
    return row.episode if isinstance(row, _Played) else None
