"""What an evaluation stores of each reply, and the scores beyond plain accuracy."""

import json
import re
import shutil

import pytest
from scipy.stats import binomtest

from canvasanneal import terminal
from canvasanneal.evaluation import generation
from canvasanneal.evaluation.accuracy import is_sound
from tests.evaluation.support import generations, write_rows
from tests.evaluation.test_evaluate import CANVAS, record, refusal, run

GOLDS = {"a": 18, "b": 5, "c": 7, "d": 1}
JUDGE = """
def length(completions, log_extra, **_):
    log_extra("letters", list(map(len, completions)))
    return [0.0] * len(completions)

def judge(prompts, completions, answer):
    rows = zip(prompts, completions, answer)
    return [None if prompt in BROKEN else float(str(gold) in text) for prompt, text, gold in rows]
"""


def wilson(right, examples):
    return pytest.approx(binomtest(right, examples).proportion_ci(method="wilson"))


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    rows = ({"question": question, "answer": answer} for question, answer in GOLDS.items())
    return write_rows(tmp_path_factory.mktemp("data") / "problems.jsonl", rows)


@pytest.fixture(scope="module")
def drawn(model_folder, problems):
    (problems.parent / "judge.py").write_text(JUDGE)
    flags = ["--model.path", model_folder, "--task.eval_data", problems, *CANVAS, "--samples", 4]
    flags += ["--sampling.temperature", 1, "--task.rewards", f"{problems.parent}/judge.py:length"]
    run(*flags, "--output", problems.parent / "drawn")
    return problems.parent / "drawn"


@pytest.fixture
def copy(drawn, tmp_path):
    return shutil.copytree(drawn, tmp_path / "copy")


def test_each_reply_is_stored_with_its_question_answers_and_logged_values(drawn):
    rows = generations(drawn)
    assert [(row["question"], row["gold"]) for row in rows[::4]] == [(q, str(a)) for q, a in GOLDS.items()]
    assert [row["logged"] for row in rows] == [{"letters": len(row["text"])} for row in rows]
    assert all(row["correct"] == (row["extracted"] == row["gold"]) for row in rows)


def test_the_majority_is_of_the_answers_given_and_ties_are_shared(copy, capsys):
    answers = [
        *("18", "3", "$18.00", "4"),  # the right one wins, in two spellings
        *("5", "6", "6", "6"),  # a wrong one wins
        *("7", "7", "8", "8"),  # a tie
        *("", "", "", "1"),  # replies with no answer have no vote
    ]
    rows = zip(generations(copy), answers, strict=True)
    write_rows(copy / "generations.jsonl", (row | {"text": f"<answer>{a}</answer>"} for row, a in rows))
    run("--output", copy, "--rescore")
    [result] = record(copy)["results"]
    assert (result["accuracy"], result["majority"]["accuracy"]) == (6 / 16, 2.5 / 4)
    assert result["pass_at"]["4"]["interval"] == wilson(4, 4)
    assert re.search(r"pass@4 .*\n.*majority vote +\| 62.50", capsys.readouterr().out)


def test_a_folder_of_the_first_release_opens_and_keeps_its_decoding(copy, drawn, capsys):
    new = ("category", "question", "gold", "extracted", "logged")
    rows = [{name: value for name, value in row.items() if name not in new} for row in generations(copy)]
    rows[0] |= {"correct": False, "error": "it raised"}
    write_rows(copy / "generations.jsonl", rows)
    old = record(copy)
    del old["step"]
    for name in ("top_p", "top_k", "remasking", "tokens_per_step", "quantize"):
        del old["conditions"][name]
    (copy / "evaluation.json").write_text(json.dumps(old))

    assert "top_p was 1.0 and is now 0.5" in refusal(capsys, "--output", copy, "--sampling.top_p", 0.5)
    run("--output", copy)
    [result] = record(copy)["results"]
    assert (result["majority"], result["ungraded"]) == (None, 1)
    assert "add --rescore" in capsys.readouterr().out
    run("--output", copy, "--rescore")
    assert (record(copy)["results"], generations(copy)) == (record(drawn)["results"], generations(drawn))


def test_a_baseline_of_an_earlier_release_is_graded_as_the_new_replies_are(copy, drawn, tmp_path):
    write_rows(copy / "generations.jsonl", (row | {"correct": True} for row in generations(copy)))
    (copy / "evaluation.json").write_text(json.dumps(record(copy) | {"graders": [{"canvasanneal": "0.1.0"}]}))
    run("--output", new := shutil.copytree(drawn, tmp_path / "new"), "--baseline", copy)
    assert record(new)["results"][0]["versus"]["difference"] == 0


def test_an_ungraded_reply_does_not_raise_the_accuracy(model_folder, problems, tmp_path, capsys):
    def judged(folder, broken, *flags):
        (tmp_path / f"{broken}.py").write_text(f"BROKEN = {broken!r}\n{JUDGE}")
        run("--output", folder, "--task.rewards", f"{tmp_path}/{broken}.py:judge", *flags)
        return record(folder)["results"][0]

    folder, task = tmp_path / "scores", ["--task.name", "custom", "--task.eval_data", problems]
    result = judged(folder, "abcd", "--model.path", model_folder, *task, *CANVAS)
    assert (result["accuracy"], result["interval"], result["ungraded"]) == (None, None, 4)
    assert [row["correct"] for row in generations(folder)] == [None] * 4
    assert re.search(r"not graded +\| +\| 0 of 4", capsys.readouterr().out)

    write_rows(folder / "generations.jsonl", (row | {"text": "7"} for row in generations(folder)))
    result = judged(folder, "ab", "--rescore")
    assert (result["accuracy"], result["interval"], result["graded"]) == (0.25, wilson(1, 4), 2)


def test_copies_of_a_problem_count_once(model_folder, tmp_path):
    rows = [{"question": question, "answer": answer} for question, answer in GOLDS.items()] * 8
    flags = [
        "--model.path",
        model_folder,
        "--task.eval_data",
        write_rows(tmp_path / "a.jsonl", rows),
        *CANVAS,
    ]
    run(*flags, "--output", base := tmp_path / "base")
    folder = shutil.copytree(base, tmp_path / "scores")
    write_rows(folder / "generations.jsonl", (row | {"text": r"\boxed{7}"} for row in generations(folder)))
    run("--output", folder, "--rescore", "--baseline", base)
    [result] = record(folder)["results"]
    assert (result["accuracy"], result["interval"], result["examples"]) == (0.25, wilson(1, 4), 4)
    assert (result["versus"]["wins"], result["versus"]["p_value"]) == (1, 1)


def test_each_task_has_an_accuracy_and_a_further_set_stays_out_of_the_whole(model_folder, tmp_path, capsys):
    flags = ["--task.name", "gsm8k+own", "--task.sources.own.name", "custom"]
    flags += ["--task.held_out.hard.name", "gsm8k"]
    for name, answers in {"sources.gsm8k": "112", "sources.own": "2", "held_out.hard": "11"}.items():
        rows = ({"question": f"{name} {place}", "answer": answer} for place, answer in enumerate(answers))
        flags += [f"--task.{name}.eval_data", write_rows(tmp_path / f"{name}.jsonl", rows)]
    folder = tmp_path / "scores"
    run("--model.path", model_folder, *CANVAS, *flags, "--output", folder)
    write_rows(folder / "generations.jsonl", (row | {"text": r"\boxed{1}"} for row in generations(folder)))
    run("--output", folder, "--rescore")
    [result] = record(folder)["results"]
    assert (result["accuracy"], result["interval"]) == (0.5, wilson(2, 4))
    expected = {"gsm8k": 2 / 3, "own": 0, "hard": 1}
    assert {name: score["accuracy"] for name, score in result["categories"].items()} == expected
    assert re.search(r"hard +\| 100.00 +\| 34.24 to 100.00 +\| 2 ", capsys.readouterr().out)


def test_progress_moves_before_any_reply_is_finished(model_folder, problems, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", -1)
    monkeypatch.setattr(generation, "_SECONDS_BETWEEN_COUNTS", -1)
    flags = ["--model.path", model_folder, "--task.eval_data", problems, "--sampling.stop_early", "false"]
    run(*flags, *CANVAS, "--output", tmp_path)
    # All four run together, and each has two blocks of two steps.
    assert re.findall(r"Problems: (\d)/4", capsys.readouterr().err) == ["0", "2", "2", "4"]


def test_the_time_left_is_not_estimated_from_a_sliver_of_the_work(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", -1)
    with terminal.progress("Problems", 256, shown=True) as advance:
        advance(0.375)
        advance(63.625)
    _, sliver, quarter = capsys.readouterr().err.splitlines()
    assert sliver == "Problems: 0/256"
    assert re.fullmatch(r"Problems: 64/256, [\d:]+ left", quarter)


def test_the_cache_is_recorded_as_the_model_ran_it(model, model_folder, problems, tmp_path, monkeypatch):
    flags = ["--model.path", model_folder, "--task.eval_data", problems, *CANVAS, "--sampling.cache", "auto"]
    run(*flags, "--output", tmp_path / "cached")
    monkeypatch.setattr(type(model), "cache_shape", lambda *_: None)  # as a masked LM has none
    run(*flags, "--output", tmp_path / "plain")
    assert [record(tmp_path / name)["conditions"]["cache"] for name in ("cached", "plain")] == ["dual", None]


@pytest.mark.parametrize(("graded", "expected"), [((6, 1), True), ((8, 0), False), ((3, 2), False)])
def test_an_accuracy_chooses_no_model_while_a_set_goes_ungraded(graded, expected):
    sets = {name: {"graded": count} for name, count in zip("ab", graded, strict=True)}
    assert is_sound({"examples": 10, "graded": sum(graded), "categories": sets}) is expected
