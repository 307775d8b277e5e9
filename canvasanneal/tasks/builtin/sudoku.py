"""4×4 Sudoku. A grid is 16 digits, row after row, with 0 for a blank."""

import random
import re
import zlib
from collections.abc import Hashable
from functools import cache, lru_cache
from operator import eq

from canvasanneal.tasks.answers.replies import stated_answer
from canvasanneal.tasks.base import Example, Split, Task
from canvasanneal.tasks.data.row import DataRow

_GENERATED = {"train": 20_000, "eval": 256}
_BLANKS = 8  # as in d1's test set
_PUZZLE = re.compile(r"[0-4]{16}")
_UNITS = [(i // 4, i % 4, (i // 8, i % 4 // 2)) for i in range(16)]  # each cell's row, column and box
_PEERS = [[j for j, other in enumerate(_UNITS) if any(map(eq, own, other))] for own in _UNITS]


class Sudoku(Task):
    """An example's prompt is the puzzle, and its answer one solution. Any other solution is as good."""

    name = "sudoku"
    instructions = (
        "Complete the 4x4 Sudoku below, given as 16 digits, row after row, with 0 for a blank. Each row, "
        "column and 2x2 box must hold 1, 2, 3 and 4. Reply in this layout, with 16 digits as the answer:\n"
        "<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"
    )
    teacher_instructions = (
        "The problem is a 4x4 Sudoku: 16 digits, row after row, with 0 for a blank. Deduce the blanks one "
        "at a time from their rows, columns and 2x2 boxes. Never write out the finished grid."
    )

    def parse(self, row: DataRow) -> Example:
        if not _PUZZLE.fullmatch(puzzle := "".join(row.text("puzzle").split())):
            raise row.error("puzzle", "16 digits from 0 to 4, stored as text so that leading zeros survive")
        if "0" not in puzzle or not _solutions(puzzle):
            raise row.error("puzzle", "a puzzle that has a blank and can be solved")
        answer = "".join(row.text("solution").split()) if row.has("solution") else _solutions(puzzle)[0]
        if answer not in _solutions(puzzle):
            raise row.error("solution", f"16 digits that solve {puzzle}")
        return Example(puzzle, answer, self.own_trace(row), row.source)

    def generate(self, split: Split) -> list[Example]:
        """Puzzles with eight blanks. A checksum assigns each to one split."""
        rng = random.Random(f"sudoku {split}")
        examples: dict[str, Example] = {}
        while len(examples) < _GENERATED[split]:
            grid = _grids()[int(len(_grids()) * rng.random())]
            blanks = sorted(range(16), key=lambda _: rng.random())[:_BLANKS]
            puzzle = "".join("0" if i in blanks else digit for i, digit in enumerate(grid))
            if (zlib.crc32(puzzle.encode()) % 11 == 0) == (split == "eval"):
                source = f"generated {split}:{len(examples) + 1}"
                examples.setdefault(puzzle, Example(puzzle, grid, source=source))
        return list(examples.values())

    def identity(self, example: Example) -> Hashable:
        return example.prompt

    def reward(self, text: str, example: Example) -> dict[str, float]:
        """The share of blanks filled as in the nearest solution, if the grid is whole and keeps the clues."""
        grid, puzzle = _stated_grid(text), example.prompt
        if len(grid) != 16 or not _fits(grid, puzzle):
            return {"cells": 0.0}
        wrong = min(sum(map(str.__ne__, grid, solution)) for solution in _solutions(puzzle))
        return {"cells": 1 - wrong / puzzle.count("0")}

    def is_correct(self, text: str, example: Example) -> bool:
        return _stated_grid(text) in _solutions(example.prompt)

    def extract(self, text: str, example: Example) -> str | None:
        return _stated_grid(text) or None

    def solve(self, example: Example) -> str:
        """A trace that fills the most constrained blank first, and stops before the last."""
        grid, steps = example.prompt, []
        while grid.count("0") > 1:
            options = {i: _candidates(grid, i) for i in range(16) if grid[i] == "0"}
            i = min(options, key=lambda i: len(options[i]))
            digit = example.answer[i]
            choice = f"can be {' or '.join(options[i])}: take {digit}"
            verdict = f"must be {digit}" if options[i] == [digit] else choice
            steps.append(f"Row {i // 4 + 1}, column {i % 4 + 1} {verdict}.")
            grid = grid[:i] + digit + grid[i + 1 :]
        return self.as_trace("\n".join([*steps, "The last blank takes the digit that its row lacks."]))

    def leaks(self, trace: str, example: Example) -> bool:
        digits = re.sub(r"(?i)row \d:|[\W_]", "", trace)
        return any(solution in digits for solution in _solutions(example.prompt))


def _stated_grid(text: str) -> str:
    return "".join(re.findall(r"[0-9]", stated_answer(text) or ""))


def _fits(grid: str, puzzle: str) -> bool:
    return all(clue in ("0", digit) for clue, digit in zip(puzzle, grid, strict=True))


def _candidates(grid: str, i: int) -> list[str]:
    seen = {grid[j] for j in _PEERS[i]}
    return [digit for digit in "1234" if digit not in seen]


@cache
def _grids() -> list[str]:
    """All 288 finished grids."""
    grids = [""]
    for i in range(16):
        grids = [grid + digit for grid in grids for digit in _candidates(grid.ljust(16, "0"), i)]
    return grids


@lru_cache(maxsize=4096)
def _solutions(puzzle: str) -> list[str]:
    return [grid for grid in _grids() if _fits(grid, puzzle)]
