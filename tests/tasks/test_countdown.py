import itertools
import random
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from canvasanneal.errors import InputError
from canvasanneal.tasks import get_task
from canvasanneal.tasks.answers import countdown_solver
from canvasanneal.tasks.answers.arithmetic import evaluate
from canvasanneal.tasks.answers.countdown_solver import solve
from canvasanneal.tasks.data.row import DataRow
from tests.tasks.fuzzing import seeded

TASK = get_task("countdown")


def problem(numbers, target):
    return TASK.parse(DataRow({"nums": numbers, "target": target}, "here"))


def python_value(expression):
    """Python's own grammar, on expressions that these tests build."""
    try:
        return eval(re.sub(r"\d+", r"Fraction(\g<0>)", expression), {"Fraction": Fraction})
    except ZeroDivisionError:
        return None


@pytest.mark.parametrize(
    ("answer", "total"),
    [
        ("12 * 6 / 3", 1.1),
        (r"\boxed{12 \times 6 \div 3 = 24}", 1.1),
        ("24 = (12 × 6) ÷ 3.", 1.1),
        (r"\[ \left( \frac{12}{3} \right) \cdot 6 \]", 1.1),
        (r"$12 / \frac{3}{6}$", 1.1),
        ("12(6/3)", 1.1),
        ("12 + 6 + 3 = 24", 0.1),
        ("12 + 6 + 3 = 12 * 6 / 3", 0.1),
        ("24", 0),
        ("12 + 12", 0),
        ("12 * 6 / 3 * 1", 0),
        ("12 * 6 // 3", 0),
        ("12 ** 6 ** 3", 0),
        ("12 6 3", 0),
        ("12 * (6 / 3", 0),
        ("12 * 6 / 3.0", 0),
        ("<|endoftext|>12 * 6 / 3", 0),
    ],
)
def test_reward(answer, total):
    text, example = f"<answer>{answer}</answer>", problem([3, 6, 12], 24)
    assert sum(TASK.reward(text, example).values()) == pytest.approx(total)
    assert TASK.is_correct(text, example) == (total > 1)


def test_arithmetic_is_exact_and_has_no_powers():
    assert TASK.is_correct("<answer>8/(3-8/3)</answer>", problem([3, 3, 8, 8], 24))  # 23.999… in floats
    assert not TASK.is_correct("<answer>99**98**97</answer>", problem([99, 98, 97], 1))


EXPRESSIONS = st.recursive(
    st.integers(0, 100).map(str),
    lambda inner: (
        st.tuples(inner, st.sampled_from("+-*/"), inner).map(" ".join)
        | inner.map("({})".format)
        | inner.map("-{}".format)
    ),
    max_leaves=8,
)


@seeded()
@given(EXPRESSIONS)
def test_values_are_pythons(expression):
    value, numbers = python_value(expression), [int(number) for number in re.findall(r"\d+", expression)]
    assert evaluate(expression) == (None if value is None else (value, numbers))


@seeded(200)
@given(st.lists(st.sampled_from([*"0179+-*/()[]{} .x²٣$", r"\frac", r"\times", r"\left", "**"])).map("".join))
def test_any_text_has_a_value_made_of_its_own_numbers_or_none(text):
    if (found := evaluate(text)) is not None:
        assert found[1] == [int(number) for number in re.findall("[0-9]{1,30}", text)]


def test_the_solver_agrees_with_brute_force():
    rng = random.Random(0)
    for _ in range(8):
        numbers = [rng.randint(0, 12) for _ in range(3)]
        reachable = {
            python_value(shape.format(*order, *operators))
            for order in itertools.permutations(numbers)
            for operators in itertools.product("+-*/", repeat=2)
            for shape in ("({0}{3}{1}){4}{2}", "{0}{3}({1}{4}{2})")
        }
        for target in range(50):
            root = solve(numbers, target)
            assert (root is not None) == (target in reachable)
            assert root is None or python_value(str(root)) == target
    assert python_value(str(solve([3, 3, 8, 8], 24))) == 24


def test_dead_ends_are_skipped_and_no_solution_with_them(monkeypatch):
    rng = random.Random(0)
    rows = [([rng.randint(0, 13) for _ in range(size)], rng.randint(0, 99)) for size in [4] * 60 + [5] * 6]
    rows += [([3, 3, 8, 8], 24), ([0, 7, 11, 13], 0), ([1, 1, 1, 1, 1], 7), ([1, 2, 3, 4, 5, 6], 311)]
    found = [solve(*row) for row in rows]
    assert None in found
    monkeypatch.setattr(countdown_solver._Reach, "allows", lambda *_: True)
    assert found == [solve(*row) for row in rows]


def test_a_row_without_a_solution_is_not_searched(monkeypatch):
    monkeypatch.setattr(countdown_solver, "_joins", None)
    assert solve([2, 3, 5, 7, 11, 13], 999_999_937) is None


def test_both_file_forms_give_one_example():
    published = TASK.parse(DataRow({"input": "30,100,93", "output": "23"}, "here"))
    assert published == problem([30, 100, 93], 23) == problem("[30, 100, 93]", 23.0)


@pytest.mark.parametrize(
    ("numbers", "target"), [([1], 1), ([1] * 7, 7), ([1, 2.5], 3), ("1,-2", 3), ([1, 2], "1,000")]
)
def test_bad_rows(numbers, target):
    with pytest.raises(InputError, match=r"here: field '(nums|target)'"):
        problem(numbers, target)


def test_the_trace_withholds_the_expression():
    example = problem([30, 100, 93], 23)
    assert (
        TASK.solve(example)
        == "<reasoning>\nWe need 23 from 30, 100, 93.\n100 - 30 = 70\n93 - 70 = 23\n</reasoning>"
    )
    assert not TASK.leaks(TASK.solve(example), example)
    assert TASK.leaks("So 30 - (100 - 93) = 23.", example)


def test_an_impossible_problem_has_no_trace_and_no_target():
    assert TASK.solve(problem([1, 1, 1], 50)) is None
    with pytest.raises(InputError, match="here: 50 cannot be made"):
        TASK.solution(problem([1, 1, 1], 50))


def test_the_task_of_four_numbers_generates_problems_that_its_solver_answers():
    task = get_task("countdown4")
    held_out = task.generate("eval")
    assert {len(example.extra) for example in held_out} == {4}
    assert all(task.is_correct(task.solution(example), example) for example in held_out[:40])
    assert not set(map(task.identity, held_out)) & set(map(task.identity, task.generate("train")))
