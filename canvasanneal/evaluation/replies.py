"""A graded completion, as training and evaluation make it and generations.jsonl stores it."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from canvasanneal.runs import upgrade
from canvasanneal.tasks.answers.replies import Sampled
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.rewards.grading import Grade


@dataclass(kw_only=True)
class Generation:
    version: Literal[1] = 1
    length: int
    index: int
    """The problem's place in the held-out data."""
    sample: int
    source: str
    category: str | None = None
    question: Any = None
    gold: str | None = None
    extracted: str | None = None
    correct: bool | None = False
    """The verdict, or None where the grader gave none."""
    reward: dict[str, float] = field(default_factory=dict)
    logged: dict[str, float | str] = field(default_factory=dict)
    error: str | None = None
    cut_off: bool
    text: str
    token_ids: list[int]
    """The ids up to and including the first end token. An episode's are all its turns' and results'."""
    transcript: list[dict[str, Any]] | None = None
    """An episode's messages after the prompt, of which `text` is the last. Only episodes store these four."""
    ending: str | None = None
    tool_calls: int | None = None
    failed_calls: int | None = None

    def __post_init__(self) -> None:
        self.correct = upgrade.verdict(self.correct, self.error, self.question)

    @property
    def reply(self) -> Sampled:
        return Sampled(self.text, self.cut_off)

    def take(self, grade: Grade, task: Task, example: Example) -> None:
        self.category, self.question = task.category(example), example.prompt
        self.gold = task.of(example).gold(example)
        self.extracted, self.correct = grade.extracted, grade.correct if grade.judged else None
        self.reward, self.logged, self.error = grade.parts, grade.logged, grade.error
        vars(self).update(grade.transcript.logged() if grade.transcript else {})

    def stored(self) -> dict[str, Any]:
        absent = () if self.transcript is not None else ("transcript", "ending", "tool_calls", "failed_calls")
        return {each.name: getattr(self, each.name) for each in fields(Generation) if each.name not in absent}


Group = list[Generation]
"""One problem's completions at one length."""
Groups = dict[tuple[int, int], Group]
"""Groups by canvas length and the problem's index."""
