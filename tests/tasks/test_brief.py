"""The form without instructions or tags."""

import json

import pytest

from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import build_task, load_examples
from canvasanneal.tasks.rewards.grading import Grader

ROWS = {
    "countdown": ({"nums": [30, 100, 93], "target": 23}, "30,100,93:23", "100-30=70\n93-(100-30)"),
    "gsm8k": ({"question": "2 and 3?", "answer": "Add them.\n#### 5"}, "2 and 3?", "Add them.\n5"),
    "math": (
        {"problem": "Half?", "solution": r"Halve one. So \boxed{1/2}."},
        "Half?",
        "Halve one.\n\\boxed{1/2}",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_brief_reply_earns_what_the_full_one_does(tmp_path, name):
    row, prompt, reply = ROWS[name]
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    totals = []
    for brief in (False, True):
        config = TaskConfig(name, str(tmp_path / "rows.jsonl"), brief=brief)
        task, [example] = build_task(config), load_examples(config, "train")
        texts = [task.solution(example), example.trace, f"{task.solution(example)}\n<answer>7</answer>", ""]
        with Grader(task) as grader:
            scores = grader.submit(texts, [example] * 4).result()
        assert [score.correct for score in scores] == [True, False, False, False]
        totals.append(scores[0].total)
    assert (task.messages(example), task.solution(example)) == ([{"role": "user", "content": prompt}], reply)
    assert totals[0] == totals[1]
