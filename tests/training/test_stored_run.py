"""stored_run_vN/ was written by the release whose checkpoints have version N. Never regenerate one: later
releases must keep opening it. They share the first one's model and data.

`run/` was stopped at step 2 of a round of 4. `unbroken/` is what the same run left when not stopped.
"""

import shutil
from pathlib import Path

import pytest
import torch

from canvasanneal import load_model, train
from canvasanneal.runs.checkpoint import Checkpoint
from tests.training.support import numbers, rows


def layout(folder):
    """The shapes of the trained tensors, of their moments and of the reference's, by name."""
    checkpoint, kinds = Checkpoint.open(folder), ("weights/", "exp_avg", "reference/")
    return {name: checkpoint.tensor(name).shape for name in checkpoint.shard_of if name.startswith(kinds)}


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_stored_by_an_earlier_release_resumes_to_the_same_result(tmp_path, monkeypatch, version):
    here = Path(__file__).parent
    shutil.copytree(
        here / "stored_run_v1", tmp_path, ignore=lambda *_: ["run", "unbroken"], dirs_exist_ok=True
    )
    monkeypatch.chdir(shutil.copytree(here / f"stored_run_v{version}", tmp_path, dirs_exist_ok=True))
    assert len(rows("run")) == 2
    stored = layout(Path("run/checkpoints/step-000002"))
    train.main(["--output", "run", "--resume"])
    assert layout(max(Path("run/checkpoints").iterdir())) == stored
    for found, expected in zip(rows("run"), map(numbers, rows("unbroken")), strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    base, resumed, unbroken = (
        load_model("base", adapter=adapter).logits(torch.arange(20))
        for adapter in (None, "run/adapter", "unbroken/adapter")
    )
    assert (resumed - unbroken).norm() < 1e-3 * (unbroken - base).norm()
