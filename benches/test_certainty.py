"""What `objective.certainty` saves in an update of the smollm recipe, and how far it turns the gradient.

Set CANVASANNEAL_BENCH_MODEL to the result of the README's SFT: an untrained model is certain of nothing.
"""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch

from benches.step_inputs import seconds_of
from canvasanneal import cli
from canvasanneal.rl.likelihood import before_certain_end
from canvasanneal.settings import recipes
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.stage import Reinforcement
from canvasanneal.training.preflight.checks import prepare


def test_against_scoring_every_token(device, effort, tmp_path, report):
    if not (path := os.environ.get("CANVASANNEAL_BENCH_MODEL")):
        pytest.skip("CANVASANNEAL_BENCH_MODEL names no trained model")
    own = {
        "output": str(tmp_path),
        "evaluate": False,
        "batch_size": 8 if effort == "full" else 2,
        "model": {"path": path},
        "task": {"train_data": "generated", "train_limit": 100},
        "optimizer": {"learning_rate": 0.0},
        "objective": {"certainty": None},
    }
    setup = prepare(cli.resolve(TrainConfig, [*recipes.load("countdown+smollm+diffu-grpo", "train"), own]))
    engine = setup.engine.start(setup.load_policy())
    with Grader(setup.task) as grader:
        stage = Reinforcement(setup.config, setup.training, setup.skeleton, grader)
        next(stage.updates(engine, 0))
    whole, exact = stage.rollouts, None
    for certainty in (None, 0.99, 0.95):
        counted_BGN = before_certain_end(whole.logprobs_BGN, whole.live_BGN, certainty)
        engine.forget_moments()
        update = partial(stage.learner.update, engine, 1, replace(whole, counted_BGN=counted_BGN))
        seconds = seconds_of(update, device)
        gradient = torch.cat([engine.read("exp_avg", name).flatten() for name in engine.trained]).double()
        exact = gradient if exact is None else exact
        row = {"certainty": certainty, "tokens scored": int((counted_BGN & whole.live_BGN).sum())}
        row |= {"seconds": f"{seconds:.2f}", "cosine": f"{torch.cosine_similarity(gradient, exact, 0):.4f}"}
        report("An update without the certain ends of replies", row)
