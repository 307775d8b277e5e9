import json
import re
import shutil
from contextlib import contextmanager
from importlib.metadata import version
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from canvasanneal import api, evaluate, get_task, sample
from canvasanneal.errors import RunError
from canvasanneal.evaluation.config import EvaluateConfig
from canvasanneal.evaluation.store import EvaluationStore
from canvasanneal.evaluation.subject import Subject
from canvasanneal.models.saving import save_model
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.settings.files import read_settings
from canvasanneal.storage import sole_writer
from canvasanneal.tasks import Example
from canvasanneal.tasks.answers.replies import Sampled
from tests.evaluation.support import digit_model, generations, write_bfcl, write_rows
from tests.processes import torchrun

QUESTIONS = [f"Question {'x' * 3 * number}{number}?" for number in range(8)]
CANVAS = ["--sampling.length", 8, "--sampling.steps", 4, "--sampling.block_length", 4]
DRAWN = ["--samples", 4, "--sampling.temperature", 1, "--seed", 3]


def run(*flags):
    evaluate.main(list(map(str, flags)))


def record(folder):
    return json.loads((folder / "evaluation.json").read_text())


def refusal(capsys, *flags):
    with pytest.raises(SystemExit, match="2"):
        run(*flags)
    return capsys.readouterr().err.splitlines()[-1]


def without_weights():
    return patch.object(Subject, "load", side_effect=AssertionError("the weights were loaded"))


def last_number(text):
    return int([0, *re.findall(r"\d+", text)][-1])


def is_right(text, answer, length=8):
    """A reply that fills its canvas may have been going on to another number."""
    return len(text) < length and last_number(text) == answer


def prompts_of(model):
    task = get_task("gsm8k")
    return [model.tokenizer.encode_prompt(task.messages(Example(question, "0"))) for question in QUESTIONS]


def texts_of(model, length, **settings):
    rows = sample(
        model, prompts_of(model), length=length, steps=length // 2, block_length=4, **settings
    ).tokens
    return [model.tokenizer.decode(row) for row in rows]


@contextmanager
def interrupted_after(groups):
    append, calls = EvaluationStore.append, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) > groups:
            raise KeyboardInterrupt
        append(*arguments)

    with patch.object(EvaluationStore, "append", counted), pytest.raises(SystemExit, match="130"):
        yield


@pytest.fixture(scope="module")
def gold(model):
    """Every other answer is the one that the model gives at length 8."""
    return [last_number(text) or 1 if index % 2 else 2 for index, text in enumerate(texts_of(model, 8))]


@pytest.fixture(scope="module")
def flags(model_folder, gold):
    rows = (
        {"question": question, "answer": answer} for question, answer in zip(QUESTIONS, gold, strict=True)
    )
    data = write_rows(model_folder.parent / "problems.jsonl", rows)
    return ["--model.path", model_folder, "--task.eval_data", data, *CANVAS, "--lengths", "[16,8]"]


@pytest.fixture(scope="module")
def greedy(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("greedy")
    run(*flags, "--output", folder)
    return folder


@pytest.fixture(scope="module")
def drawn(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawn")
    run(*flags, *DRAWN, "--output", folder)
    return folder


@pytest.fixture
def copy(greedy, tmp_path):
    return shutil.copytree(greedy, tmp_path / "copy")


def test_the_default_is_the_papers_three_canvases_with_exact_greedy_decoding():
    found = [
        (c.length, c.steps, c.temperature, c.cache, c.threshold) for c in EvaluateConfig().canvases(None)
    ]
    assert found == [(128, 64, 0, None, None), (256, 128, 0, None, None), (512, 256, 0, None, None)]
    own = SamplingConfig(length=12, steps=1, block_length=12)
    assert EvaluateConfig(sampling=own).canvases(None) == [own]


def test_texts_are_the_samplers_and_scores_count_the_right_ones(model, gold, greedy):
    stored, results = generations(greedy), record(greedy)["results"]
    assert [(result["length"], result["steps"]) for result in results] == [(8, 4), (16, 8)]
    for result in results:
        texts = texts_of(model, result["length"])  # which does not stop early
        right = [is_right(text, answer, result["length"]) for text, answer in zip(texts, gold, strict=True)]
        found = [(row["text"], row["correct"]) for row in stored if row["length"] == result["length"]]
        assert found == list(zip(texts, right, strict=True))
        assert result["accuracy"] == np.mean(right)
        assert result["interval"] == pytest.approx(binomtest(sum(right), 8).proportion_ci(method="wilson"))
        assert result["cut_off"] == np.mean([len(text) == result["length"] for text in texts])
    assert 0 < results[0]["accuracy"] < 1 and 0 < results[0]["cut_off"] < 1
    assert sorted(path.name for path in greedy.glob("[!.]*")) == [
        "config.yaml",
        "evaluation.json",
        "generations.jsonl",
    ]


def test_pass_at_k_is_of_the_seeded_draws(model, gold, drawn):
    texts = texts_of(model, 8, temperature=1.0, group_size=4, seed=3, keys=range(8))
    assert [row["text"] for row in generations(drawn)[:32]] == texts
    replies = [Sampled(text, cut_off=len(text) == 8) for text in texts]
    examples = [Example("", str(answer)) for answer in np.repeat(gold, 4)]
    right = np.reshape(list(map(get_task("gsm8k").is_correct, replies, examples)), (8, 4))
    pairs = [right[:, [a, b]].any(1).mean() for a in range(4) for b in range(a)]
    result = record(drawn)["results"][0]
    found = [result["accuracy"], *(result["pass_at"][k]["accuracy"] for k in ("2", "4"))]
    assert found == pytest.approx([right.mean(), np.mean(pairs), right.any(1).mean()])
    assert found[0] < found[1] < found[2]


def test_the_record_names_what_made_the_score(drawn):
    found = record(drawn)
    [environment], conditions = found["environments"], found["conditions"]
    assert (environment["device"], environment["ranks"], conditions["dtype"]) == ("cpu", 1, "float32")
    assert {name: version(name) for name in ("torch", "transformers")}.items() <= environment[
        "versions"
    ].items()
    assert found["graders"][0]["math-verify"] == version("math-verify")
    decoding = {
        "seed": 3,
        "temperature": 1,
        "block_length": 4,
        "steps_per_block": 2,
        "cache": None,
        "threshold": None,
    }
    assert decoding.items() <= conditions.items()
    assert all(len(conditions[f"{part}_sha256"]) == 64 for part in ("data", "prompts", "weights"))


def test_rescoring_needs_no_model_and_gives_the_same_numbers(drawn, tmp_path):
    folder = shutil.copytree(drawn, tmp_path / "moved")
    write_rows(
        folder / "generations.jsonl", (row | {"correct": True, "reward": {}} for row in generations(drawn))
    )
    run("--output", folder, "--rescore", "--model.device", "cuda:7", "--model.adapter", "gone")
    assert (record(folder), generations(folder)) == (record(drawn), generations(drawn))


def test_rescoring_takes_corrected_answers_and_new_reward_functions(model, greedy, copy, tmp_path, capsys):
    answers = [last_number(text) for text in texts_of(model, 8)]
    data = write_rows(
        tmp_path / "new.jsonl",
        ({"question": q, "answer": a} for q, a in zip(QUESTIONS, answers, strict=True)),
    )
    (tmp_path / "mine.py").write_text("def size(completion_ids, **_): return list(map(len, completion_ids))")
    assert "gone" in refusal(
        capsys, "--output", copy, "--rescore", "--task.rewards", f"{tmp_path}/mine.py:gone"
    )
    assert generations(copy) == generations(greedy)
    run("--output", copy, "--rescore", "--task.eval_data", data, "--task.rewards", f"{tmp_path}/mine.py:size")
    rows = generations(copy)[:8]
    assert [row["correct"] for row in rows] == [
        bool(a) and not row["cut_off"] for a, row in zip(answers, rows, strict=True)
    ]
    assert [row["reward"]["size"] for row in rows] == [min(8, len(row["text"]) + 1) for row in rows]
    assert "was graded otherwise" in refusal(capsys, "--output", copy, "--rescore", "--baseline", greedy)


def test_reward_functions_get_many_problems_a_call(copy):
    batches = []

    def size(completions):
        batches.append(len(completions))
        return list(map(len, completions))

    task = {"eval_data": read_settings(copy / "config.yaml")["task"]["eval_data"], "rewards": size}
    with patch("canvasanneal.evaluation.generation._FULL_BATCH", 10):
        api.run("evaluate", output=copy, rescore=True, task=task)
    assert batches == [1, 10, 6]  # the first is the trial
    assert all(row["reward"]["size"] == len(row["text"]) for row in generations(copy))


def test_a_runs_data_is_inherited_by_its_own_task_alone(tmp_path):
    canvas = {"length": 8, "steps": 4, "block_length": 4}
    saved = {"optimizer": {}, "sampling": canvas, "task": {"name": "math", "eval_data": "aime.csv"}}
    (tmp_path / "config.yaml").write_text(json.dumps(saved))
    for name, data in ((None, "aime.csv"), ("math", "aime.csv"), ("gsm8k", None), ("sudoku", None)):
        with patch("canvasanneal.evaluation.job.evaluate", lambda config: config):
            from_python = api.run("evaluate", run=tmp_path, task={"name": name} if name else {})
        with patch("canvasanneal.evaluation.job.evaluate") as action, patch.object(evaluate, "describe"):
            run("--run", tmp_path, *["--task.name", name] * bool(name))
        action.assert_called_once_with(from_python)
        assert (from_python.task.name, from_python.task.eval_data) == (name or "math", data)


def test_an_interrupted_job_goes_on_and_samples_nothing_twice(flags, drawn, tmp_path):
    with interrupted_after(11):
        run(*flags, *DRAWN, "--output", tmp_path)
    journal = tmp_path / "journal-0.jsonl"
    journal.write_bytes(journal.read_bytes()[:-20])  # a kill during the last write
    with patch.object(Batcher, "add", autospec=True, side_effect=Batcher.add) as add:
        run("--output", tmp_path, "--sampling.max_batch_tokens", 1)
    assert add.call_count == 16 - 10
    assert (record(tmp_path), generations(tmp_path)) == (record(drawn), generations(drawn))


def test_nothing_is_appended_to_a_line_that_a_full_disk_cut_short(flags, greedy, tmp_path, capsys):
    append, faults = EvaluationStore.append, iter([False, True])

    def fills_the_disk_once(store, rank, group):
        append(store, rank, group)
        if next(faults, False):
            journal = tmp_path / "journal-0.jsonl"
            journal.write_bytes(journal.read_bytes()[:-20])
            raise RunError("no space")

    with patch.object(EvaluationStore, "append", fills_the_disk_once), pytest.raises(SystemExit, match="1"):
        run(*flags, "--output", tmp_path)
    run("--output", tmp_path)
    assert generations(tmp_path) == generations(greedy)


def test_three_ranks_finish_a_job_that_has_work_for_two(flags, drawn, tmp_path):
    with interrupted_after(14):
        run(*flags, *DRAWN, "--output", tmp_path)
    job = torchrun(3, "canvasanneal.evaluate", "--output", tmp_path)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("95% interval") == 1
    assert (record(tmp_path)["results"], generations(tmp_path)) == (
        record(drawn)["results"],
        generations(drawn),
    )
    assert [environment["ranks"] for environment in record(tmp_path)["environments"]] == [1, 3]


def test_a_finished_folder_is_only_printed_and_can_gain_a_length(flags, greedy, copy, capsys):
    with without_weights():
        run(*flags, "--output", copy)
    assert f"| {100 * record(greedy)['results'][0]['accuracy']:.2f} |" in capsys.readouterr().out
    run(*flags, "--output", copy, "--lengths", "[4]")
    assert record(copy)["results"][1:] == record(greedy)["results"]
    assert record(copy)["results"][0]["length"] == 4


def test_a_comparison_pairs_problems(flags, gold, greedy, model, tmp_path, capsys):
    other = digit_model(seed=0)
    save_model(other, tmp_path / "other")
    run(*flags, "--model.path", tmp_path / "other", "--output", tmp_path / "scores", "--baseline", greedy)
    ours, theirs = (np.array(list(map(is_right, texts_of(m, 8), gold))) for m in (other, model))
    versus = record(tmp_path / "scores")["results"][0]["versus"]
    assert (versus["wins"], versus["losses"]) == ((ours > theirs).sum(), (ours < theirs).sum())
    assert versus["difference"] == ours.mean() - theirs.mean() != 0
    assert f"| {100 * versus['difference']:+.2f} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["--seed", 1], "seed was 0 and is now 1"),
        (["--sampling.steps", 8], "steps_per_block was 2 and is now 4"),
        (["--sampling.cache", "dual"], "cache was None and is now dual"),
        (["--sampling.cache", "auto"], "cache was None and is now dual"),
        (["--sampling.remasking", "margin"], "remasking was low_confidence and is now margin"),
        (["--model.dtype", "bfloat16"], "dtype was float32 and is now bfloat16"),
        (["--task.eval_limit", 7], "other data"),
        (["--task.eval_limit", 7, "--rescore"], "answers to other problems"),
        (["--prompts.max_tokens", 140, "--prompts.too_long", "drop"], "other prompts"),
    ],
)
def test_a_folder_never_mixes_two_evaluations(flags, greedy, copy, capsys, changes, message):
    assert message in refusal(capsys, *flags, "--output", copy, *changes)
    assert all((copy / path.name).read_bytes() == path.read_bytes() for path in greedy.iterdir())


def test_new_weights_under_an_old_name_are_noticed_and_old_ones_may_move(
    flags, model_folder, copy, tmp_path, capsys
):
    moved = shutil.copytree(model_folder, tmp_path / "moved")
    with without_weights():
        run(*flags, "--model.path", moved, "--output", copy)
    save_model(digit_model(seed=1), moved, overwrite=True)
    assert "(other weights)" in refusal(capsys, "--output", copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["--model.path", "null"], "set model.path"),
        (["--output", "null"], "--output"),
        (["--lengths", "[]"], "lengths is empty"),
        (["--lengths", "[6]"], "multiple of sampling.block_length 4"),
        (["--samples", 2], "set sampling.temperature"),
        (["--run", "nowhere"], "not the folder of a train or sft run"),
        (["--task.rewards", "gone.py:reward"], "gone.py"),
        (["--rescore"], "holds no evaluation"),
        (["--prompts.max_tokens", 140], "prompts are too long"),
        (["--baseline", "nowhere"], "nowhere holds no evaluation"),
        (["--baseline", "GREEDY", "--task.eval_limit", 7], "answers to other problems"),
        (["--baseline", "GREEDY", "--lengths", "[4]"], "none of the lengths [4]"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(flags, greedy, tmp_path, capsys, changes, message):
    changes = [greedy if word == "GREEDY" else word for word in changes]
    assert message in refusal(capsys, *flags, "--output", tmp_path / "new", *changes)
    assert not (tmp_path / "new").exists()


def test_another_jobs_folder_is_left_alone(flags, copy, tmp_path, capsys):
    with sole_writer(copy):
        assert "another job is writing" in refusal(capsys, *flags, "--output", copy)
    (tmp_path / "config.yaml").write_text("mine")
    assert "holds config.yaml but no evaluation.json" in refusal(capsys, *flags, "--output", tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("generations.jsonl", '"version":1', '"version":2', "generations.jsonl:1: field 'version'"),
        ("generations.jsonl", '"index":1,', '"index":1', "generations.jsonl:2: Invalid JSON"),
        ("generations.jsonl", '"index":1,', '"index":99,', "problem 99"),
        ("evaluation.json", '"version": 1', '"version": 2', "evaluation.json: field 'version'"),
    ],
)
def test_a_damaged_or_newer_file_is_named(copy, capsys, name, old, new, message):
    (copy / name).write_text((copy / name).read_text().replace(old, new, 1))
    assert message in refusal(capsys, "--output", copy, "--rescore")


def test_files_that_an_editor_saved_again_still_read(greedy, copy):
    for name in ("generations.jsonl", "evaluation.json", "config.yaml"):
        (copy / name).write_text((copy / name).read_text().replace("\n", "\r\n\r\n").rstrip(), "utf-8-sig")
    run("--output", copy, "--rescore")
    assert record(copy) == record(greedy)


def test_long_prompts_are_left_out_of_every_length_and_counted(flags, model, tmp_path, capsys):
    limit = len(prompts_of(model)[4])
    run(*flags, "--output", tmp_path, "--prompts.max_tokens", limit, "--prompts.too_long", "drop")
    assert [result["examples"] for result in record(tmp_path)["results"]] == [5, 5]
    assert "3 problems were left out" in capsys.readouterr().out


def test_a_diverged_model_gives_an_error_and_no_score(flags, tmp_path, capsys):
    broken = digit_model(seed=0)
    broken.lm_head.weight.fill_(torch.nan)
    save_model(broken, tmp_path / "broken")
    with pytest.raises(SystemExit, match="1"):
        run(*flags, "--model.path", tmp_path / "broken", "--output", tmp_path / "scores")
    assert re.search(r"not finite.*problems.jsonl:\d", capsys.readouterr().err)
    assert record(tmp_path / "scores")["results"] == generations(tmp_path / "scores") == []


def test_bfcl_has_categories_their_mean_and_an_export(model, model_folder, tmp_path, monkeypatch, capsys):
    counts = {"simple_python": 4, "simple_java": 1, "simple_javascript": 2, "parallel": 1}
    values, add = [1, 1, 1, 2, "2", "1", "2", 1], Batcher.add

    def scripted(self, prompt, key, canvas, **settings):
        call = json.dumps({"name": "f", "arguments": {"x": values[key]}})
        reply = model.tokenizer.encode(f"<tool_call>{call}</tool_call>")
        canvas = torch.cat([reply, torch.full((self.config.length - len(reply),), model.eos_id)])
        return add(self, prompt, canvas=canvas, key=key, **settings)

    monkeypatch.setattr(Batcher, "add", scripted)
    data = write_bfcl(tmp_path / "data", counts)
    run("--recipe", "bfcl", "--model.path", model_folder, "--task.eval_data", data, "--output", tmp_path)
    [result] = record(tmp_path)["results"]
    assert (result["length"], result["steps"], result["accuracy"]) == (512, 256, 5 / 8)
    expected = {
        "simple_python": 0.75,
        "simple_java": 0,
        "simple_javascript": 0.5,
        "parallel": 1,
        "simple": 1.25 / 3,
    }
    assert {name: score["accuracy"] for name, score in result["categories"].items()} == expected
    assert re.search(r"simple +\| 41.67", capsys.readouterr().out)
    exported = {
        path.name: len(path.read_text().splitlines()) for path in tmp_path.glob("export-512/bfcl/*/*/*")
    }
    assert exported == {f"BFCL_v4_{category}_result.json": count for category, count in counts.items()}
