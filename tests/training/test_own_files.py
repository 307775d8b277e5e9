"""A run deletes or replaces only what it wrote, and only as it was told to."""

import pytest
import yaml

import canvasanneal as ca
from canvasanneal import train
from tests.training.support import command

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
