"""reasoning-gym's tasks. CANVASANNEAL_GYM_SWEEP=1 tries all of them in place of a sample."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from canvasanneal.errors import InputError
from canvasanneal.tasks import get_task
from canvasanneal.tasks.config import SourceConfig, TaskConfig
from canvasanneal.tasks.gym import library, problems
from canvasanneal.tasks.gym.scorers import has_full_marks, inert_formula
from canvasanneal.tasks.loading import TaskData, build_task, task_parts
from canvasanneal.tasks.rewards.grading import Grader

HAS_GYM = find_spec("reasoning_gym") is not None
needs_gym = pytest.mark.skipif(not HAS_GYM, reason="the reasoning-gym extra is not installed")
IS_SWEEP = HAS_GYM and bool(os.environ.get("CANVASANNEAL_GYM_SWEEP"))
SAMPLE = ["coin_flip", "complex_arithmetic", "graph_color", "n_queens", "rush_hour", "simple_integration"]
TRIED = sorted(library.generators().keys() - library.REFUSED.keys()) if IS_SWEEP else SAMPLE
JUNK = ["", "...", "I do not know", "nan", "inf", "0", "[]", "{}", "[NaN, NaN, NaN]", "None", "True False"]


def tagged(answer):
    return f"<reasoning>\nSo.\n</reasoning>\n<answer>\n{answer}\n</answer>"


@pytest.mark.parametrize(
    "text",
    ["open('f')", "Integral(x)", "x.real", "S('1')", "exp('1')", "exp(x=1)", "sin(*x)", "sin(x)(x)",
     "[x][0]", "lambda: 1", "exit()", "N(x)", "_", "(x := 1)", "f'{x}'", "x if x else x", "1 << 9", "x; x",
     "\0", "-" * 1999 + "x"],
)  # fmt: skip
def test_only_a_formula_is_a_formula(text):
    assert inert_formula(text) is None


def test_a_formula_is_rebuilt_without_what_the_tree_leaves_out():
    assert inert_formula("-3*X**2/4 +\n atan(0.5*x) + C # open('f')") == "-3 * X ** 2 / 4 + atan(0.5 * x) + C"


@pytest.mark.parametrize(
    ("name", "gold", "metadata", "right", "wrong"),
    [
        (
            "countdown",
            "",
            {"numbers": [7, 3, 5], "target": 20},
            "5*(7-3)",
            ["20", "7+3+5+5", "5*(7-3)+len('')"],
        ),
        ("puzzle24", "", {"numbers": [1, 3, 5, 9]}, "1*3*5+9", ["6+6+6+6", "9*3-5/1"]),
        ("binary_matrix", "0 1", {}, "0 1", ["[[0, 1]]"]),
        ("coin_flip", "0.375", {}, "3/8", ["0", "0.3", "1/0"]),
        ("complex_arithmetic", "", {"result": (2, -1)}, "2.0 - i", ["nan", "2 + i"]),
        ("figlet_font", "ABSTRACTIONS", {}, "abstractions", ["ABSTRACTIONX"]),
        ("game_of_life_halting", "False", {}, "false", ["True", "maybe"]),
        ("number_sorting", "['1.5', '2']", {}, "[1.5, 2.0]", ["[NaN, NaN]", "[1, 2]"]),
    ],
)
def test_wrong_answers_that_the_library_passes_or_runs_are_wrong(name, gold, metadata, right, wrong):
    entry = {"answer": gold, "metadata": metadata}
    assert [each for each in [right, *wrong] if has_full_marks(name, "{}", each, entry)] == [right]


def test_a_missing_or_changed_library_is_refused_before_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "reasoning_gym", raising=False)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="need the reasoning-gym extra"):
        patch.setattr(sys, "path", [str(tmp_path)])
        library.require_audited_release()
    (tmp_path / "reasoning_gym").mkdir()
    (tmp_path / "reasoning_gym/__init__.py").write_text(
        f"__version__ = '{library.RELEASE}'; raise SystemExit"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=f"is not release {library.RELEASE}"):
        get_task("gym_gcd").generate("eval")


def test_options_reach_only_their_own_task():
    held_out = {"hard": SourceConfig(options={"max_value": 99}), "gym_lcm": SourceConfig()}
    parts = task_parts(TaskConfig(name="gym_gcd", options={"max_value": 9}, held_out=held_out))
    assert [(each.name, each.options) for each in parts.values()] == [
        ("gym_gcd", {"max_value": 9}),
        ("gym_gcd", {"max_value": 99}),
        ("gym_lcm", None),
    ]
    own_rows = TaskConfig(name="gym_gcd+gym_logs", sources={"gym_logs": SourceConfig(train_data="logs.csv")})
    assert task_parts(own_rows)["gym_logs"].name == "custom"
    with pytest.raises(InputError, match="does not apply to the sudoku task"):
        TaskConfig(name="sudoku", options={"max_value": 9})
    with pytest.raises(InputError, match=r"task\.sources\.gym_gcd\.options"):
        TaskConfig(name="gym_gcd+gym_lcm", options={"max_value": 9})


@needs_gym
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("leg_count", {}, "choose one of gym_leg_counting"),
        ("codeio", {}, "gym_codeio is not offered"),
        ("gcd", {"most": 5}, "has no task.options.most; it has min_numbers"),
        ("gcd", {"seed": 5}, "each split has its own seeds"),
        ("gcd", {"max_value": "5"}, "like its default, 1000"),
        ("gcd", {"max_value": 0}, "max_value must be > min_value"),
    ],
)
def test_a_wrong_name_or_option_is_named(name, options, message):
    with pytest.raises(InputError, match=message):
        library.create(name, options, 0, 10)


@needs_gym
def test_a_small_task_is_divided_whole_and_graded_in_a_mixture():
    small = SourceConfig(name="gym_count_bits", options={"min_n": 1, "max_n": 40})
    data = TaskData(TaskConfig(name="bits+sorting", sources={"bits": small}, train_limit=50, eval_limit=50))
    sides = [[each for each in side if each.subset == "bits"] for side in (data.training(), data.scored())]
    numbers = [each.entry["metadata"]["number"] for side in sides for each in side]
    assert all(sides) and sorted(numbers) == list(range(1, 41))
    count = sides[0][0].entry["metadata"]["number"].bit_count()
    replies = [tagged(count), tagged(f"{count}."), f"<reasoning>{tagged(count)}</reasoning>"]
    with Grader(data.task) as grader:
        grades = grader.submit(replies, sides[0][:1] * 3).result()
    assert [(grade.total, grade.correct) for grade in grades] == [(1, True), (0, False), (0, False)]


@needs_gym
def test_problems_are_the_same_under_any_hash_seed():
    show = (
        "import canvasanneal as ca; print([e.key for e in ca.get_task('gym_ransom_note').generate('eval')])"
    )
    variables = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output([sys.executable, "-c", show], env=each) for each in variables}) == 1


@needs_gym
@pytest.mark.parametrize("name", TRIED)
def test_gold_earns_full_marks_and_junk_does_not_and_nothing_is_run(name, tmp_path):
    task = build_task(TaskConfig(name=f"gym_{name}"))
    code = f"open('{tmp_path}/ran', 'w')"
    for seed in range(20 if IS_SWEEP else 2):
        example = problems._draw(name, "{}", seed)
        if example.answer is not None:
            assert task.reward(task.solution(example), example) == {"correct": 1}, seed
        junk = [each for each in JUNK if example.answer not in (each, f"{each}.0")]
        replies = ["", *map(tagged, [*junk, code, json.dumps(code)])]
        assert [reply for reply in replies if task.is_correct(reply, example)] == [], seed
    assert not (tmp_path / "ran").exists()
