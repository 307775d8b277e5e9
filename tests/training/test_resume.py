import errno
import json
import shutil
from unittest.mock import patch

import filelock
import pytest
import torch

from canvasanneal import load_model
from canvasanneal import train as train_command
from canvasanneal.errors import InputError, RunError
from canvasanneal.tasks.builtin.sorting import Sorting
from canvasanneal.training.sft import Supervised
from tests.training.kills import survive_kills
from tests.training.support import assert_identical, before_step, rows, run, terminated_at

LONG = {"steps": 12, "checkpoint_every": 3}


@pytest.fixture(scope="module")
def unbroken(warm, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    run(warm, output, LONG)
    return output


@pytest.fixture(scope="module")
def _stopped(warm, tmp_path_factory):
    output = tmp_path_factory.mktemp("stopped")
    with terminated_at(7):
        run(warm, output, LONG)
    return output


@pytest.fixture
def stopped(_stopped, tmp_path):
    """A run that got SIGTERM in the middle of its second round, with checkpoints at steps 6 and 7."""
    return shutil.copytree(_stopped, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_run_resumes_in_the_middle_of_a_round_from_its_folder_alone(stopped, unbroken):
    assert len(rows(stopped)) == 7
    train_command.main(["--output", str(stopped), "--resume"])
    assert_identical(stopped, unbroken)
    for when in ("eval_before", "eval_after"):
        assert (
            len({json.dumps(json.loads((f / "summary.json").read_text())[when]) for f in (stopped, unbroken)})
            == 1
        )


@pytest.mark.parametrize("step", [2, 4])
def test_a_run_resumes_in_its_warm_up(tmp_path, step):
    config = {"warmup": {"steps": 4, "batch_size": 3}, "steps": 2, "evaluate": False}
    run(None, tmp_path / "whole", config)
    with terminated_at(step, Supervised):
        run(None, tmp_path / "broken", config)
    run(None, tmp_path / "broken", config, resume=True)
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert rows(tmp_path / "broken", "warmup.jsonl") == rows(tmp_path / "whole", "warmup.jsonl")


def test_a_bf16_adapter_resumes_with_its_fp32_masters(warm, tmp_path):
    config = {
        "finetune": "lora",
        "model": {"dtype": "bfloat16"},
        "lora": {"targets": "all"},
        "evaluate": False,
    }
    run(warm, tmp_path / "whole", config)
    with terminated_at(3):
        run(warm, tmp_path / "broken", config)
    run(warm, tmp_path / "broken", config, resume=True)
    assert_identical(tmp_path / "broken", tmp_path / "whole")


def test_resume_starts_a_run_that_saved_nothing(warm, tmp_path, unbroken):
    def crash(_, step):
        assert step < 3

    with before_step(crash), pytest.raises(AssertionError):
        run(warm, tmp_path, LONG, resume=True)
    run(warm, tmp_path, LONG, resume=True)
    assert_identical(tmp_path, unbroken)


def test_resuming_a_finished_run_changes_nothing(warm, unbroken):
    before = contents(unbroken)
    assert run(warm, unbroken, LONG, resume=True)["steps"] == 12
    assert contents(unbroken) == before


def test_its_config_reruns_a_run(unbroken, tmp_path):
    train_command.main(["--config", str(unbroken / "config.yaml"), "--output", str(tmp_path)])
    assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "already holds a run"),
        ({"resume": True, "seed": 1}, "seed was 0 and is now 1"),
        (
            {"resume": True, "steps": 20, "curriculum": {"p_pure": 0.1}},
            r"settings: curriculum\.p_pure was 0\.5",
        ),
    ],
)
def test_a_stored_run_is_never_overwritten(warm, stopped, change, message):
    before = contents(stopped)
    with pytest.raises(InputError, match=message):
        run(warm, stopped, LONG, change)
    assert contents(stopped) == before


def test_a_dry_run_of_a_resume_changes_nothing(warm, stopped):
    before = contents(stopped)
    assert "Memory" in run(warm, stopped, LONG, resume=True, dry_run=True)
    assert contents(stopped) == before


def test_changed_data_is_refused(warm, stopped):
    with (
        patch.object(Sorting, "solve", lambda *_: "other"),
        pytest.raises(InputError, match=r"task\.train_data"),
    ):
        run(warm, stopped, LONG, resume=True)


def test_two_jobs_cannot_write_one_folder(warm, stopped):
    with filelock.FileLock(stopped / ".lock"), pytest.raises(InputError, match="another job"):
        run(warm, stopped, LONG, resume=True)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("state-00000.safetensors", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
        ("state-00000.safetensors", lambda data: data[: len(data) // 2]),
        ("checkpoint.json", lambda data: data.replace(b'"step": 7', b'"step": 8')),
        ("checkpoint.json", lambda data: b""),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_previous_one_used(
    warm, stopped, unbroken, caplog, name, damage
):
    path = stopped / "checkpoints/step-000007" / name
    path.write_bytes(damage(path.read_bytes()))
    run(warm, stopped, LONG, resume=True)
    assert "step-000007 is damaged" in caplog.text and "going on from step-000006" in caplog.text
    assert_identical(stopped, unbroken)


@pytest.mark.parametrize(("index", "message"), [("{", "None is intact"), ('{"version": 4}', "has format 4")])
def test_unreadable_checkpoints_do_not_restart_the_run(warm, stopped, index, message):
    for path in stopped.glob("checkpoints/*/checkpoint.json"):
        path.write_text(index)
    before = contents(stopped)
    with pytest.raises(InputError, match=message):
        run(warm, stopped, LONG, resume=True)
    assert contents(stopped) == before


def test_a_full_disk_leaves_the_previous_checkpoint(warm, stopped, unbroken):
    def fill(_, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        patch("safetensors.torch.save_file", fill),
        pytest.raises(RunError, match=r"step-000009.*No space.*intact"),
    ):
        run(warm, stopped, LONG, resume=True)
    assert sorted(path.name for path in (stopped / "checkpoints").iterdir()) == ["step-000006", "step-000007"]
    run(warm, stopped, LONG, resume=True)
    assert_identical(stopped, unbroken)


def test_sigkill_loses_nothing(tmp_path):
    survive_kills(tmp_path, kills=2)


def test_a_finished_run_can_still_be_merged(warm, tmp_path):
    config, ids = {"finetune": "lora", "evaluate": False, "steps": 2, "resume": True}, torch.arange(20)
    run(warm, folder := tmp_path / "run", config, optimizer={"learning_rate": 0.02})
    logged = rows(folder)
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(InputError, match="no checkpoint left"):
        run(warm, bare, config, optimizer={"learning_rate": 0.02}, merge=True)
    train_command.main(["--output", str(folder), "--resume", "--merge"])
    adapted = load_model(warm, adapter=folder / "adapter").logits(ids)
    torch.testing.assert_close(load_model(folder / "model").logits(ids), adapted, atol=1e-4, rtol=0)
    assert rows(folder) == rows(bare) == logged
