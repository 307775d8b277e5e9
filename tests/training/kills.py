"""Kill a run at random moments, resume it each time, and compare it with an unbroken one.

The long form is `python -m tests.training.kills 20`.
"""

import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from canvasanneal.settings.files import dump
from canvasanneal.training.runs import train
from tests.processes import started
from tests.training.support import assert_identical, rows, settings


def survive_kills(folder, kills, seed=0):
    """Every other kill lands while a checkpoint is being written. Returns how many left half of one."""
    rng, broken, torn = random.Random(seed), folder / "broken", 0
    warmup, steps = 2 * kills + 4, 10 * kills + 10
    changes = {
        "warmup": {"steps": warmup},
        "steps": steps,
        "checkpoint_every": 2,
        "curriculum": {"p_pure": 0.1},
    }
    config = settings(None, folder / "whole", changes)
    train(config)
    (folder / "config.yaml").write_text(dump(config))
    flags = ["--config", folder / "config.yaml", "--output", broken, "--resume"]

    def logged():
        return sum(path.read_bytes().count(b"\n") for path in broken.glob("[mw]*.jsonl"))

    for kill in range(kills):
        goal = logged() + rng.randint(1, 6)
        with started("canvasanneal.train", *flags) as job:
            while job.is_alive() and logged() < goal:
                time.sleep(0.002)
            if kill % 2:
                time.sleep(rng.uniform(0, 0.03))
            while kill % 2 == 0 and job.is_alive() and not any(broken.glob("checkpoints/.*.partial")):
                time.sleep(0.0002)
        assert job.exitcode == -signal.SIGKILL, "the run ended before it could be killed"
        torn += any(broken.glob("checkpoints/.*.partial"))

    train(settings(None, broken, changes, resume=True))
    assert_identical(broken, folder / "whole")
    assert rows(broken, "warmup.jsonl") == rows(folder / "whole", "warmup.jsonl")
    return torn


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        count = int(sys.argv[1])
        inside_writes = survive_kills(Path(scratch), count)
        print(f"{count} kills, {inside_writes} inside a checkpoint write: the same weights and logs")
