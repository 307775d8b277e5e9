"""Sorting digits: a generated task that a model of 150,000 weights can learn in a minute."""

import functools
import random
from collections.abc import Hashable

from canvasanneal.tasks.answers.replies import before_end
from canvasanneal.tasks.base import Example, Split, Task

_DIGITS = 7
_EVAL, _TRAIN = 1000, 12_000


class Sorting(Task):
    """Find the median of seven digits, after writing them in order: `<reasoning>0134779</reasoning>4`."""

    name = "sorting"
    words = ("<reasoning>", "</reasoning>")
    generates_disjoint_splits = True

    def generate(self, split: Split) -> list[Example]:
        return _examples()[:_EVAL] if split == "eval" else _examples()[_EVAL:]

    def identity(self, example: Example) -> Hashable:
        return example.prompt

    def solve(self, example: Example) -> str:
        return self.as_trace("".join(sorted(example.prompt)))

    def as_trace(self, reasoning: str) -> str:
        return super().as_trace(reasoning).replace("\n", "")

    def solution(self, example: Example) -> str:
        return f"{example.trace or self.solve(example)}{example.answer}"

    def reward(self, text: str, example: Example) -> dict[str, float]:
        order, _, median = before_end(text).removeprefix(self.words[0]).partition(self.words[1])
        in_place = sum(map(str.__eq__, order, sorted(example.prompt)))
        return {
            "correct": float(self.is_correct(text, example)),
            "order": in_place / max(_DIGITS, len(order)),
            "median": float(median == example.answer) / _DIGITS,
        }

    def gold(self, example: Example) -> str:
        return f"{''.join(sorted(example.prompt))} {example.answer}"

    def extract(self, text: str, example: Example) -> str | None:
        order, closed, median = before_end(text).removeprefix(self.words[0]).partition(self.words[1])
        return f"{order} {median}" if closed else None

    def is_correct(self, text: str, example: Example) -> bool:
        """Whether the order and the median are both right, since a median alone is often guessed."""
        return before_end(text) == f"{self.solve(example)}{example.answer}"


@functools.cache
def _examples() -> list[Example]:
    numbers = random.Random("sorting").sample(range(10**_DIGITS), _EVAL + _TRAIN)
    prompts = (f"{number:0{_DIGITS}d}" for number in numbers)
    return [
        Example(prompt, sorted(prompt)[_DIGITS // 2], source=f"generated:{line}")
        for line, prompt in enumerate(prompts, start=1)
    ]
