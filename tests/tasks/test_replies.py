import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from canvasanneal.tasks import Example, get_task
from canvasanneal.tasks.answers.boxes import last_box
from canvasanneal.tasks.answers.checkers import CHECKERS
from canvasanneal.tasks.answers.numerals import gold_number, numbers_in
from canvasanneal.tasks.answers.tool_calls import parse_reply
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.data.row import DataRow
from canvasanneal.tasks.loading import build_task
from canvasanneal.tasks.rewards.grading import MAX_COMPLETION_CHARS
from tests.tasks.fuzzing import seeded

EXAMPLES = {
    "gsm8k": Example("?", "12"),
    "math": Example("?", "12"),
    "countdown": Example("?", 12, extra=[1, 2, 6]),
    "sudoku": Example("0034341200434321", "1234341221434321"),
}
PIECES = [
    *[
        "<reasoning>",
        "</reasoning>",
        "<answer>",
        "</answer>",
        r"\boxed",
        r"\boxed{",
        r"\frac",
        r"\times",
        "<<",
    ],
    *["12", "1,000", "^{2", *"0126{}()+-*/=.,$\\ \n²٣"],
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=25).map("".join)


@pytest.mark.parametrize("name", EXAMPLES)
@seeded(80)
@given(text=TEXTS, after=TEXTS)
def test_any_reply_gets_a_bounded_reward_that_ignores_what_follows_the_end(name, text, after):
    task, example = get_task(name), EXAMPLES[name]
    for reply in (text, f"<answer>{text}</answer>"):
        reward = task.reward(reply, example)
        assert all(math.isfinite(part) and 0 <= part <= 2 for part in reward.values())
        assert task.reward(f"{reply}<|endoftext|>{after}", example) == reward
        assert task.is_correct(reply, example) or not reward.get("correct")
    assert task.leaks(text, example) in (True, False)


@pytest.mark.parametrize("piece", [*PIECES, "</reasoning> ", "1.", "= ", "\\frac{1"])
def test_long_repetitions_end(piece):
    """At this length a quadratic pattern would run for minutes."""
    text = piece * (100_000 // len(piece) - 20)
    for name, example in EXAMPLES.items():
        task = get_task(name)
        assert not task.reward(f"<reasoning>{text}<answer>{text}x", example).get("correct")
        task.leaks(text, example)
    assert (
        get_task("gsm8k").parse(DataRow({"question": "?", "answer": f"{text}#### 7"}, "here")).answer == "7"
    )


@pytest.mark.parametrize("piece", ["<tool_call>", "\u0301\u0323", "`", "1,", "["], ids=range(5))
def test_the_longest_completion_is_graded(piece):
    """Parsed carelessly, the first two take quadratic time, and so minutes."""
    text = piece * (MAX_COMPLETION_CHARS // len(piece))
    for checker in CHECKERS:
        task = build_task(TaskConfig("custom", checker=checker))
        assert task.reward(text, Example("?", "12")) == {"correct": 0, "format": 0}
    assert parse_reply(text).calls == []


BALANCED = st.recursive(
    st.sampled_from(["1", "x", r"\{", r"\}", r"\\"]),
    lambda inner: inner.map("{{{}}}".format) | st.lists(inner, min_size=1).map("".join),
)


@seeded()
@given(TEXTS, BALANCED)
def test_the_last_box_is_found_whole(before, content):
    assert last_box(f"{before} \\boxed{{{content}}} and }}") == content


@seeded()
@given(st.text("0123456789,.-+eE/ ", max_size=12))
def test_a_gold_number_is_pythons(text):
    if (gold := gold_number(text)) is not None:
        assert numbers_in(gold) == [Fraction(text.replace(",", ""))]


@seeded()
@given(st.decimals(-(10**12), 10**12, places=2))
def test_numbers_survive_formatting(value):
    assert numbers_in(f"It is {value:,}, or ${value}.") == [value, value]
