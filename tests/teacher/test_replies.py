import pytest

from canvasanneal.tasks import Example, get_task
from canvasanneal.teacher.replies import read_reply, request_messages

TASK, EXAMPLE = get_task("gsm8k"), Example("How many?", "4217")


@pytest.mark.parametrize(
    ("text", "finish_reason"),
    [
        ("Sure!\n```\n<reasoning>Add them.</reasoning>\n```\nIt is 4217.", "stop"),
        ("Add them.", "stop"),
        ("Add them.", None),
        ("<reasoning>Add them.", "eos"),
        ("It is 4217, but I must not say so.</think>Add them.", "stop"),
        ("<reasoning>Add them.<answer>4217</answer>", "stop"),
        ("<think>I must end in </reasoning>.</think><reasoning>Add them.</reasoning>", "stop"),
        ("<reasoning>Add them.</reasoning> Furthermore", "length"),
    ],
)
def test_only_the_reasoning_is_kept(text, finish_reason):
    assert read_reply(TASK, EXAMPLE, text, finish_reason).trace == "<reasoning>\nAdd them.\n</reasoning>"


@pytest.mark.parametrize(
    ("text", "finish_reason", "problem"),
    [
        ("<reasoning>Add", "length", "cut off"),
        ("<think>Hm", "length", "cut off"),
        *[
            ("<reasoning>First, 48 / 2 = 2", reason, "cut off")
            for reason in ("error", "abort", "insufficient_system_resource", "model_length", "novel", None)
        ],
        ("First, 48 / 2 = 2", "abort", "cut off"),
        ("<reasoning>...</reasoning>", "stop", "empty"),
        ("", "content_filter", "refused"),
        ("I’m sorry, but no.", "stop", "refused"),
        ("I can't help with that.", "stop", "refused"),
    ],
)
def test_replies_that_make_no_trace(text, finish_reason, problem):
    outcome = read_reply(TASK, EXAMPLE, text, finish_reason)
    assert (outcome.trace, outcome.problem) == (None, problem)


@pytest.mark.parametrize(
    ("task", "text", "finish_reason", "expected"),
    [
        ("xlam", "", "stop", "<think>\nThought.\n</think>"),
        ("xlam", "<tool_call>{", "length", "<think>\nThought.\n</think>"),
        ("xlam", "<think>Said.</think>", "stop", "<think>\nSaid.\n</think>"),
        ("xlam", "", "length", "cut off"),
        ("xlam", "", "abort", "cut off"),
        ("xlam", "Sorry, no.", "stop", "refused"),
        ("gsm8k", "Said.", "stop", "<reasoning>\nSaid.\n</reasoning>"),
        ("gsm8k", "", "stop", "<reasoning>\nThought.\n</reasoning>"),
        ("gsm8k", "", "length", "cut off"),
    ],
)
def test_a_thought_that_the_server_split_off(task, text, finish_reason, expected):
    outcome = read_reply(get_task(task), EXAMPLE, text, finish_reason, "Thought.")
    assert (outcome.trace or outcome.problem) == expected


@pytest.mark.parametrize("name", ["xlam", "gsm8k"])
def test_a_thought_that_quotes_its_instructions_is_kept_whole(name):
    task = get_task(name)
    thought = "I begin with {}, end with {}. Add them.".format(*task.words)
    assert "Add them." in read_reply(task, EXAMPLE, "", "stop", thought).trace


def test_the_request_has_length_tags_and_problem_but_not_the_answer():
    content = request_messages(TASK, EXAMPLE, 200)[0]["content"]
    assert all(part in content for part in ("200 words", "<reasoning>", "</reasoning>", "How many?"))
    assert "4217" not in content
