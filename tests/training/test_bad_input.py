"""Each fault gets one line that names it, and nothing is written."""

import json
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch

from canvasanneal import distributed, train
from canvasanneal.errors import InputError

ROW = {"question": "What is 2 + 3?", "answer": "2 + 3 = 5\n#### 5"}


@pytest.fixture
def refusal(tmp_path, capsys):
    def refuse(*flags):
        with pytest.raises(SystemExit) as stop:
            train.main(["--output", str(tmp_path / "run"), "--task.train_limit", "9", *map(str, flags)])
        assert stop.value.code == 2 and not (tmp_path / "run").exists()
        (line,) = [
            line for line in capsys.readouterr().err.splitlines() if not line.startswith("No --recipe")
        ]
        return line

    return refuse


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sampling.length 30", "30"),
        ("--curriculum.p_pure 2", "curriculum.p_pure"),
        ("--steps many", "steps"),
        ("--steps 0", "steps"),
        ("--group_size 1", "group_size"),
        ("--optimizer.learning_rate .nan", "optimizer.learning_rate"),
        ("--stepz 3", "no setting stepz"),
        ("--recipe gsm9k", "no recipe 'gsm9k'"),
        ("--task.name chess", "chess"),
        ("--config absent.yaml", "absent.yaml"),
        ("--model.dtype float16", "bfloat16"),
        ("--engine.name torch --engine.offload", "engine.offload"),
        ("--curriculum.reserve 12", "curriculum.reserve 12"),
        ("--sampling.block_length 4 --sampling.threshold 0.9", "multiple of the 3 blocks"),
        ("--validation.every 1", "validation.size 256"),
    ],
)
def test_a_bad_setting(refusal, flags, cause):
    assert cause in refusal(*flags.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("curriculum:\n  pure: 1\n", "pure"),
        ("steps: [1\n", "line 1"),
        ("- 1\n", "name: value"),
        ("version: 2\n", "version"),
    ],
)
def test_a_bad_config_file(refusal, tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(text)
    line = refusal("--config", tmp_path / "mine.yaml")
    assert "mine.yaml" in line and cause in line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "JSON"),
        ('{"optimizer": {"type": "Lamb"}}', "--optimizer"),
        ('{"bf16": {"enabled": true}}', "model.dtype"),
        ('{"zero_optimization": {"stage": 0}}', "stage"),
        ('{"zero_optimization": {"stage": "2"}}', 'not "2"'),
        ('{"zero_optimization": {"stage": 1, "overlap_comm": true}}', "overlap_comm"),
        ('{"zero_optimization": {"compute_grad_norm": false}}', "compute_grad_norm"),
        ('{"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}', "offload_optimizer"),
    ],
)
def test_a_bad_deepspeed_file(refusal, tmp_path, text, cause):
    (tmp_path / "zero.json").write_text(text)
    line = refusal("--engine.deepspeed_config", tmp_path / "zero.json")
    assert "zero.json" in line and cause in line


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ('{"question": ', "JSON"),
        ('{"question": "?"}', "answer"),
        (json.dumps(ROW | {"question": "a" * 5000}), "4096"),
    ],
)
def test_a_bad_row(refusal, tmp_path, second, cause):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(ROW)}\n{second}\n")
    line = refusal(
        "--task.name", "gsm8k", "--task.train_data", tmp_path / "rows.jsonl", "--evaluate", "false"
    )
    assert "rows.jsonl:2" in line and cause in line


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-100], "model.safetensors"),
        ("config.json", lambda data: data.replace(b"LLaDAMoEModel", b"Mamba"), "Mamba"),
    ],
)
def test_a_bad_model(refusal, warm, tmp_path, name, damage, cause):
    path = shutil.copytree(warm, tmp_path / "model") / name
    path.write_bytes(damage(path.read_bytes()))
    assert cause in refusal("--model.path", path.parent)


def test_a_run_that_cannot_fit_names_what_to_change(refusal, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**30))
    line = refusal()
    assert "GiB" in line and "--engine.checkpoint_activations" in line


def test_an_absurd_adapter_is_refused_by_the_memory_estimate(refusal, warm):
    assert "GiB" in refusal("--model.path", warm, "--finetune", "lora", "--lora.rank", 10**10)


def test_a_run_with_nothing_to_train_does_not_start(refusal, monkeypatch):
    monkeypatch.setattr("canvasanneal.training.preflight.checks.init_adapter", lambda *_: None)
    assert "no weights to train" in refusal("--finetune", "lora")


def test_a_rank_cannot_be_given_another_ranks_gpu(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="cuda:0 is not this rank's GPU"):
        distributed.join(torch.device("cuda:0"))


def test_long_prompts_can_be_left_out_with_a_count(tmp_path, caplog):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(ROW | {'question': 'a' * 5000})}\n")
    flags = (
        "--task.name gsm8k --evaluate false --prompts.too_long drop --steps 1 --batch_size 1 --warmup.steps 0"
    )
    train.main(
        [*flags.split(), "--task.train_data", str(tmp_path / "rows.jsonl"), "--output", str(tmp_path / "run")]
    )
    assert "1 of 2 prompts are too long, and are left out" in caplog.text
