"""A graded completion, as training and evaluation make it and generations.jsonl stores it."""

from dataclasses import dataclass, field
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
    """The ids up to and including the first end token."""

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


Group = list[Generation]
"""One problem's completions at one length."""
Groups = dict[tuple[int, int], Group]
"""Groups by canvas length and the problem's index."""
