"""Trials on the run's own device, so that a fault shows before the long work begins."""

import logging
import math
from dataclasses import replace

import torch

from canvasanneal import distributed
from canvasanneal.models.widths import widths_of
from canvasanneal.ops.selfcheck import check_kernels
from canvasanneal.rl.advantages import with_advantages
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.grpo.learner import Learner
from canvasanneal.training.grpo.stage import Reinforcement
from canvasanneal.training.outputs.console import say
from canvasanneal.training.preflight.checks import Setup
from canvasanneal.training.preflight.probe import made_up, most_tokens
from canvasanneal.training.sft import Supervised
from canvasanneal.training.stage import Stage

logger = logging.getLogger(__name__)


def try_kernels(setup: Setup) -> None:
    """On a GPU, compare every kernel with its reference."""
    if setup.device.type != "cuda":
        return
    say(
        f"Checking the kernels on {torch.cuda.get_device_name(setup.device)}. A first run also compiles them."
    )
    check_kernels(setup.device, setup.skeleton.dtype, widths_of(setup.skeleton), setup.skeleton.quantize)
    torch.cuda.empty_cache()  # it held a layer of experts in fp32


def try_update(engine: Engine, stage: Stage) -> None:
    """Make one small update of a stage that has just begun, and leave no trace of it.

    Its learning rate is 0, the moments are zero before and after it, and draws depend on no state. On a GPU
    it fills a micro-batch, which costs little there and shows whether one fits.
    """
    assert engine.applied_updates == 0, "the trial would wipe the optimizer's state"
    fill = next(iter(engine.trained.values())).is_cuda
    if isinstance(stage, Supervised):
        size = _members(max(row.tokens for row in stage.data), stage.run.engine.micro_batch_tokens * fill)
        idle = replace(stage.optimizer, learning_rate=0.0)
        metrics = replace(stage, optimizer=idle, batch_size=min(size, stage.batch_size)).update(engine, 1)
    else:
        assert isinstance(stage, Reinforcement)
        metrics = _reinforce(engine, stage, fill)
    engine.forget_moments()
    if not math.isfinite(metrics["grad_norm"]):
        logger.warning("the gradient of a trial update is not finite: check the model and the objective")


def _members(tokens_each: int, budget: int) -> int:
    """How many give each rank a micro-batch of that budget, or else one member."""
    return distributed.size() * max(1, budget // tokens_each)


def _reinforce(engine: Engine, stage: Reinforcement, fill: bool) -> dict[str, float]:
    config, starts = stage.config, stage.actor.starts(0)
    _, group_tokens = most_tokens(stage, starts[0].prompt)
    starts = starts[: _members(group_tokens, config.engine.micro_batch_tokens * fill)]
    small = replace(
        config,
        batch_size=len(starts),
        group_size=config.group_size if fill else 2,
        updates_per_round=1,
        minibatches=1,
        optimizer=replace(config.optimizer, learning_rate=0.0),
    )
    learner = Learner(small, stage.actor.skeleton)
    scorer, sampling = learner.scorer, fit_settings(stage.actor.skeleton, config.sampling)
    scorer.reference = stage.learner.scorer.reference
    usual = replace(scorer.objective, advantages=None)  # its own may read what made-up grades lack
    rollouts = made_up(starts, small.group_size, sampling, stage.actor.skeleton)
    rollouts = with_advantages(rollouts, usual, config.objective)
    with engine.whole_policy() as policy:
        rollouts = scorer.with_frozen_scores(policy, rollouts)
    return learner.update(engine, 1, rollouts)
