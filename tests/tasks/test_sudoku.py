import numpy as np
import pytest

from canvasanneal.errors import InputError
from canvasanneal.tasks import get_task
from canvasanneal.tasks.data.row import DataRow

TASK = get_task("sudoku")
PUZZLE, GOLD, OTHER = "0034341200434321", "1234341221434321", "2134341212434321"


def puzzle(**fields):
    return TASK.parse(DataRow({"Puzzle": PUZZLE, "Solution": GOLD} | fields, "here"))


@pytest.mark.parametrize(
    ("answer", "cells"),
    [
        (GOLD, 1.0),
        (OTHER, 1.0),
        ("1 2 3 4\n3 4 1 2\n2 1 4 3\n4 3 2 1", 1.0),
        ("1134341221434321", 0.75),
        (PUZZLE, 0.0),
        ("1234341221434322", 0.0),
        (GOLD[:-1], 0.0),
        (GOLD + "1", 0.0),
    ],
)
def test_any_solution_counts_and_clues_must_stay(answer, cells):
    text = f"<answer>{answer}</answer>"
    assert TASK.reward(text, puzzle()) == {"cells": cells}
    assert TASK.is_correct(text, puzzle()) == (cells == 1)


def test_leading_zeros_survive_a_csv_file(tmp_path):
    (tmp_path / "a.csv").write_text(f"Puzzle,Solution\n{PUZZLE},{GOLD}\n")
    assert TASK.read(tmp_path / "a.csv")[0].prompt == PUZZLE


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"Puzzle": int(PUZZLE)}, "leading zeros"),
        ({"Puzzle": "11" + "0" * 14}, "can be solved"),
        ({"Puzzle": GOLD}, "has a blank"),
        ({"Solution": GOLD[::-1][1:] + "2"}, "field 'solution'"),
    ],
)
def test_bad_rows(fields, message):
    with pytest.raises(InputError, match=message):
        puzzle(**fields)


def test_generated_grids_obey_the_rules_and_traces_withhold_them():
    for example in TASK.generate("eval"):
        grid = np.array(list(example.answer)).reshape(4, 4)
        boxes = grid.reshape(2, 2, 2, 2).swapaxes(1, 2).reshape(4, 4)
        assert all(sorted(unit) == list("1234") for unit in [*grid, *grid.T, *boxes])
        assert example.prompt.count("0") == 8
        assert not TASK.leaks(TASK.solve(example), example)
    assert TASK.leaks("Row 1: 2 1 3 4\nRow 2: 3 4 1 2\nRow 3: 1 2 4 3\nRow 4: 4 3 2 1", puzzle())
