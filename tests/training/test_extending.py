"""--resume with more steps."""

import json

import pytest
import torch

from canvasanneal import api, evaluate, sft, train
from canvasanneal.methods import Guidance
from canvasanneal.runs.checkpoint import Checkpoints
from tests.training.support import assert_identical, command, flat, refusal, rows, run, state


def test_a_run_extended_inside_a_round_is_the_longer_run(warm, tmp_path, capsys):
    blank = {"curriculum": {"p_pure": 1}}
    run(warm, tmp_path / "long", blank, steps=10)
    first = run(warm, folder := tmp_path / "short", blank, steps=6, keep_checkpoints=1)
    weights = (folder / "model/model.safetensors").read_bytes()
    command(evaluate, f"--run {folder}")
    command(train, f"--output {folder} --resume --steps 10")
    assert_identical(folder, tmp_path / "long")
    assert (folder / "model/model.safetensors").read_bytes() == (
        tmp_path / "long/model/model.safetensors"
    ).read_bytes()

    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["steps"], summary["eval_earlier"]) == (10, [{"step": 6, **first["eval_after"]}])
    api.run("export", run=folder, checkpoint=6, output=tmp_path / "earlier")
    assert (tmp_path / "earlier/model.safetensors").read_bytes() == weights
    command(evaluate, f"--run {folder}")
    assert sorted(path.name for path in folder.glob("eval-*")) == ["eval-sorting", "eval-sorting-step-000010"]
    assert "steps was 10 and is now 6" in refusal(capsys, train, f"--output {folder} --resume --steps 6")


@pytest.mark.parametrize("guidance", ["canvasanneal", "adaptive"])
def test_the_curriculum_never_goes_back(warm, tmp_path, monkeypatch, guidance):
    progress, write = {}, Guidance.canvas

    def watched(self, start, ratio):
        progress[start.round] = start.progress
        return write(self, start, ratio)

    monkeypatch.setattr(Guidance, "canvas", watched)
    own = {
        "guidance": {"name": guidance},
        "curriculum": {"p_pure": 0},
        "updates_per_round": 1,
        "evaluate": False,
    }
    run(warm, tmp_path, own, steps=2)
    run(warm, tmp_path, own, steps=4, resume=True)
    api.run("train", output=tmp_path, resume=True, steps=5)
    assert progress == {0: 0.5, 1: 1, 2: 1, 3: 1, 4: 1}
    if guidance == "adaptive":
        assert [row["mask_ratio"] for row in rows(tmp_path)][1:] == [1] * 4


def test_sft_goes_on_at_the_rates_and_on_the_batches_of_the_longer_run(tmp_path, capsys):
    tiny = "--recipe quickstart --task.train_limit 8 --batch_size 4 --evaluate false --optimizer.ramp 0"
    command(sft, f"{tiny} --output {tmp_path}/falling")
    command(sft, f"--output {tmp_path}/falling --resume --epochs 2")
    assert [row["learning_rate"] / 3e-3 for row in rows(tmp_path / "falling")] == pytest.approx(
        [1, 0.5, 0.5, 0.25]
    )
    assert "was 4 and is now 3" in refusal(capsys, sft, f"--output {tmp_path}/falling --resume --steps 3")

    for name, steps in (("long", 5), ("short", 3), ("short", 5)):
        command(
            sft, f"{tiny} --optimizer.schedule constant --output {tmp_path / name} --resume --steps {steps}"
        )
    assert_identical(tmp_path / "short", tmp_path / "long")


def test_a_last_round_stored_without_its_later_scores_is_extended(warm, tmp_path):
    """As the first release stored one."""
    run(warm, tmp_path, steps=2, evaluate=False)
    checkpoints = Checkpoints(tmp_path / "checkpoints", keep=2)
    tensors, record = state(tmp_path), checkpoints.newest().record
    cut = {"round/old_BUVGN": 1, "round/reference_BUVGN": 2}
    checkpoints.save("step", 2, record, [(n, t[:, : cut[n]] if n in cut else t) for n, t in tensors.items()])
    (tmp_path / "run.json").unlink()
    command(train, f"--output {tmp_path} --resume --steps 5")
    assert [row["round"] for row in rows(tmp_path)] == [1, 1, 1, 1, 2]
    assert torch.equal(flat(state(tmp_path), "reference"), flat(tensors, "reference"))
