"""Countdown on three digits, in so few tokens that a small model can learn some of it on a CPU."""

import functools
import operator
import random
from collections.abc import Hashable
from itertools import product

from canvasanneal.tasks.answers.arithmetic import evaluate
from canvasanneal.tasks.answers.replies import before_end
from canvasanneal.tasks.base import Example, Split, Task

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_HELD_OUT_SHARE = 0.15


class DigitCountdown(Task):
    """`735=20` is answered by `(7-3)*5`. The trace is the first step, `(7-3)`.

    The reward is Countdown's, and any expression counts. Each problem has one in + - * that takes the digits
    from left to right. A held-out problem's digits and target are in no training example, in any order.
    """

    name = "digit_countdown"
    generates_disjoint_splits = True

    def generate(self, split: Split) -> list[Example]:
        return list(_splits()[split])

    def identity(self, example: Example) -> Hashable:
        return *sorted(example.prompt[:3]), example.answer

    def solve(self, example: Example) -> str:
        return f"({example.prompt[0]}{example.extra[0]}{example.prompt[1]})"

    def as_trace(self, reasoning: str) -> str:
        """The trace without tags, as part of the answer: so small a model never learns to copy from it."""
        return reasoning

    def solution(self, example: Example) -> str:
        return f"{self.solve(example)}{example.extra[1]}{example.prompt[2]}"

    def leaks(self, trace: str, example: Example) -> bool:
        return self.is_correct(trace, example)

    def reward(self, text: str, example: Example) -> dict[str, float]:
        value, used = evaluate(before_end(text)) or (None, [])
        is_valid = sorted(map(str, used)) == sorted(example.prompt[:3])
        return {"correct": 1.0 * (is_valid and value == example.answer), "valid_format": 0.1 * is_valid}

    def extract(self, text: str, example: Example) -> str | None:
        return before_end(text).strip() or None

    def is_correct(self, text: str, example: Example) -> bool:
        return self.reward(text, example)["correct"] > 0


@functools.cache
def _splits() -> dict[str, list[Example]]:
    """Every problem, with the first pair of operations that solves it as its `extra`."""
    problems: dict[str, Example] = {}
    for (a, b, c), first, second in product(product(range(1, 10), repeat=3), _OPERATIONS, _OPERATIONS):
        step = _OPERATIONS[first](a, b)
        if step > 0 and 0 < (target := _OPERATIONS[second](step, c)) < 100:
            prompt = f"{a}{b}{c}={target:02d}"
            problems.setdefault(prompt, Example(prompt, target, None, f"generated:{prompt}", first + second))
    rng = random.Random(DigitCountdown.name)  # only random() is stable across Pythons
    examples = sorted(problems.values(), key=lambda _: rng.random())
    identity = DigitCountdown().identity
    held_out = {key: rng.random() < _HELD_OUT_SHARE for key in dict.fromkeys(map(identity, examples))}
    return {
        "train": [example for example in examples if not held_out[identity(example)]],
        "eval": [example for example in examples if held_out[identity(example)]],
    }
