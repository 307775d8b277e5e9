"""Tiny runs, and ways to read and compare them."""

import json
import os
import signal
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from canvasanneal import cli, distributed
from canvasanneal.errors import Stopped
from canvasanneal.runs.checkpoint import Checkpoint, Checkpoints
from canvasanneal.tasks.rewards.grading import Grade, Grader
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.stage import Reinforcement
from canvasanneal.training.preflight.checks import prepare
from canvasanneal.training.runs import train

ROOT = Path(__file__).parents[2]
TIMINGS = ("rollout_time", "update_time", "tokens_per_second")
TINY = {
    "task": {"name": "sorting", "train_limit": 7, "eval_limit": 5},  # so that epochs end inside rounds
    "sampling": {"length": 16, "steps": 4, "block_length": 8},
    "finetune": "full",
    "warmup": {"steps": 0, "learning_rate": 3e-3},
    "steps": 6,
    "batch_size": 5,
    "group_size": 4,
    "updates_per_round": 4,
    "checkpoint_every": 100,
    "curriculum": {"p_pure": 0.5},
    "objective": {"kl_weight": 0.04, "prompt_mask_rate": 0.15},
    "lora": {"rank": 4, "alpha": 8},
    "optimizer": {"learning_rate": 1e-3, "schedule": "constant", "ramp": 0},
    "model": {"device": "cpu"},
}


def layers(model, output, *changes):
    own = {"output": str(output), "model": {"path": model and str(model)}}
    return [TINY, own, *changes]


def settings(model, output, *changes, **more):
    return cli.resolve(TrainConfig, layers(model, output, *changes, more))


def run(model, output, *changes, **more):
    return train(settings(model, output, *changes, **more))


def command(module, flags):
    module.main(flags.split())


def refusal(capsys, module, flags, status=2):
    """The one line with which a command fails."""
    with pytest.raises(SystemExit) as stop:
        command(module, flags)
    assert stop.value.code == status
    return capsys.readouterr().err.splitlines()[-1]


@contextmanager
def learner(config):
    """An RL stage and its engine, to be driven one update at a time by `stage.step()`."""
    setup = prepare(config)
    with Grader(setup.task) as grader:
        engine = setup.engine.start(setup.load_policy())
        stage = Reinforcement(config, setup.training, setup.skeleton, grader)
        stage.begin(engine, None)
        stage.step = stage.updates(engine, 0).__next__
        yield stage, engine


@contextmanager
def before_step(action, stage=Reinforcement):
    original = stage.updates

    def updates(self, engine, done):
        steps = original(self, engine, done)
        for step in range(done + 1, self.steps + 1):
            action(engine, step)
            yield next(steps)

    with patch.object(stage, "updates", updates):
        yield


@contextmanager
def terminated_at(last, stage=Reinforcement):
    """The last rank gets SIGTERM during that step."""

    def terminate(_, step):
        if step == last and distributed.rank() == distributed.size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with before_step(terminate, stage), pytest.raises(Stopped, match=f"step {last} "):
        yield


@contextmanager
def poisoned_at(*steps):
    """At those steps the last rank's loss, and so its gradient, is NaN."""

    def poison(engine, step):
        if step in steps and distributed.rank() == distributed.size() - 1:

            def update(losses, rate):
                del engine.update
                return engine.update([lambda policy: losses[0](policy) * torch.nan, *losses[1:]], rate)

            engine.update = update

    with before_step(poison):
        yield


def graded_by(grade):
    """Each completion scores `grade(row)`, its row being counted within the rank's batch."""

    def submit(_, texts, *rest, **more):
        scores = Future()
        scores.set_result([Grade({"r": float(grade(row))}, False) for row in range(len(texts))])
        return scores

    return patch.object(Grader, "submit", submit)


def validated_at(*accuracies):
    """Each measurement gives the next of these. None is one in which nothing could be graded."""
    results = [
        {"accuracy": each, "interval": [0, 1], "examples": 3, "categories": {}, "error": "the judge is down"}
        | ({"graded": 0, "ungraded": 3} if each is None else {"graded": 3, "ungraded": 0})
        for each in accuracies
    ]
    return patch("canvasanneal.training.trainer.measure_accuracy", side_effect=results)


def rows(folder, log="metrics.jsonl"):
    lines = (Path(folder) / log).read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key not in TIMINGS} for line in lines]


def numbers(row):
    return {name: value for name, value in row.items() if value is not None}


def state(folder, step=None):
    """Every tensor of that step's checkpoint, or of the newest."""
    root = Path(folder) / "checkpoints"
    checkpoint = Checkpoint.open(root / f"step-{step:06d}") if step else Checkpoints(root, keep=2).newest()
    return {name: checkpoint.tensor(name) for name in checkpoint.shard_of}


def flat(tensors, kind):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.startswith(f"{kind}/")])


def assert_identical(folder, expected):
    for log in ("metrics.jsonl", "samples.jsonl"):
        if (expected / log).exists():
            assert rows(folder, log) == rows(expected, log)
    torch.testing.assert_close(state(folder), state(expected), rtol=0, atol=0)


def assert_same_training(folder, expected, step=None):
    """The same rollouts, and the same update up to fp32 rounding; as far as `step`, if it is given."""

    def logged(path, log="metrics.jsonl"):
        return [row for row in rows(path, log) if step is None or row["step"] <= step]

    assert logged(folder, "samples.jsonl") == logged(expected, "samples.jsonl")
    for found, wanted in zip(logged(folder), logged(expected), strict=True):
        assert numbers(found) == pytest.approx(numbers(wanted), rel=1e-3, abs=1e-6)
    assert any(row["no_signal_fraction"] < 1 for row in logged(expected))
    found, wanted = state(folder, step), state(expected, step)
    assert torch.equal(found["round/tokens_BGN"], wanted["round/tokens_BGN"])
    # Against the distance moved, since one update is small beside the weights. Adam divides by the
    # gradient's size, which magnifies rounding wherever that is near zero.
    moved = (flat(wanted, "weights") - flat(wanted, "reference")).norm()
    assert (flat(found, "weights") - flat(wanted, "weights")).norm() < 1e-3 * moved
