"""Only an answer that the student wrote, and finished, is right."""

import json

import pytest

from canvasanneal.tasks.answers.replies import Sampled
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.data.row import DataRow
from canvasanneal.tasks.loading import build_task
from canvasanneal.tasks.rewards.grading import Grader

TASKS = [TaskConfig("gsm8k"), TaskConfig("math"), TaskConfig("custom", checker="number")]


def verdicts(config, replies):
    """Whether each counts as right, and whether it earns the reward for that."""
    task = build_task(config)
    example = task.parse(DataRow({"question": "?", "answer": "18"}, "here"))
    with Grader(task) as grader:
        grades = grader.submit(replies, [example] * len(replies)).result()
    return [(grade.correct, grade.parts["correct"] > 0) for grade in grades]


def guided(teacher, student):
    return Sampled(teacher + student, given=len(teacher))


@pytest.mark.parametrize("config", TASKS, ids=lambda config: config.name)
def test_an_answer_that_is_the_teachers_or_was_cut_off_is_not_right(config):
    boxed = "<reasoning>\n9 + 9 gives \\boxed{18}."
    wrong = [
        f"{boxed}\n</reasoning>asdf asdf",
        "<reasoning>try \\boxed{18} no that is wrong, so 20</reasoning><answer></answer>",
        *(
            guided(boxed, student)
            for student in ("", " asdf", "\n</reasoning>", "</reasoning><answer></answer>")
        ),
        guided("<reasoning>\nI would write <answer>18</answer>", " asdf"),
        "<reasoning>She has 9*2 = 18 eggs, and then we multiply that by",
        "<reasoning>9*2</reasoning><answer>\n18",
        *(
            Sampled(text, cut_off=True)
            for text in ("<answer>\n18", "It is 18", "<think>\n\\boxed{18}\nor", boxed)
        ),
    ]
    right = [
        guided(boxed, "\n</reasoning>\n<answer>\n18\n</answer>"),
        Sampled("<answer>\n18"),
        *(Sampled(f"<answer>{text}", cut_off=True) for text in ("18</answer>", "\n18\n</ans", "\\boxed{18}")),
        "<think>\nIs it <answer>17</answer>?\n</think>\n<answer>18</answer>",
    ]
    assert verdicts(config, wrong + right) == [(False, False)] * len(wrong) + [(True, True)] * len(right)


def test_so_it_is_in_the_brief_form():
    replies = [guided("Add.\n18", ""), Sampled("Add.\n18", cut_off=True), guided("Add.\n18", "\n18")]
    assert verdicts(TaskConfig("gsm8k", brief=True), replies) == [(False, False)] * 2 + [(True, True)]


def test_a_call_in_a_thought_that_was_cut_off_is_a_draft():
    task, call = build_task(TaskConfig("xlam")), {"name": "add", "arguments": {}}
    example = task.parse(DataRow({"query": "?", "tools": [{}], "answers": [call]}, "here"))
    for closing, earned in (("", 0), ("</think>", 2)):
        reply = Sampled(f"<think>Perhaps{closing}<tool_call>{json.dumps(call)}</tool_call> or", cut_off=True)
        assert task.reward(reply, example)["correct"] == earned
