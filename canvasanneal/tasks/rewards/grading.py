"""Grading beside the model's work, safe from a reward that raises, hangs or returns nothing."""

import logging
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Any, Self

from canvasanneal.errors import InputError
from canvasanneal.plugins import Given
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.rewards.functions import Completion, RewardFunctions, TrainerState, Verdict
from canvasanneal.tasks.rewards.worker import Failure, Worker, attempt

MAX_COMPLETION_CHARS = 1_000_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Grade:
    parts: dict[str, float]
    correct: bool
    error: str | None = None
    """Why the completion has no reward. Its parts are then empty."""
    logged: dict[str, Any] = field(default_factory=dict)
    """What reward functions passed to `log_metric` and `log_extra`."""

    @property
    def total(self) -> float:
        return math.fsum(self.parts.values())


def logged_means(scores: Iterable[Grade]) -> dict[str, float]:
    """The mean of each number that reward functions logged."""
    numbers: dict[str, list[float]] = {}
    for name, value in (entry for score in scores for entry in score.logged.items()):
        if not isinstance(value, str):
            numbers.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in numbers.items()}


class Grader:
    """Grades in other processes, so rewards neither hold the interpreter lock nor can stall a run.

    Reward functions given as Python objects are the exception. They may hold a client, a model or a signal
    handler, so they run where TRL would run them: on the caller's thread, with no time limit.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._settings = task, task.settings
        self._grader = Worker(partial(_grade, task), task.time_limit)
        self._functions = RewardFunctions(task)
        self._runs_here = any(isinstance(path, Given) for path in self._settings.reward_paths)
        self._caller = Worker(self._functions, self._settings.reward_timeout, self._functions.load)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grader")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self._thread.shutdown()  # futures stay readable after the block
        self._grader.close()
        self._caller.close()
        self._thread.shutdown(cancel_futures=True)

    def submit(
        self,
        texts: Sequence[str],
        examples: Sequence[Example],
        ids: Sequence[list[int]] | None = None,
        state: TrainerState = TrainerState(),  # noqa: B008
    ) -> Future[list[Grade]]:
        """`examples[i]` is the problem that `texts[i]` answers; a group's completions are adjacent.

        `ids` and `state` are for reward functions. Returns at once, unless those run on this thread.
        """
        pairs = list(zip(texts, examples, strict=True))
        if not self._settings.rewards or not pairs:
            return self._thread.submit(self._grade, pairs)
        batch = [Completion(*pair, ids[row] if ids else None) for row, pair in enumerate(pairs)]
        verdicts = self._judge(batch, state) if self._runs_here else None
        return self._thread.submit(
            lambda: list(map(self._combine, self._grade(pairs), verdicts or self._judge(batch, state)))
        )

    def try_out(self, group: list[Completion]) -> None:
        """Refuse, before any expensive work, reward functions that cannot be imported or called."""
        if self._settings.rewards and isinstance(outcome := self._call(group, TrainerState()), Failure):
            raise InputError(f"on a trial reply to {group[0].example.source}: {outcome.reason}")

    def _grade(self, pairs: list[tuple[str, Example]]) -> list[Grade]:
        if not self._task.judges:
            return [Grade({}, False) for _ in pairs]
        return [
            Grade({}, False, grade.reason) if isinstance(grade, Failure) else Grade(*grade)
            for grade in self._grader.map(pairs)
        ]

    def _judge(self, batch: list[Completion], state: TrainerState) -> Sequence[Verdict | Failure]:
        """A batch that fails is tried again a group at a time, so that a fault costs only its own group."""
        groups, outcomes = [batch], [self._call(batch, state)]
        if isinstance(outcomes[0], Failure):
            groups = [list(group) for _, group in groupby(batch, lambda completion: id(completion.example))]
            if len(groups) > 1:
                logger.warning("%s; trying its %d prompts one by one", outcomes[0].reason, len(groups))
                outcomes = [self._call(group, state) for group in groups]
        return [
            verdict
            for group, outcome in zip(groups, outcomes, strict=True)
            for verdict in ([outcome] * len(group) if isinstance(outcome, Failure) else outcome)
        ]

    def _call(self, batch: list[Completion], state: TrainerState) -> list[Verdict] | Failure:
        if self._runs_here:
            return attempt(self._functions, batch, state)
        return self._caller.map([(batch, state)])[0]

    def _combine(self, score: Grade, verdict: Verdict | Failure) -> Grade:
        if isinstance(verdict, Failure):
            return Grade({}, score.correct, verdict.reason)
        if score.error:
            return score
        parts, weights = dict(score.parts), self._settings.reward_weights or [1.0] * len(verdict.values)
        for (name, value), weight in zip(verdict.values.items(), weights, strict=True):
            if value is not None:
                parts[f"{name}_function" if name in score.parts else name] = weight * value
        first = next(iter(verdict.values.values()))
        passes = first is not None and first >= self._settings.pass_mark
        error = None if parts else "every reward function returned None"
        return Grade(parts, score.correct if self._task.judges else passes, error, verdict.logged)


def _grade(task: Task, text: str, example: Example) -> tuple[dict[str, float], bool]:
    if len(text) > MAX_COMPLETION_CHARS:
        raise InputError(f"a completion may have {MAX_COMPLETION_CHARS:,} characters, not {len(text):,}")
    text = task.in_full(text)
    reward = task.reward(text, example)
    try:
        parts = {str(name): float(value) for name, value in reward.items()}
    except (AttributeError, TypeError, ValueError):
        parts = {}
    if not parts or not all(map(math.isfinite, parts.values())):
        raise InputError(f"the reward returned {reward!r}; expected a finite number for each named part")
    return parts, bool(task.is_correct(text, example))
