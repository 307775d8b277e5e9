"""The two kinds of run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from canvasanneal import distributed
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import RunConfig, SftConfig, TrainConfig
from canvasanneal.training.grpo.learner import tokens_per_group
from canvasanneal.training.grpo.stage import Reinforcement
from canvasanneal.training.preflight.checks import prepare
from canvasanneal.training.preflight.memory import Workload
from canvasanneal.training.sft import Supervised, demonstrations
from canvasanneal.training.trainer import run_job

_WARMUP_RAMP = 0.05


def train(config: TrainConfig) -> dict[str, Any]:
    """An optional warm-up, then CanvasAnneal. Returns the summary."""
    setup = prepare(config)
    skeleton, length = setup.skeleton, config.sampling.length
    longest = max(len(problem.prompt) for problem in setup.training)
    tokens = _peak_tokens([tokens_per_group(config, longest, skeleton.block_size)], config.batch_size, config)
    warmup = None
    if config.warmup.steps:
        data = demonstrations(setup.training, setup.task, skeleton, length)
        steps, size = config.warmup.steps, config.warmup.batch_size
        rate = config.warmup.learning_rate
        optimizer = replace(config.optimizer, learning_rate=rate, schedule="linear", ramp=_WARMUP_RAMP)
        warmup = Supervised(data, skeleton, config, optimizer, steps, size, label="Warm-up")
        tokens = max(tokens, _peak_tokens([row.tokens for row in data], size, config))
    with Grader(setup.task) as grader:
        stage = Reinforcement(config, setup.training, skeleton, grader)
        return run_job(setup, grader, Workload(tokens, config.objective.kl_weight > 0), stage, warmup)


def fine_tune(config: SftConfig) -> dict[str, Any]:
    """SFT on traces and answers. Returns the summary."""
    setup = prepare(config, convert=True)
    data = demonstrations(setup.training, setup.task, setup.skeleton, config.sampling.length)
    steps = config.steps or math.ceil(config.epochs * len(data) / config.batch_size)
    stage = Supervised(
        data,
        setup.skeleton,
        config,
        config.optimizer,
        steps,
        config.batch_size,
        config.time_weighting,
    )
    with Grader(setup.task) as grader:
        return run_job(
            setup,
            grader,
            Workload(_peak_tokens([row.tokens for row in data], config.batch_size, config), False),
            stage,
        )


def _peak_tokens(lengths: Sequence[int], batch_size: int, config: RunConfig) -> int:
    longest = max(lengths)
    return max(
        longest, min(config.engine.micro_batch_tokens, math.ceil(batch_size / distributed.size()) * longest)
    )
