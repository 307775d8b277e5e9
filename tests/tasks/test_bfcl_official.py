"""Our verdicts against bfcl-eval's, in the environment that CANVASANNEAL_BFCL_VENV names."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from canvasanneal.tasks import get_task
from canvasanneal.tasks.answers.tool_calls import render_calls
from canvasanneal.tasks.builtin.bfcl import CATEGORIES, EXPORTED_AS
from tests.tasks.bfcl_answers import accepted_calls, mutated

VENV = os.environ.get("CANVASANNEAL_BFCL_VENV")
pytestmark = pytest.mark.skipif(
    not VENV, reason="set CANVASANNEAL_BFCL_VENV to an environment with bfcl-eval"
)
task = get_task("bfcl")

OFFICIAL = f"""
import json, sys
from bfcl_eval.constants.enums import Language
from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

for functions, calls, accepted, language, category in map(json.loads, sys.stdin):
    try:
        print(ast_checker(functions, calls, accepted, Language(language), category, "{EXPORTED_AS}")["valid"])
    except (AttributeError, TypeError):  # it trips over some values of the wrong type
        print(False)
"""


def official(folder, program, *arguments, stdin=""):
    command, environment = (
        [Path(VENV, "bin", program), *arguments],
        os.environ | {"BFCL_PROJECT_ROOT": str(folder)},
    )
    return subprocess.run(
        command, input=stdin, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_verdicts_agree_on_accepted_answers_and_their_mutations(shared, tmp_path):
    rng, cases, ours = random.Random(0), [], []
    examples = task.read(shared / "data/bfcl")
    for example in examples:
        category = task.category(example)
        language = CATEGORIES[category]
        for trial in range(40 if language == "python" else 400):  # source text has more ways to go wrong
            calls = accepted_calls(example, rng)
            calls = mutated(calls, rng) if trial >= 4 else calls
            ours.append(task.is_correct(render_calls(calls), example))
            decoded = [{call.name: call.arguments} for call in calls]
            cases.append(
                json.dumps([example.extra["functions"], decoded, example.answer, language, category])
            )
    theirs = official(tmp_path, "python", "-c", OFFICIAL, stdin="\n".join(cases)).split()
    assert [case for case, our, their in zip(cases, ours, theirs, strict=True) if str(our) != their] == []
    assert (len(examples), len(cases)) == (1150, 100_000)
    assert 0.2 < sum(ours) / len(ours) < 0.8


def test_the_official_command_scores_an_export_as_we_do(shared, tmp_path):
    rng, examples, texts = random.Random(1), task.read(shared / "data/bfcl"), []
    for example in examples:
        calls = accepted_calls(example, rng)
        good, short = render_calls(calls), render_calls(calls[1:])
        listed = f"<tool_call>{json.dumps([vars(call) for call in calls])}</tool_call>"
        texts.append(rng.choice([good, listed, short, good + "<tool_call>{", f"<think>{good}</think>No."]))
    task.export(tmp_path, examples, texts)
    arguments = ["--model", EXPORTED_AS, "--test-category", ",".join(CATEGORIES)]
    official(tmp_path, "bfcl", "evaluate", *arguments, "--result-dir", tmp_path / "bfcl")

    reports = [[*map(json.loads, path.read_text().splitlines())] for path in tmp_path.rglob("*_score.json")]
    assert sum(summary["total_count"] for summary, *_ in reports) == len(examples)
    wrong = {e.extra["id"] for e, text in zip(examples, texts, strict=True) if not task.is_correct(text, e)}
    assert {entry["id"] for _, *failures in reports for entry in failures} == wrong
    assert 0 < len(wrong) < len(examples)
