"""Countdown (Pan, 2025): reach a target with the four operations, using each number exactly once."""

import random
import re
from collections.abc import Hashable
from typing import Any, ClassVar

from canvasanneal.errors import require
from canvasanneal.tasks.answers.arithmetic import evaluate
from canvasanneal.tasks.answers.countdown_solver import Node, solve
from canvasanneal.tasks.answers.replies import stated_answer
from canvasanneal.tasks.base import Example, Split, Task
from canvasanneal.tasks.data.row import DataRow

MAX_NUMBERS = 6

_NUMBERS = ("nums", "numbers", "input")
_GENERATED = {"train": 20_000, "eval": 256}
_WHOLE = re.compile(r"\d{1,9}(?:\.0+)?")
_ARITHMETIC_RUN = re.compile(r"(?:[\d\s+*/()×÷−-]|\\(?:times|cdot|div))++")


class Countdown(Task):
    """An example's answer is its target, and its `extra` the numbers."""

    name = "countdown"
    numbers = 3
    """How many numbers each generated or default problem has. The paper trains on three."""
    has_brief_form = True
    hub: ClassVar = {"train": "Jiayi-Pan/Countdown-Tasks-3to4::train"}
    instructions = (
        "Write an expression that equals the target. Use each number exactly once, with only + - * / and "
        "brackets. Reply in this layout, with only the expression as the answer:\n"
        "<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"
    )
    teacher_instructions = (
        "The task is to reach the target with + - * / and brackets, using each number exactly once. "
        "Search aloud: combine two numbers at a time, and say what is still needed. "
        "Never write the whole expression."
    )

    def parse(self, row: DataRow) -> Example:
        listed = row.get(*_NUMBERS)
        words = map(str, listed) if isinstance(listed, list) else re.findall(r"[^\s,;\[\]]+", str(listed))
        numbers = [_whole(word) for word in words]
        if None in numbers or not 2 <= len(numbers) <= MAX_NUMBERS:
            raise row.error(_NUMBERS, f"2 to {MAX_NUMBERS} whole numbers, such as 30,100,93")
        if (target := _whole(row.numeral("target", "output"))) is None:
            raise row.error(("target", "output"), "a whole number of up to 9 digits, such as 23")
        return _example([number or 0 for number in numbers], target, row.source, self.own_trace(row))

    def load(self, split: Split) -> list[Example]:
        examples = [example for example in super().load(split) if len(example.extra) == self.numbers]
        require(examples, f"{self.hub.get(split)} has no problem with {self.numbers} numbers")
        return examples

    def generate(self, split: Split) -> list[Example]:
        """Problems with numbers and a target from 1 to 100. A checksum assigns each problem to one split."""
        rng = random.Random(f"countdown {split}")
        examples: dict[Hashable, Example] = {}
        while len(examples) < _GENERATED[split]:
            # Only random() is stable across Pythons.
            numbers = [1 + int(100 * rng.random()) for _ in range(self.numbers)]
            target = _random_value(numbers, rng)
            is_held_out = (sum(number**2 for number in numbers) + target) % 11 == 0
            if 1 <= target <= 100 and is_held_out == (split == "eval"):
                example = _example(numbers, target, f"generated {split}:{len(examples) + 1}")
                examples.setdefault(self.identity(example), example)
        return list(examples.values())

    def identity(self, example: Example) -> Hashable:
        return example.answer, *sorted(example.extra)

    def messages(self, example: Example) -> list[dict[str, Any]]:
        if self.is_brief and (numbers := re.findall(r"\d+", example.prompt)):
            return [{"role": "user", "content": f"{','.join(numbers[:-1])}:{numbers[-1]}"}]
        return super().messages(example)

    def reward(self, text: str, example: Example) -> dict[str, float]:
        is_valid, is_correct = _check(stated_answer(text) or "", example)
        return {"correct": 1.0 * is_correct, "valid_format": 0.1 * is_valid}

    def is_correct(self, text: str, example: Example) -> bool:
        return _check(stated_answer(text) or "", example)[1]

    def solve(self, example: Example) -> str | None:
        if (root := solve(example.extra, example.answer)) is None:
            return None
        if self.is_brief:  # the last step only reaches the target, and the answer shows how
            return self.as_trace("\n".join(_steps(root)[:-1]).replace(" ", ""))
        opening = f"We need {example.answer} from {', '.join(map(str, example.extra))}."
        return self.as_trace("\n".join([opening, *_steps(root)]))

    def final_answer(self, example: Example) -> str:
        root = solve(example.extra, example.answer)
        require(
            root, f"{example.source}: {example.answer} cannot be made from {example.extra}; remove the row"
        )
        return str(root).replace(" ", "") if self.is_brief else str(root)

    def leaks(self, trace: str, example: Example) -> bool:
        return any(_check(run, example)[1] for run in _ARITHMETIC_RUN.findall(trace.replace("\n", ";")))


def _example(numbers: list[int], target: int, source: str, trace: str | None = None) -> Example:
    return Example(f"Numbers: {numbers}\nTarget: {target}", target, trace, source, numbers)


def _whole(text: str) -> int | None:
    return int(text.partition(".")[0]) if _WHOLE.fullmatch(text.strip()) else None


def _check(answer: str, example: Example) -> tuple[bool, bool]:
    """Whether the answer uses exactly the given numbers, and whether it also equals the target."""
    # Of `49 + 55 - 53 = 51` or `51 = 49 + 55 - 53`, the first side that is more than one number counts.
    for side in answer.rstrip(".").split("=", 2)[:2]:
        value, used = evaluate(side) or (None, [])
        if len(used) != 1:
            is_valid = sorted(used) == sorted(example.extra)
            return is_valid, is_valid and value == example.answer
    return False, False


def _random_value(numbers: list[int], rng: random.Random) -> int:
    """The numbers combined in a random order by random operations, or 0 if a division left a remainder."""
    value, *rest = sorted(numbers, key=lambda _: rng.random())
    for number in rest:
        quotient = 0 if value % number else value // number
        value = (value + number, abs(value - number), value * number, quotient)[int(4 * rng.random())]
        if not value:
            break
    return value


def _steps(node: Node) -> list[str]:
    """A line for each operation, innermost first, which leaves the student to assemble the expression."""
    if node.left is None or node.right is None:
        return []
    left, right = (f"({side.value})" if side.bottom != 1 else side.value for side in (node.left, node.right))
    return [*_steps(node.left), *_steps(node.right), f"{left} {node.operator} {right} = {node.value}"]
