"""RL makes a model better."""

import json
from statistics import fmean

import pytest

from canvasanneal import evaluate, train
from canvasanneal.evaluation.store import EvaluationStore
from tests.training.support import rows, run


def test_the_quick_start_learns_to_denoise_in_few_steps_and_in_many(tmp_path, capsys):
    train.main(["--output", str(tmp_path)])
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["eval_after"]["accuracy"] >= max(0.85, summary["eval_before"]["accuracy"] + 0.3)
    assert "Held-out accuracy after RL" in capsys.readouterr().out and summary["warnings"] == []
    slowly = tmp_path / "one-token-a-step"
    evaluate.main(["--run", str(tmp_path), "--sampling.steps", "12", "--output", str(slowly)])
    (result,) = EvaluationStore(slowly).record().results
    assert result["accuracy"] >= 0.85


@pytest.mark.parametrize(("updates", "steps", "rate"), [(1, 100, 1e-3), (12, 180, 3e-4)])
def test_reward_from_a_blank_canvas_rises(warm, tmp_path, updates, steps, rate):
    changes = {
        "task": {"train_limit": 2000},
        "sampling": {"length": 12, "steps": 1, "block_length": 12},
        "objective": {"prompt_mask_rate": 0.0},
        "optimizer": {"learning_rate": rate},
    }
    run(
        warm,
        tmp_path,
        changes,
        steps=steps,
        updates_per_round=updates,
        batch_size=32,
        evaluate=False,
    )
    rewards = [row["reward_pure"] for row in rows(tmp_path)]
    assert fmean(rewards[-steps // 5 :]) > 1.2 * fmean(rewards[: steps // 5])
