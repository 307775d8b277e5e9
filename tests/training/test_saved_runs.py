"""Every checkpoint is a model: scored, asked, exported and trained on from the command line."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from canvasanneal import api, evaluate, export, generate, load_model, sft, train
from canvasanneal.models.joints import stored_views
from canvasanneal.runs.checkpoint import Checkpoint
from tests.training.support import command, refusal, rows, terminated_at

# Whether a reply is right turns on every character of it, so other weights give another accuracy.
REWARD = """
import zlib
def coin(prompts, completions, **_):
    return [zlib.crc32((prompt + reply).encode()) % 2 for prompt, reply in zip(prompts, completions)]
"""
SETTINGS = """
task: {name: custom, train_data: sums.jsonl, rewards: "coin_reward.py:coin"}
sampling: {length: 8, tokens_per_step: 2, block_length: 8}
model: {path: base, device: cpu}
lora: {rank: 2, alpha: 6}
optimizer: {learning_rate: 0.1}
curriculum: {p_pure: 1}
validation: {every: 3, size: 8}
steps: 6
batch_size: 4
group_size: 3
updates_per_round: 2
checkpoint_every: 2
evaluate_every: 2
"""


def sums(numbers):
    return "".join(json.dumps({"prompt": f"{n:07d}", "answer": n}) + "\n" for n in numbers)


@pytest.fixture(scope="module")
def _project(warm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(warm, folder / "base")
    for name, text in {
        "coin_reward.py": REWARD,
        "mine.yaml": SETTINGS,
        "sums.jsonl": sums(range(0, 10**7, 25_013)),
    }.items():
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch, terminated_at(4):
        patch.chdir(folder)
        api.run("train", **yaml.safe_load(SETTINGS), output="run")
    return folder


@pytest.fixture
def project(_project, tmp_path, monkeypatch):
    """The current folder. Its run was stopped at step 4 of 6, with checkpoints at 2 and 4, and best/ at 3."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(shutil.copytree(_project, tmp_path / "project"))
    return tmp_path / "project"


def printed(capsys, module, flags):
    with pytest.raises(SystemExit, match="0"):
        command(module, f"{flags} --print_config")
    return yaml.safe_load(capsys.readouterr().out)


def assert_holds(model, checkpoint):
    stored = Checkpoint.open(Path(checkpoint))
    names = [name for name in stored.shard_of if name.startswith("weights/")]
    weights = stored_views(model)
    assert names and all(torch.equal(weights[name[8:]], stored.tensor(name)) for name in names)


def test_a_checkpoint_scores_what_was_logged_at_its_step_from_any_folder(project, monkeypatch):
    logged = {row["step"]: row.get("eval_accuracy") for row in rows("run")}
    assert logged[2] != logged[4]
    command(evaluate, "--run run --checkpoint 2")
    monkeypatch.chdir(project / "base")
    command(evaluate, "--run ../run --checkpoint last")
    for step in (2, 4):
        record = json.loads((project / f"run/eval-custom-step-{step:06d}/evaluation.json").read_text())
        assert (record["step"], record["results"][0]["accuracy"]) == (step, logged[step])


def test_generate_asks_the_best_weights_on_the_runs_canvas(project, capsys):
    command(generate, "--run run --checkpoint best --prompt 0914377")
    canvas = "--sampling.length 8 --sampling.tokens_per_step 2 --sampling.block_length 8"
    command(generate, f"--model.path base --model.adapter run/best {canvas} --prompt 0914377")
    command(generate, f"--model.path base {canvas} --prompt 0914377")
    from_run, by_hand, untrained = capsys.readouterr().out.splitlines()
    assert from_run == by_hand != untrained


def test_a_checkpoint_is_exported_as_an_adapter_or_merged(project, capsys):
    command(export, "--run run --checkpoint 000002 --output adapter")
    assert_holds(adapted := load_model("base", adapter="adapter"), "run/checkpoints/step-000002")
    for checkpoint, adapter in ((2, adapted), ("best", load_model("base", adapter="run/best"))):
        api.run("export", run="run", checkpoint=checkpoint, output=f"merged-{checkpoint}", merge=True)
        merged, ids = load_model(f"merged-{checkpoint}"), torch.arange(20)
        torch.testing.assert_close(merged.logits(ids), adapter.logits(ids), atol=1e-4, rtol=0)
    assert "base already exists" in refusal(capsys, export, "--run run --checkpoint 2 --output base")


@pytest.mark.parametrize("finetune", ["full", "lora"])
def test_a_checkpoint_of_a_model_built_on_the_spot_is_its_result(tmp_path, monkeypatch, finetune):
    monkeypatch.chdir(tmp_path)
    tiny = "--task.train_limit 9 --batch_size 2 --evaluate false --seed 3"
    command(sft, f"--recipe quickstart {tiny} --steps 2 --finetune {finetune} --lora.rank 2 --output run")
    Path("run/summary.json").unlink()
    Path("run/model").rename("result")
    command(export, "--run run --checkpoint last --output again")
    assert {file.name: file.read_bytes() for file in Path("again").iterdir()} == {
        file.name: file.read_bytes() for file in Path("result").iterdir()
    }


def test_a_new_run_starts_from_a_checkpoint_and_records_its_true_adapter(project, caplog):
    idle = "--steps 1 --optimizer.learning_rate 0 --evaluate_every 0 --evaluate false --validation.every 0"
    command(train, f"--run run --checkpoint 2 {idle} --dry_run")
    assert not Path("run/exports").exists()
    command(train, f"--run run --checkpoint 2 {idle} --lora.rank 128 --lora.targets all --output next")
    assert_holds(load_model("base", adapter="next/adapter"), "run/checkpoints/step-000002")
    stored = yaml.safe_load(Path("next/config.yaml").read_text())
    assert stored["lora"] == {"rank": 2, "alpha": 6, "targets": "attention"}
    assert (stored["task"]["train_data"], stored["sampling"]["length"], stored["batch_size"]) == (
        "sums.jsonl",
        8,
        4,
    )
    assert [message for message in caplog.messages if message.startswith("lora.")] == [
        "lora.targets has no effect with model.adapter, which keeps its own, attention"
    ]
    shutil.rmtree("run/checkpoints/step-000002")  # as pruning will
    assert api.run("export", run="run", checkpoint=2, output="kept")["step"] == 2


def test_a_checkpoint_of_the_first_release_is_a_model(tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).with_name("stored_run_v1"), tmp_path / "stored")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "reward", raising=False)
    monkeypatch.chdir(tmp_path)
    command(evaluate, "--run stored/run --checkpoint 2")
    record = json.loads((stored / "run/eval-custom-step-000002/evaluation.json").read_text())
    assert_holds(load_model(**record["model"]), stored / "run/checkpoints/step-000002")
    assert (record["results"][0]["length"], record["examples"]) == (12, 5)


@pytest.mark.parametrize(
    ("module", "flags", "message"),
    [
        (evaluate, "--run run", "not finished: add --checkpoint last"),
        (evaluate, "--run run --checkpoint 5", "no checkpoint 5: it keeps 2, 3, 4"),
        (evaluate, "--run run --checkpoint final", "give a step, best or last"),
        (evaluate, "--model.path base --checkpoint 2", "--checkpoint needs"),
        (evaluate, "--run run --model.adapter run/best", "model.adapter run/best and --run run both"),
        (generate, "--run run --model.path elsewhere", "model.path elsewhere and --run run both"),
    ],
)
def test_a_choice_of_weights_that_cannot_be_met_is_refused(project, capsys, module, flags, message):
    assert message in refusal(capsys, module, flags)


def test_flags_and_files_beside_a_run_are_honoured(project, capsys):
    Path("warm.yaml").write_text("sampling: {temperature: 0.5}")
    found = printed(capsys, generate, "--run run --config warm.yaml --sampling.steps 8 --task.pass_mark 2")
    assert {"length": 8, "steps": 8, "tokens_per_step": None, "temperature": 0.5}.items() <= found[
        "sampling"
    ].items()
    assert {"name": "custom", "train_data": "sums.jsonl", "pass_mark": 2}.items() <= found["task"].items()
    assert printed(capsys, generate, "--run run --task.name math")["task"]["rewards"] == []


@pytest.mark.parametrize(("name", "field"), [("gsm8k+math", "sources"), ("gsm8k", "held_out")])
def test_one_set_of_a_mixed_run_keeps_its_data(tmp_path, capsys, name, field):
    task = {"name": name, "brief": True, field: {"math": {"eval_data": "aime.csv"}}}
    (tmp_path / "config.yaml").write_text(json.dumps({"optimizer": {}, "task": task}))
    found = printed(capsys, evaluate, f"--run {tmp_path} --task.name math")["task"]
    assert {"name": "math", "brief": True, "eval_data": "aime.csv", "sources": {}}.items() <= found.items()


def test_changed_data_is_not_scored_as_held_out(project, capsys):
    kept = Path("sums.jsonl").read_text().splitlines(keepends=True)[:200]
    Path("sums.jsonl").write_text("".join(kept) + sums(range(1, 600)))
    Path("more.jsonl").write_text(sums(range(2)))
    for further in ("", "--task.held_out.more.eval_data more.jsonl"):
        assert "sums.jsonl has changed" in refusal(capsys, evaluate, f"--run run --checkpoint 2 {further}")


def test_a_mixs_held_out_problems_are_checked_wherever_its_data_now_is(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, first in (("a", 0), ("b", 100), ("moved", 0), ("other", 15)):
        Path(f"{name}.jsonl").write_text(sums(range(first, first + 20)))
    mix = "--task.name a+b --task.sources.a.train_data a.jsonl --task.sources.b.train_data b.jsonl"
    command(sft, f"--recipe quickstart {mix} --steps 1 --batch_size 2 --evaluate false --output run")
    Path("a.jsonl").unlink()
    assert "has changed" in refusal(capsys, evaluate, "--run run --task.sources.a.train_data other.jsonl")
    command(evaluate, "--run run --task.sources.a.train_data moved.jsonl")


def test_changed_base_weights_are_noticed(project, capsys):
    weights = Path("base/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    for module, flags in (
        (evaluate, "--run run --checkpoint 2"),
        (evaluate, "--run run --checkpoint best"),
        (train, "--output run --resume"),
    ):
        assert "base weights in base have changed" in refusal(capsys, module, flags)
