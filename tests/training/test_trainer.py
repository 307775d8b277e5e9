"""What a run does around its updates: the time estimate, the best weights, sinks, faulty rewards."""

import json
import random
import re
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from canvasanneal import load_model
from canvasanneal.errors import InputError
from canvasanneal.models.joints import stored_views
from canvasanneal.tasks.builtin.sorting import Sorting
from canvasanneal.training.config import EngineConfig
from canvasanneal.training.outputs import callbacks
from canvasanneal.training.outputs.console import Pace
from tests.models.checkpoints import edit_json, write_checkpoint
from tests.training.engine_check import check_engine
from tests.training.support import graded_by, numbers, rows, run, state, terminated_at, validated_at


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_plain_engine_keeps_its_promises(warm, dtype):
    check_engine(warm, dtype, EngineConfig("torch"))


@pytest.mark.parametrize(("size", "done"), [(12, 0), (12, 605), (1, 0)])
def test_the_estimate_after_two_rounds_is_within_a_quarter_of_the_time_left(size, done):
    """On a made-up clock: steps vary by a tenth, and the first rollout and update also compile kernels."""
    rng, times = random.Random(0), {}
    for step in range(done + 1, 1601):
        opens = (step - 1) % size == 0
        rollout, update = 8 * opens * rng.uniform(0.9, 1.1), (0.1 + 0.5 * opens) * rng.uniform(0.9, 1.1)
        times[step] = {"rollout_time": rollout, "update_time": update}
    times[done + 1]["update_time"] += 60
    next(step for step in times.values() if step["rollout_time"])["rollout_time"] += 120
    pace, now = Pace(1600, size), (-(-done // size) + 2) * size
    *_, line = (pace.describe(step, times[step]) for step in range(done + 1, now + 1))

    shown = re.fullmatch(r"rollout (\S+)s  update (\S+)s  (\d+):(\d+):(\d+) left", line).groups()
    rollout, update, hours, minutes, seconds = map(float, shown)
    left = sum(sum(times[step].values()) for step in range(now + 1, 1601))
    assert hours * 3600 + minutes * 60 + seconds == pytest.approx(left, rel=0.25)
    assert (rollout, update) == pytest.approx((8, 0.1 + 0.5 / size), rel=0.25)


@pytest.mark.parametrize("finetune", ["full", "lora"])
def test_the_best_validated_weights_are_kept_across_a_restart(warm, tmp_path, finetune):
    config = {"validation": {"every": 2, "size": 3}, "evaluate": False, "finetune": finetune}
    with validated_at(0.2, 0.6, 0.4):
        with terminated_at(4):
            run(warm, tmp_path, config)
        at_best = state(tmp_path)
        summary = run(warm, tmp_path, config, resume=True)
    assert summary["best_validation"] == {"step": 4, "accuracy": 0.6}
    best = (
        load_model(tmp_path / "best") if finetune == "full" else load_model(warm, adapter=tmp_path / "best")
    )
    trained = {name: weight for name, weight in stored_views(best).items() if f"weights/{name}" in at_best}
    assert trained and all(
        torch.equal(weight, at_best[f"weights/{name}"]) for name, weight in trained.items()
    )


def test_a_resumed_run_continues_its_weights_and_biases_curves(warm, tmp_path, monkeypatch):
    with (
        pytest.raises(InputError, match="pip install wandb"),
        patch.object(callbacks, "find_spec", lambda _: None),
    ):
        run(warm, tmp_path, wandb="project")
    init = MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init, __spec__=True))
    with terminated_at(3):
        run(warm, tmp_path, wandb="project", evaluate=False)
    summary = run(warm, tmp_path, wandb="project", evaluate=False, resume=True)
    assert [call.kwargs["id"] for call in init.call_args_list] == [summary["run_id"]] * 2
    assert [call.args[-1] for call in init.return_value.__exit__.call_args_list] == [None, None]
    sent = init.return_value.__enter__.return_value.log.call_args_list
    written = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [call.args[0] | call.kwargs for call in sent] == list(map(numbers, written))


def test_a_reward_that_raises_or_returns_nothing_does_not_stop_a_run(warm, tmp_path):
    class Faulty(Sorting):
        def reward(self, text, example):
            kind = sum(text.encode()) % 4
            return [super().reward(text, example), None, {}][kind % 3] if kind < 3 else 1 / 0

    with patch("canvasanneal.tasks.loading.build_task", lambda _: Faulty()):
        summary = run(warm, tmp_path, evaluate=False)
    assert summary["skipped_updates"] == 0
    assert all(0 < row["reward_errors"] < 20 and row["reward"] is not None for row in rows(tmp_path))


def test_dropout_never_parts_the_learner_from_the_policy_that_sampled(tmp_path):
    write_checkpoint(model := tmp_path / "base", "modernbert", tokenizer=True)
    edit_json(model / "config.json", attention_dropout=0.5, mlp_dropout=0.5, embedding_dropout=0.5)
    config = {"finetune": "lora", "evaluate": False, "steps": 2, "objective": {"clip": 1e-4}}
    with graded_by(lambda row: row % 2):
        summary = run(model, tmp_path / "first", config, optimizer={"learning_rate": 0.05})
        adapter = {"model": {"adapter": str(tmp_path / "first/adapter")}}
        run(model, tmp_path / "second", config, adapter, optimizer={"learning_rate": 0})
    assert summary["backends"]["attention"] == "transformers"
    assert rows(tmp_path / "first")[1]["clip_fraction"] > 0
    assert all(row["clip_fraction"] == 0 and abs(row["kl"]) < 1e-7 for row in rows(tmp_path / "second"))
