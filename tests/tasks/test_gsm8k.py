import pytest

from canvasanneal.tasks import Example, get_task
from canvasanneal.tasks.data.row import DataRow

TASK = get_task("gsm8k")
EXAMPLE = Example("How many?", "1200")
FULL = {"correct": 2.0, "strict_format": 0.5, "soft_format": 0.5, "int_output": 0.5, "xml_count": 0.5}


def reply(answer):
    return f"<reasoning>\nOne line.\nAnother.\nA third.\n</reasoning>\n<answer>\n{answer}\n</answer>"


@pytest.mark.parametrize("tail", ["", "\n", "<|endoftext|>" + reply(7), "\n<|role_end|>\\boxed{7}"])
def test_the_requested_layout_earns_every_part_whatever_follows_the_end(tail):
    assert TASK.reward(reply(1200) + tail, EXAMPLE) == FULL


def test_text_after_the_end_earns_nothing():
    assert sum(TASK.reward("<|eot_id|>" + reply(1200), EXAMPLE).values()) == 0
    assert not TASK.is_correct(reply(7) + "<|endoftext|>" + reply(1200), EXAMPLE)


@pytest.mark.parametrize(
    "answer",
    [
        "1,200",
        "$1200.00",
        r"\boxed{\$1,\!200}",
        r"1{,}200 \text{ eggs}",
        r"\boxed{1200 \text{ cm}^2}",
        "1200 m^{3}",
        "2400/2",
        "600 * 2 = 1200",
        "1200.",
        "١٢٠٠",
    ],
)
def test_answers_are_compared_as_numbers(answer):
    assert TASK.reward(reply(answer), EXAMPLE)["correct"] == 2.0


@pytest.mark.parametrize(
    "answer",
    [
        "-1200",
        "-$1200",
        "−1200",
        "1200.5",
        "12000",
        "1.200",
        "7 or 1200",
        "1200/0",
        "1200^2",
        r"\frac{1200}{7}",
        "",
    ],
)
def test_wrong_answers(answer):
    assert TASK.reward(reply(answer), EXAMPLE)["correct"] == 0
    assert not TASK.is_correct(reply(answer), EXAMPLE)


@pytest.mark.parametrize(
    ("text", "lost"),
    [
        (reply(7), {"correct": 0}),
        (reply("1200.0"), {"int_output": 0}),
        ("<reasoning>a\nb</reasoning> <answer>1200</answer>", {"strict_format": 0}),
        (reply(1200) + "\n0123456789", {"strict_format": 0, "xml_count": 0.49}),
        (reply(1200) + "x" * 5000, {"strict_format": 0, "xml_count": 0.375}),
        (reply(1200).removesuffix("</answer>"), {"strict_format": 0, "soft_format": 0, "xml_count": 0.375}),
        ("<reasoning>" + reply(1200), {"strict_format": 0, "xml_count": 0.375}),
    ],
    ids=range(7),
)
def test_each_fault_costs_its_own_parts(text, lost):
    assert TASK.reward(text, EXAMPLE) == pytest.approx(FULL | lost)


def test_an_unmarked_last_number_counts_in_evaluation_only():
    text = "<reasoning>\n600 * 2 = 1200\n</reasoning>"
    assert TASK.is_correct(text, EXAMPLE) and TASK.reward(text, EXAMPLE)["correct"] == 0
    assert not TASK.is_correct(text + "<answer>7</answer>", EXAMPLE)


@pytest.mark.parametrize(
    "ending", ["He pays 600*2 = $<<600*2=1200>>1,200 in all.", "He pays 600*2=1200 in all.\nSo it is 1200."]
)
def test_the_default_trace_has_no_notes_and_no_answer(ending):
    worked = f"One costs 3*200=<<3*200=600>>600.\n{ending}\n#### 1,200"
    example = TASK.parse(DataRow({"question": "How much?", "answer": worked}, "here"))
    assert example.answer == "1200"
    assert example.trace == "<reasoning>\nOne costs 3*200=600.\nHe pays 600*2 in all.\n</reasoning>"
    assert TASK.reward(TASK.solution(example), example) == FULL
    assert TASK.leaks(worked, example) and not TASK.leaks(example.trace, example)
