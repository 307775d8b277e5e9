"""Grading beside the model's work, safe from a reward that raises, hangs or returns nothing."""

import logging
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any, Self

from canvasanneal.errors import InputError
from canvasanneal.grouping import grouped
from canvasanneal.plugins import Given
from canvasanneal.tasks.answers.replies import Sampled
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.environments.hosts import Environments
from canvasanneal.tasks.environments.transcript import Transcript
from canvasanneal.tasks.mixture import Mixture
from canvasanneal.tasks.rewards.functions import (
    MAX_REWARD,
    Completion,
    RewardFunctions,
    TrainerState,
    Verdict,
)
from canvasanneal.tasks.rewards.worker import Failure, Worker, attempt

MAX_COMPLETION_CHARS = 1_000_000
_HANGS_BEFORE_GIVING_UP = 3

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Grade:
    parts: dict[str, float]
    correct: bool
    error: str | None = None
    """Why the completion has no reward. Its parts are then empty."""
    logged: dict[str, Any] = field(default_factory=dict)
    """What reward functions passed to `log_metric` and `log_extra`."""
    extracted: str | None = field(default=None, compare=False)
    """The answer that was found in the completion."""
    judged: bool = True
    """Whether `correct` means anything, which it does not where whatever gives the verdict has failed."""
    transcript: Transcript | None = None
    """The episode that was graded, in a task with tools."""

    @property
    def total(self) -> float:
        return math.fsum(self.parts.values())


def logged_means(scores: Iterable[Grade]) -> dict[str, float]:
    """The mean of each number that reward functions logged."""
    numbers = (entry for score in scores for entry in score.logged.items() if not isinstance(entry[1], str))
    return {name: fmean(value for _, value in own) for name, own in grouped(numbers, itemgetter(0)).items()}


class Grader:
    """Grades in other processes, so rewards neither hold the interpreter lock nor can stall a run.

    Reward functions given as Python objects are the exception. They may hold a client, a model or a signal
    handler, so they run where TRL would run them: on the caller's thread, with no time limit. So do those
    that read an environment which was given so. The grader also keeps the environments' processes.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.environments = task, Environments(task)
        tasks = task.tasks.values() if isinstance(task, Mixture) else [task]
        self._scorers = {id(each): _Scorer(each) for each in tasks}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grader")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self._thread.shutdown()  # futures stay readable after the block
        for scorer in self._scorers.values():
            scorer.close()
        self.environments.close()
        self._thread.shutdown(cancel_futures=True)

    def submit(
        self,
        texts: Sequence[str],
        examples: Sequence[Example],
        ids: Sequence[list[int]] | None = None,
        state: TrainerState = TrainerState(),  # noqa: B008
        transcripts: Sequence[Transcript | None] | None = None,
    ) -> Future[list[Grade]]:
        """The future grades. `texts[i]` answers `examples[i]`, and a group's completions are adjacent.

        The rest is for reward functions. Returns at once, unless those run on this thread.
        """
        pairs, played = list(zip(texts, examples, strict=True)), transcripts or [None] * len(texts)
        lost = {row: each.error for row, each in enumerate(played) if each and each.error}
        shares = {
            scorer: kept
            for scorer, rows in self._shares(pairs).items()
            if (scorer.has_functions or played[rows[0]])
            and (kept := [row for row in rows if row not in lost])
        }

        def judge(scorer: _Scorer) -> Sequence[Verdict | Failure]:
            batch = [
                Completion(*pairs[row], ids[row] if ids else None, played[row]) for row in shares[scorer]
            ]
            return scorer.judge(batch, state) if scorer.has_functions else [Verdict()] * len(batch)

        early = {scorer: judge(scorer) for scorer in shares if scorer.runs_here}

        def finish() -> list[Grade]:
            grades = self._grade(pairs)
            for scorer, rows in shares.items():
                for row, verdict in zip(rows, early.get(scorer) or judge(scorer), strict=True):
                    grades[row] = scorer.combine(grades[row], verdict, (played[row] or Transcript()).rewards)
            for row, transcript in enumerate(played):
                if transcript:
                    grade = Grade({}, False, lost[row], judged=False) if row in lost else grades[row]
                    grades[row] = replace(grade, transcript=replace(transcript, environment=None))
            return grades

        return self._thread.submit(finish)

    def try_out(self, group: list[Completion]) -> None:
        """Refuse, before any expensive work, tools and reward functions that cannot be imported or called."""
        scorer, example = self._scorer(group[0].example), group[0].example
        has_tools = self.task.of(example).settings.has_tools
        with self.environments.trial(example) if has_tools else nullcontext() as begun:
            if begun:
                said = (Transcript.of_reply(each.text).messages for each in group)
                group = [each._replace(transcript=replace(begun, messages=next(said))) for each in group]
            if scorer.has_functions and isinstance(outcome := scorer.call(group, TrainerState()), Failure):
                raise InputError(f"on a trial reply to {example.source}: {outcome.reason}")

    def _grade(self, pairs: list[tuple[str, Example]]) -> list[Grade]:
        grades: dict[int, Grade] = {}
        for scorer, rows in self._shares(pairs).items():
            grades.update(zip(rows, scorer.grade([pairs[row] for row in rows]), strict=True))
        return [grades[row] for row in range(len(pairs))]

    def _shares(self, pairs: list[tuple[str, Example]]) -> dict["_Scorer", list[int]]:
        return grouped(range(len(pairs)), lambda row: self._scorer(pairs[row][1]))

    def _scorer(self, example: Example) -> "_Scorer":
        return self._scorers[id(self.task.of(example))]


class _Scorer:
    """One task's own reward and its reward functions."""

    def __init__(self, task: Task) -> None:
        self._task, self._settings = task, task.settings
        self._grader = Worker(partial(_grade, task), task.time_limit)
        self._functions = RewardFunctions(task)
        self.has_functions = bool(self._settings.rewards)
        self.runs_here = any(isinstance(path, Given) for path in self._settings.reward_paths) or bool(
            self._settings.environment_factory and task.toolkit.is_from_python
        )
        self._caller = Worker(self._functions, self._settings.reward_timeout, self._functions.load)

    def close(self) -> None:
        self._grader.close()
        self._caller.close()

    def call(self, batch: list[Completion], state: TrainerState) -> list[Verdict] | Failure:
        if self.runs_here:
            return attempt(self._functions, batch, state)
        return self._caller.map([(batch, state)])[0]

    def grade(self, pairs: list[tuple[str, Example]]) -> list[Grade]:
        if not self._task.judges:
            return [Grade({}, False, extracted=self._task.extract(*pair)) for pair in pairs]
        return [
            Grade({}, False, grade.reason, judged=False) if isinstance(grade, Failure) else grade
            for grade in self._grader.map(pairs)
        ]

    def judge(self, batch: list[Completion], state: TrainerState) -> Sequence[Verdict | Failure]:
        """The functions' verdicts. A batch that fails is retried by groups, so a fault costs only its own."""
        if not isinstance(whole := self.call(batch, state), Failure):
            return whole
        groups = [list(group) for _, group in groupby(batch, lambda completion: id(completion.example))]
        if len(groups) == 1:
            return [whole] * len(batch)
        logger.warning("%s; trying its %d prompts one by one", whole.reason, len(groups))
        verdicts: list[Verdict | Failure] = []
        for tried, group in enumerate(groups, 1):
            outcome = self.call(group, state)
            verdicts += [outcome] * len(group) if isinstance(outcome, Failure) else outcome
            only_hangs = all(isinstance(verdict, Failure) and verdict.timed_out for verdict in verdicts)
            if only_hangs and tried == _HANGS_BEFORE_GIVING_UP:  # each further one would take as long
                return [verdicts[0]] * len(batch)
        return verdicts

    def combine(self, score: Grade, verdict: Verdict | Failure, own: dict[str, float]) -> Grade:
        """The grade with the functions' values, and with the environment's `own` reward."""
        has_checker = self._task.judges
        if isinstance(verdict, Failure):
            return replace(score, parts={}, error=verdict.reason, judged=has_checker and score.judged)
        if score.error:
            return score
        parts, weights = score.parts | own, self._settings.reward_weights or [1.0] * len(verdict.values)
        for (name, value), weight in zip(verdict.values.items(), weights, strict=True):
            if value is not None:
                parts[f"{name}_function" if name in score.parts | own else name] = weight * value
        first = next(
            (value for value in (*own.values(), *verdict.values.values()) if value is not None), None
        )
        if has_checker:
            return replace(score, parts=parts, logged=verdict.logged)
        if first is None:
            error = "every reward function returned None"
            return replace(score, error=error, logged=verdict.logged, judged=False)
        return replace(score, parts=parts, correct=first >= self._settings.pass_mark, logged=verdict.logged)


def _own_work(task: Task, text: str, example: Example) -> str:
    """The reply, or only the student's part of it if the whole is right through the teacher's words alone."""
    if not isinstance(text, Sampled) or not text.given:
        return text
    teacher, student = Sampled(text[: text.given]), Sampled(text[text.given :], text.cut_off)

    def is_right(reply: str) -> bool:
        return task.is_correct(task.in_full(reply), example)

    return student if is_right(text) and is_right(teacher) and not is_right(student) else text


def _grade(task: Task, text: str, example: Example) -> Grade:
    if len(text) > MAX_COMPLETION_CHARS:
        raise InputError(f"a completion may have {MAX_COMPLETION_CHARS:,} characters, not {len(text):,}")
    text = task.in_full(_own_work(task, text, example))
    reward = task.reward(text, example)
    try:
        parts = {str(name): float(value) for name, value in reward.items()}
    except (AttributeError, TypeError, ValueError):
        parts = {}
    if not parts or not all(abs(value) <= MAX_REWARD for value in parts.values()):
        raise InputError(
            f"the reward returned {reward!r}; "
            f"expected a finite number within ±{MAX_REWARD:g} for each named part"
        )
    return Grade(parts, bool(task.is_correct(text, example)), extracted=task.extract(text, example))
