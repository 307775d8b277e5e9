"""A user's own file and reward function, through every command."""

import json

import pytest
import torch
import yaml

import canvasanneal as ca
from canvasanneal import evaluate, sft, traces, train
from canvasanneal.errors import InputError
from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.small import build_small_model
from canvasanneal.prompts import encode_problems
from canvasanneal.tasks.config import PromptConfig
from canvasanneal.tasks.data.row import DataRow
from canvasanneal.training.preflight import checks as preflight
from examples import own_task

REWARDS = """
def brevity(completion_ids, level, trainer_state, log_metric, **kwargs):
    log_metric("step", trainer_state.global_step)
    return [-len(ids) / 100 if each == "1" else None for ids, each in zip(completion_ids, level)]
"""
TASK = {
    "name": "custom",
    "train_data": "sums.csv",
    "answer_column": "result",
    "trace_column": "working",
    "checker": "number",
    "instructions": "Add:",
    "rewards": "own_rewards.py:brevity",
}
TRAINING = ["--config", "task.yaml", "--finetune", "full", "--steps", "4", "--batch_size", "4"]
TRAINING += ["--sampling.length", "16", "--sampling.block_length", "16", "--sampling.steps", "2"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{a}+{b};{a + b};up\x1b{b};1" for a in range(4) for b in range(5)]
    (tmp_path / "sums.csv").write_text("\r\n".join(["Question;Result;Working;Level", *rows]), "utf-8-sig")
    (tmp_path / "own_rewards.py").write_text(REWARDS)
    (tmp_path / "task.yaml").write_text(yaml.safe_dump({"task": TASK}))
    return tmp_path


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_traces_then_sft_then_rl_then_evaluation(files):
    traces.main(["--config", "task.yaml", "--teacher.source", "data", "--output", "traces.jsonl"])
    assert len(lines(files / "traces.jsonl")) == 19

    flags = [*TRAINING, "--task.traces", "traces.jsonl"]
    sft.main([*flags, "--output", "sft", "--evaluate", "false"])
    guided = ["--curriculum.p_pure", "0", "--updates_per_round", "2"]
    train.main([*flags, *guided, "--model.path", "sft/model", "--output", "rl"])
    metrics = lines(files / "rl/metrics.jsonl")
    assert [row["logged/step"] for row in metrics] == [0, 0, 2, 2]
    for row in metrics:
        assert row["reward/brevity"] == pytest.approx(-row["completion_length"] / 100)
        assert (row["guided_fraction"], row["reward_errors"]) == (1, 0)

    evaluate.main(["--run", "rl"])
    generations = lines(files / "rl/eval-custom/generations.jsonl")
    after = json.loads((files / "rl/summary.json").read_text())["eval_after"]
    assert (after["examples"], after["ungraded"]) == (1, 0)
    assert [row["text"] for row in generations] == [sample["completion"] for sample in after["samples"]]


@pytest.mark.parametrize(
    ("command", "canvas"), [(train, "<reasoning>\n  up[12 masks]"), (sft, "16 positions")], ids=["rl", "sft"]
)
def test_a_dry_run_loads_no_weights_and_writes_nothing(files, capsys, monkeypatch, command, canvas):
    monkeypatch.delattr(preflight.Setup, "load_policy")
    (files / "more.csv").write_text("Question;Result;Working;Level\n9+9;18;up;1")
    before = set(files.iterdir())
    command.main([*TRAINING, "--dry_run", "--task.eval_data", "more.csv"])
    printed = capsys.readouterr().out
    assert set(files.iterdir()) - before <= {files / "__pycache__"}
    # 4 tags, 5 line ends, 4 characters of trace, 1 of answer, and the end of the turn
    assert "gold reply: 0.95 = correct 1 + format 0.1 + brevity -0.15" in printed
    for expected in ("Add:\n\n  0+0<|role_end|>", canvas, "20 of the first 20", "traces: shortest 8,", "GiB"):
        assert expected in printed
    assert "\x1b" not in printed


def test_a_reward_that_cannot_be_called_stops_the_run_before_it_starts(files, capsys):
    (files / "own_rewards.py").write_text(REWARDS.replace("level", "grade"))
    with pytest.raises(SystemExit, match="2"):
        train.main([*TRAINING, "--output", "rl"])
    assert "missing a required argument: 'grade'" in capsys.readouterr().err
    assert not (files / "rl").exists()


def test_the_examples_run_names_the_objects_it_was_given(tmp_path):
    summary = own_task.main(tmp_path, steps=12)
    assert summary["eval_after"]["examples"] == 137
    assert "reward/letters_in_place" in lines(tmp_path / "metrics.jsonl")[-1]
    task = yaml.safe_load((tmp_path / "config.yaml").read_text())["task"]
    assert (task["train_data"], task["rewards"]) == ("<train_data>", ["<letters_in_place>"])

    with pytest.raises(InputError, match="<train_data> was passed from Python"):
        ca.run("evaluate", run=tmp_path)
    objects = {"train_data": iter(own_task.rows), "rewards": own_task.letters_in_place}
    record = ca.run("evaluate", run=tmp_path, task=objects)
    assert record["results"][0]["accuracy"] == summary["eval_after"]["accuracy"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"stepz": 1}, "stepz"), ({"task": "gsm8k"}, "dictionary"), ({"seed": len}, "number")],
)
def test_bad_settings_from_python(settings, message):
    with pytest.raises(InputError, match=message):
        ca.run("train", **settings)


def test_mask_and_end_tokens_typed_in_data_stay_text():
    task = ca.get_task("custom")
    policy, typed = build_small_model(SmallModelConfig(), 0, task.words), "<|mask|><|role_end|><|endoftext|>"
    tokenizer, special = policy.tokenizer, torch.tensor([policy.mask_id, *policy.stop_ids])
    assert set(tokenizer.spell(special)) <= {f"<|{name}|>" for name in ("mask", "role_end", "endoftext")}
    chat = [{"role": "system", "content": typed}, {"role": "user", "content": typed}]
    example = task.parse(DataRow({"prompt": chat, "answer": typed, "trace": typed}, "here"))
    (problem,) = encode_problems([example], task, policy, 16, PromptConfig())
    assert problem.prompt[torch.isin(problem.prompt, special)].tolist() == [policy.end_of_turn_id] * 2
    reply = tokenizer.encode(task.solution(example))
    assert not torch.isin(reply, special).any()
    assert task.reward(tokenizer.decode(reply), example) == {"correct": 1.0, "format": 0.1}
