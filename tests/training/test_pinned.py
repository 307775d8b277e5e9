"""What decides a result is pinned, what was scored is what is saved, and nothing trained on is scored."""

import json
import shutil
import sys
import zlib
from pathlib import Path

import pytest
import torch
import yaml

import canvasanneal as ca
from canvasanneal import evaluate, export, generate, report, train
from canvasanneal.errors import InputError, RunError
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import load_examples
from tests.models.checkpoints import edit_json, write_checkpoint
from tests.models.hub import Hub
from tests.training.support import command, refusal, rows

TINY = {
    "task": {"name": "custom", "train_data": "all.jsonl", "instructions": ""},
    "model": {"path": "base"},
    "sampling": {"length": 4},
    "lora": {"rank": 2},
    "steps": 1,
    "batch_size": 2,
    "evaluate": False,
}
REWARD = "def one(completions, **_):\n    return [{}] * len(completions)\n"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_checkpoint(Path("base"), "sdar", tokenizer=True)
    sums("all", range(200))


def sums(name, numbers):
    Path(f"{name}.jsonl").write_text(
        "\n".join(json.dumps({"prompt": f"{n}+1", "answer": n}) for n in numbers)
    )


def run(command, output, **changes):
    merged = {key: TINY.get(key, {}) | own if isinstance(own, dict) else own for key, own in changes.items()}
    return ca.run(command, output=output, **TINY | merged)


def resume(output, **changes):
    return ca.run("train", output=output, resume=True, **changes)


def scored(folder):
    return {int(row["gold"]) for row in rows(folder, "generations.jsonl")}


def test_lora_on_a_converted_model_keeps_the_adapter_that_was_scored():
    def checksum(completion_ids, **_):
        return [zlib.crc32(bytes(each % 256 for each in ids)) % 2 for ids in completion_ids]

    write_checkpoint(Path("qwen"), "qwen3", tokenizer=True)
    task, model = {"rewards": [checksum]}, {"path": "qwen", "dtype": "bfloat16"}
    summary = run("sft", "run", model=model, task=task, steps=3, evaluate=True)
    ca.run("evaluate", run="run", task=task)
    verdicts = "".join(str(int(row["correct"])) for row in rows("run/eval-custom", "generations.jsonl"))
    assert (summary["result"], verdicts) == ("adapter", summary["eval_after"]["verdicts"])
    assert ca.load_model("run/model").block_size == 4
    for finetune in ("lora", "full"):
        after = ca.run(
            "sft", run="run", task=task, output=finetune, finetune=finetune, evaluate=False, steps=1
        )
        assert after["result"] == {"lora": "adapter", "full": "model"}[finetune]


@pytest.mark.parametrize("is_hashed", [True, False])
def test_a_changed_starting_adapter_is_refused(is_hashed):
    run("sft", "sft", lora={"alpha": 8})
    run("train", "rl", model={"adapter": "sft/adapter"}, steps=2, checkpoint_every=1)
    if not is_hashed:
        edit_json(Path("rl/run.json"), adapter_sha256=None)
    edit_json(Path("sft/adapter/adapter_config.json"), lora_alpha=32)
    for action in (
        lambda: resume("rl", steps=3),
        lambda: ca.run("export", run="rl", checkpoint=1, output="out"),
    ):
        with pytest.raises(InputError, match="the adapter in sft/adapter has changed"):
            action()


def test_a_changed_chat_template_is_refused():
    run("train", "run")
    edit_json(Path("base/tokenizer_config.json"), chat_template="{{ messages[-1].content }}<|im_end|>")
    with pytest.raises(InputError, match="chat template or tokenizer, have changed"):
        resume("run", steps=2)


def test_a_hub_model_stays_at_its_commit(tmp_path, monkeypatch):
    hub = Hub(tmp_path, monkeypatch)
    shutil.copytree("base", hub.commit())
    run("train", "run", model={"path": "owner/name"})
    run("train", "local", steps=2, anneal_steps=1)
    write_checkpoint(hub.commit(), "sdar", seed=1, tokenizer=True)
    resume("run", steps=2)
    assert rows("run") == rows("local")
    assert ca.run("evaluate", run="run")["model"]["path"] == f"owner/name@{hub.commits[0]}"
    assert (
        json.loads(Path("run/adapter/adapter_config.json").read_text())["base_model_name_or_path"]
        == "owner/name"
    )


@pytest.mark.parametrize("named", ["pinned_reward.py:one", "pinned_reward:one"])
def test_changed_code_is_refused_until_the_run_has_stopped_for_it(named):
    file = Path("pinned_reward.py")
    file.write_text(REWARD.format("1.0"))
    run("train", "run", task={"rewards": named})
    ca.run("evaluate", run="run", output="scores")
    file.write_text(REWARD.format("None"))
    with pytest.raises(InputError, match=r"pinned_reward\.py has changed"):
        resume("run", steps=2)
    with pytest.raises(InputError, match="other code"):
        ca.run("evaluate", run="run", output="scores")

    with pytest.raises(RunError, match="Mend that"):
        run("train", "broken", task={"rewards": named}, steps=4, updates_per_round=1)
    file.write_text(REWARD.format("0.125"))  # within a second, bytecode goes stale only if the size changes
    assert resume("broken")["steps"] == 4


@pytest.mark.parametrize("file", ["config.yaml", "summary.json"])
def test_a_later_format_is_refused_by_every_reader(capsys, file):
    run("train", "run")
    path = Path("run", file)
    path.write_text(
        path.read_text().replace("version: 1", "version: 2").replace('"version": 1', '"version": 2')
    )
    for module, flags in (
        (evaluate, "--run run"),
        (export, "--run run --output out"),
        (generate, "--run run --prompt ?"),
        (train, "--run run --output next"),
        (train, "--output run --resume --steps 2"),
        (report, "run --output page.html"),
    ):
        assert "format version 2" in refusal(capsys, module, flags)


def test_resuming_keeps_every_setting_that_is_not_repeated_and_may_add_a_curve():
    run("train", "run", seed=5, evaluate=True, task={"eval_limit": 2})
    Path("more.yaml").write_text("steps: 2\nevaluate_every: 1")
    command(train, "--config more.yaml --output run --resume")
    assert (
        yaml.safe_load(Path("run/config.yaml").read_text())["seed"] == 5 and "eval_accuracy" in rows("run")[1]
    )
    with pytest.raises(InputError, match=r"other settings: seed was 5 and is now 6$"):
        resume("run", seed=6, steps=3)


def test_a_run_leaves_alone_what_the_user_has_put_in_its_folder():
    run("train", "run")
    mine = [Path("run", name, "mine") for name in ("model", "best", ".notes.partial", ".best-of-all")]
    for file in mine:
        file.parent.mkdir()
        file.touch()
    resume("run", steps=2)
    with pytest.raises(InputError, match="model is not this run's own"):
        resume("run", merge=True)
    assert all(map(Path.exists, mine))


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize(
    "start", [{"run": "sft"}, {"model": {"path": "base", "adapter": "sft/adapter"}}], ids=str
)
def test_a_run_is_never_scored_on_what_an_earlier_one_trained_on(start, is_listed):
    sums("test", range(1000, 1005))
    run("sft", "sft", task={"eval_data": "test.jsonl"})
    if not is_listed:
        Path("sft/trained_on.json").unlink()
    sums("more", range(100, 400))
    task = TINY["task"] | {"train_data": "more.jsonl", "eval_data": None}
    summary = ca.run("train", **TINY | {"model": {}, "task": task, "evaluate": True} | start, output="rl")
    aside = {int(example.answer) for example in load_examples(TaskConfig(**task), "eval")}
    ca.run("evaluate", run="rl")
    assert scored("rl/eval-custom") == {n for n in aside if n >= 200} != aside
    assert summary["eval_after"]["examples"] == len(scored("rl/eval-custom"))
    with pytest.raises(InputError, match="trained on every held-out problem"):
        ca.run("evaluate", run="rl", task={"eval_data": "all.jsonl"}, output="seen")


def test_a_stored_run_keeps_its_split_and_its_blocks(capsys):
    edit_json(Path(shutil.move("base", "SDAR-b8"), "config.json"), block_size=None)
    run("train", "run", model={"path": "SDAR-b8", "block_size": 4}, task={"split_version": 1})
    assert "blocks of 4 by model.block_size" in capsys.readouterr().out
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    del stored["task"]["data_version"], stored["task"]["split_version"]
    edit_json(Path("run/run.json"), gives_way=False)
    stored["model"]["block_size"] = None
    Path("run/config.yaml").write_text(yaml.safe_dump(stored))
    Path("run/trained_on.json").unlink()
    assert ca.run("evaluate", run="run")["conditions"]["block_length"] == 4
    held_out = load_examples(TaskConfig("custom", "all.jsonl", split_version=1), "eval")
    assert scored("run/eval-custom") == {int(example.answer) for example in held_out}
    ca.run("evaluate", run="run", task={"eval_data": "all.jsonl"}, output="others")
    assert scored("others") == scored("run/eval-custom")
    assert ca.run("sft", run="run", steps=1, output="next")["eval_after"]["examples"] == len(held_out)
    assert run("train", "run", model={"path": "SDAR-b8"}, resume=True, steps=2)["steps"] == 2


def test_a_callback_stops_a_run_only_with_true_and_may_log_a_tensor():
    def log(step, metrics, model):
        metrics["own"] = torch.tensor(0.5)
        return 12

    run("train", "run", steps=2, callbacks=[log])
    assert [row["own"] for row in rows("run")] == [0.5, 0.5]


def test_an_own_objective_is_called_on_tied_groups():
    objective = ca.Objective(
        lambda scores, _: -(scores.now_BVGN * scores.scored_BVGN).sum() / scores.total_rows
    )
    task = {"rewards": [lambda completions, **_: [1.0] * len(completions)]}
    run("train", "run", task=task, objective={"name": objective, "kl_weight": 0.0})
    assert rows("run")[0]["no_signal_fraction"] == 1 and rows("run")[0]["grad_norm"] > 0


@pytest.mark.parametrize(("reserve", "share"), [(1, 1), (40, 0)])
def test_a_teacher_that_leaves_no_room_to_answer_is_reported(reserve, share):
    data = [{"prompt": f"{n}+1", "answer": 1, "trace": "so " * 200} for n in range(9)]
    curriculum = {"p_pure": 0, "uniform": [0.0, 0.05], "reserve": reserve}
    summary = run("train", "run", task={"train_data": data}, sampling={"length": 64}, curriculum=curriculum)
    assert rows("run")[0]["full_canvas_fraction"] == share
    assert sum("curriculum.reserve" in warning for warning in summary["warnings"]) == share


def test_a_rewards_error_cannot_drive_the_terminal():
    def fails(completions, **_):
        raise ValueError("bad reply: \x1b[2J")

    with pytest.raises(InputError, match=r"bad reply: \\x1b\[2J"):
        run("train", "run", task={"rewards": [fails]})
