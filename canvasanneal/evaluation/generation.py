"""Completions from a blank canvas, graded while the model goes on to the next ones."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import chain

from torch import Tensor

from canvasanneal.conversation import read_reply
from canvasanneal.errors import RunError
from canvasanneal.evaluation.replies import Generation, Group
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.rewards.grading import Grade, Grader

_FULL_BATCH = 96  # completions, as in a round of the paper's training, which task.reward_timeout has to cover
_SECONDS_BETWEEN_COUNTS = 0.5


def complete(
    policy: Policy,
    problems: Mapping[int, Problem],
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
    width = max(len(problem.prompt) for problem in problems.values()) + sampling.length
    with Batcher(policy, sampling, len(problems) * samples, width) as batcher:
        groups = {
            index: batcher.add(problem.prompt, group_size=samples, seed=seed, key=index)
            for index, problem in problems.items()
        }
        owners = {row: index for index, rows in groups.items() for row in rows}
        told, told_at = 0.0, time.monotonic()
        while batcher:
            for row in batcher.step():
                index = owners.pop(row)
                source = problems[index].example.source
                if row.error:
                    raise RunError(f"{row.error}, for {source}")
                if not any(member in owners for member in groups[index]):
                    canvases = enumerate(map(batcher.read, groups.pop(index)))
                    yield [
                        _generation(policy, canvas, index, sample, problems[index])
                        for sample, canvas in canvases
                    ]
            if not batcher or time.monotonic() > told_at + _SECONDS_BETWEEN_COUNTS:
                rows_left = len(owners) - sum(map(batcher.finished_length, owners)) / sampling.length
                done = len(problems) - rows_left / samples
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
        pending.append((batch, grader.submit(texts, [examples[row.index] for row in rows], ids)))

    def hand_over(wait: bool) -> None:
        while pending and (wait or pending[0][1].done()):
            batch, scores = pending.popleft()
            for row, score in zip(chain(*batch), scores.result(), strict=True):
                row.take(score, grader.task, examples[row.index])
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


def _generation(policy: Policy, canvas: Tensor, index: int, sample: int, problem: Problem) -> Generation:
    assert policy.tokenizer is not None
    ids = policy.tokenizer.live_ids(canvas)
    reply = read_reply(policy.tokenizer, problem.opening.text, ids)
    return Generation(
        length=len(canvas),
        index=index,
        sample=sample,
        source=problem.example.source,
        cut_off=reply.cut_off,
        text=str(reply),
        token_ids=ids,
    )
