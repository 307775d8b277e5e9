from concurrent.futures import ThreadPoolExecutor

import pytest

from canvasanneal.errors import InputError
from canvasanneal.tasks import Example, get_task
from canvasanneal.tasks.answers import math_equality
from canvasanneal.tasks.data.row import DataRow

TASK = get_task("math")


def is_correct(gold, answer):
    return TASK.is_correct(f"<answer>{answer}</answer>", Example("?", gold))


@pytest.mark.parametrize(
    ("gold", "answer", "expected"),
    [
        (r"\frac{1}{2}", r"\boxed{0.5}", True),
        (r"\frac{1}{2}", r"$\dfrac12$", True),
        (r"\frac{1}{2}", r"\( 1/2 \)", True),
        (r"2\sqrt{2}", r"So \boxed{\sqrt{8}}.", True),
        (r"x^2+2x+1", r"\boxed{(x+1)^2}", True),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}", True),
        (r"\{1,2\}", r"\boxed{\{2,1\}}", True),
        ("65536", r"\boxed{2^{2^{2^{2}}}}", True),
        ("4", "boxed{4}", True),
        ("4", r"$\boxed 4$", True),
        (r"\frac{1}{2^{98}}", r"\boxed{4^{-49}}", True),
        ("0", r"\boxed{\sqrt{8} - 2\sqrt{2}}", True),
        (r"\frac{1}{2^{98}}", r"\boxed{\frac{1}{2^{97}}}", False),
        ("0.0000001", r"\boxed{0.0000002}", False),
        ("0", r"\boxed{10^{-30}}", False),
        ("(1,2)", r"\boxed{(2,1)}", False),
        ("[1,2)", r"\boxed{[1,2]}", False),
        (r"\frac{1}{3}", r"\boxed{0.33}", False),
        ("4", r"\boxed{4} or \boxed{5}", False),
        ("4", r"\boxed{4, 5}", False),
        ("4", r"\boxed{}", False),
        ("4", "len('four')", False),
    ],
)
def test_answers_are_compared_by_value(gold, answer, expected):
    assert is_correct(gold, answer) is expected


@pytest.mark.parametrize(
    ("text", "correct", "layout"),
    [
        ("<answer>\n\\boxed{4}\n</answer><|endoftext|>\\boxed{5}", 2.0, 0.5),
        (r"<answer>\boxed{5}</answer>", 0, 0.5),
        ("<answer>4</answer>", 2.0, 0),
        (r"\boxed{4}", 2.0, 0),
        (r"<|im_end|><answer>\boxed{4}</answer>", 0, 0),
    ],
)
def test_format_needs_both_box_and_tags(text, correct, layout):
    assert TASK.reward(text, Example("?", "4")) == {"correct": correct, "format": layout}


@pytest.mark.parametrize(
    "tower", ["7^{7^{7^{7}}}", "9^9^9", "2^{ 99^{98} }", "2^{2^{" + "9" * 400 + "}}"], ids=range(4)
)
def test_a_tower_of_exponents_is_wrong_without_a_wait(tower, monkeypatch):
    monkeypatch.setattr(math_equality, "_worker", None)
    assert not is_correct("4", rf"\boxed{{{tower}}}")


def test_the_time_limit_holds_off_the_main_thread(monkeypatch):
    with ThreadPoolExecutor(1) as thread:
        with monkeypatch.context() as patch:
            patch.setattr(math_equality._worker, "_time_limit", 0.5)
            assert not thread.submit(is_correct, "4", r"\boxed{(9^{9})^{(9^{9})}+1}").result(60)
        assert math_equality._worker._child.process.returncode == -9
        assert thread.submit(is_correct, "4", r"\boxed{2+2}").result(60)


def test_answer_and_trace_come_from_the_solution():
    solution = r"Let $x = 2.5.$ Halve it. That is $\frac{5}{4}.$  So we get $\boxed{\frac{5}{4}}$. Done."
    example = TASK.parse(DataRow({"problem": "?", "solution": solution}, "here"))
    assert example.answer == r"\frac{5}{4}"
    assert example.trace == "<reasoning>\nLet $x = 2.5.$ Halve it.\n</reasoning>"
    assert TASK.leaks(solution, example) and not TASK.leaks(example.trace, example)
    assert sum(TASK.reward(TASK.solution(example), example).values()) == 2.5
    with pytest.raises(InputError, match="here: field 'solution'"):
        TASK.parse(DataRow({"problem": "?", "solution": "No box."}, "here"))


def test_a_solution_with_an_empty_box_is_left_out_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("problem,solution\nOne?,\\boxed{}\nTwo?,\\boxed{2}\n")
    assert [example.answer for example in TASK.read(tmp_path / "a.csv")] == ["2"]
    assert "a.csv:2: left out" in caplog.text


def test_an_answer_that_a_spreadsheet_rounded_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("problem,answer\nHow many?,1.23457E+11\n")
    with pytest.raises(InputError, match=r"a.csv:2: .*every digit"):
        TASK.read(tmp_path / "a.csv")


@pytest.mark.parametrize("answer", [0.000025, "2.5e-05"])
def test_an_exponent_as_python_writes_it_is_not_latex(answer):
    example = TASK.parse(DataRow({"problem": "?", "answer": answer}, "here"))
    assert TASK.is_correct(r"\boxed{0.000025}", example)
