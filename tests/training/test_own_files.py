"""A run deletes or replaces only what it wrote, and only as it was told to."""

import shutil

import pytest
import yaml

import canvasanneal as ca
from canvasanneal import sft, train
from canvasanneal.errors import InputError
from tests.training.support import command, refusal, rows, run

BRIEF = {"warmup": {"steps": 0}, "batch_size": 2, "evaluate": False, "task": {"train_limit": 9}}


@pytest.mark.parametrize("way", ["recipe", "file", "python"])
def test_resuming_keeps_the_settings_that_it_does_not_repeat(tmp_path, way):
    folder, file = tmp_path / "run", tmp_path / "own.yaml"
    kept = {"checkpoint_every": 1, "keep_checkpoints": 50, "log_all_groups": True}
    ca.run("train", "quickstart", output=folder, steps=3, **BRIEF, **kept)
    file.write_text(yaml.safe_dump(BRIEF | {"recipe": "quickstart", "output": str(folder), "resume": True}))
    if way == "python":
        ca.run("train", "quickstart", output=folder, steps=5, resume=True, **BRIEF)
    elif way == "file":
        command(train, f"--config {file} --steps 5")
    else:
        flags = "--warmup.steps 0 --batch_size 2 --evaluate false --task.train_limit 9"
        command(train, f"--recipe quickstart {flags} --output {folder} --steps 5 --resume")
    assert len(list((folder / "checkpoints").iterdir())) == 5
    assert kept.items() <= yaml.safe_load((folder / "config.yaml").read_text()).items()

    command(train, f"--config {file} --steps 6 --keep_checkpoints 1")
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-000006"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("base", ["model", "weights"])
@pytest.mark.parametrize("flags", ["", "--resume"])
def test_a_projects_own_folder_is_not_taken_for_a_run(warm, tmp_path, monkeypatch, capsys, base, flags):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(warm, base)
    own = BRIEF | {"recipe": "quickstart", "model": {"path": base, "dtype": "float32"}, "steps": 1}
    (tmp_path / "config.yaml").write_text(f"# notes\n{yaml.safe_dump(own | {'optimizer': {'ramp': 0}})}")
    for name in ("metrics.jsonl", "run.json"):
        (tmp_path / name).write_text('{"mine": 1}\n')
    before = contents(tmp_path)
    message = refusal(capsys, train, f"--config config.yaml --output . {flags}")
    assert "choose another --output" in message and "--resume" not in message
    assert contents(tmp_path) == before


def test_a_run_does_not_start_from_weights_that_it_would_replace(warm, tmp_path):
    shutil.copytree(warm, tmp_path / "run" / "best")
    (tmp_path / "link").symlink_to(tmp_path / "run" / "best")
    with pytest.raises(InputError, match=r"model\.path .*link lies in .*best, which this run would replace"):
        run(tmp_path / "link", tmp_path / "run", resume=True)


def test_a_run_begun_with_a_callback_object_resumes_from_a_recipe_but_not_as_sft(tmp_path, capsys):
    ca.run("train", "quickstart", output=tmp_path, steps=1, callbacks=[lambda *_: None], **BRIEF)
    flags = f"--recipe quickstart --output {tmp_path} --resume --batch_size 2 --evaluate false --steps 2"
    assert "was begun by train" in refusal(capsys, sft, flags)
    command(train, f"{flags} --warmup.steps 0 --task.train_limit 9")
    assert len(rows(tmp_path)) == 2
