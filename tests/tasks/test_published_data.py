"""The graders on whole published data sets and on real LLaDA-8B-Instruct replies."""

import json
import re
from dataclasses import replace

import pytest

from canvasanneal.tasks import get_task
from canvasanneal.tasks.data.row import DataRow


def changed(name, answer):
    if name == "countdown":
        return f"{answer} + 1"
    if name == "sudoku":
        return answer[1] + answer[1:]
    bumped = re.sub(r"\d", lambda digit: str(int(digit[0]) % 9 + 1), answer, count=1)
    return bumped if bumped != answer else r"\boxed{17}"


@pytest.mark.parametrize(
    ("name", "file", "rows", "top"),
    [
        ("gsm8k", "gsm8k/train.jsonl", 7473, 4.0),
        ("gsm8k", "gsm8k/test.jsonl", 1319, 4.0),
        ("math", "math/math500_test.jsonl", 500, 2.5),
        ("math", "math/train_sample.jsonl", 698, 2.5),  # two of the 700 have an empty box
        ("countdown", "countdown/train_sample.jsonl", 6000, 1.1),
        ("countdown", "countdown/countdown_cd3_test.jsonl", 256, 1.1),
        ("sudoku", "sudoku/4x4_test_sudoku.csv", 500, 1.0),
    ],
)
def test_every_gold_answer_is_right_and_a_changed_one_wrong(shared, name, file, rows, top):
    task = get_task(name)
    examples = task.read(shared / "data" / file)
    assert len(examples) == rows
    for example in examples:
        solution = task.solution(example)
        assert sum(task.reward(solution, example).values()) == pytest.approx(top), example.source
        assert task.is_correct(solution, example), example.source
        gold = solution.partition("<answer>")[2].removesuffix("</answer>").strip()
        assert not task.is_correct(f"<answer>{changed(name, gold)}</answer>", example), example.source
        if name == "countdown":
            assert not task.is_correct(solution, replace(example, answer=example.answer + 1))


@pytest.mark.parametrize(
    ("name", "file", "verdict", "least"),
    [
        ("gsm8k", "gsm8k", "math_verify_correct", 0.99),
        ("math", "math500", "math_verify_correct", 0.98),
        ("countdown", "countdown", "d1_correct", 0.99),
    ],
)
def test_agreement_with_other_graders(shared, name, file, verdict, least):
    task, agreed = get_task(name), []
    for line in (shared / f"data/llada_generations/{file}_256.jsonl").read_text().splitlines():
        row = json.loads(line)
        gold = row["ground_truth"]
        fields = {"nums": gold[0], "target": gold[1]} if name == "countdown" else {"answer": gold}
        agreed.append(
            task.is_correct(row["generation"], task.parse(DataRow(row | fields, file))) == row[verdict]
        )
    assert sum(agreed) / len(agreed) >= least
