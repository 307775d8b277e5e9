"""The two kinds of run."""

import math
from dataclasses import replace
from typing import Any

from canvasanneal import distributed
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import RunConfig, SftConfig, TrainConfig
from canvasanneal.training.grpo.stage import Reinforcement
from canvasanneal.training.preflight.checks import Setup, prepare
from canvasanneal.training.preflight.memory import Workload
from canvasanneal.training.preflight.probe import most_tokens, signal_bytes
from canvasanneal.training.sft import Supervised, demonstrations
from canvasanneal.training.starting import (
    adopt_adapter_lora,
    check_length,
    keep_first_plan,
    resolve_start_weights,
)
from canvasanneal.training.trainer import run_stages

_WARMUP_RAMP = 0.05


def train(config: TrainConfig) -> dict[str, Any]:
    """An optional warm-up, then CanvasAnneal. Returns the summary."""
    with resolve_start_weights(config) as config:
        return _train(adopt_adapter_lora(prepare(keep_first_plan(config))))


def fine_tune(config: SftConfig) -> dict[str, Any]:
    """SFT on traces and answers. Returns the summary."""
    with resolve_start_weights(config) as config:
        return _fine_tune(adopt_adapter_lora(prepare(keep_first_plan(config), convert=True)))


def _train(setup: Setup[TrainConfig]) -> dict[str, Any]:
    config = setup.config
    check_length(config, config.steps)
    skeleton, length = setup.skeleton, config.sampling.length
    longest = max((problem.prompt for problem in setup.training), key=len)
    warmup, tokens = None, 0
    if config.warmup.steps:
        data = demonstrations(setup.training, setup.task, skeleton, length)
        steps, size = config.warmup.steps, config.warmup.batch_size
        rate = config.warmup.learning_rate
        optimizer = replace(config.optimizer, learning_rate=rate, schedule="linear", ramp=_WARMUP_RAMP)
        warmup = Supervised(data, skeleton, config, optimizer, steps, size, label="Warm-up")
        tokens = _sft_tokens(warmup)
    with Grader(setup.task) as grader:
        stage = Reinforcement(config, setup.training, skeleton, grader)
        row, group = most_tokens(stage, longest)
        tokens = max(tokens, _peak_tokens(row, group, math.ceil(config.batch_size / config.parts), config))
        work = Workload(tokens, config.objective.kl_weight > 0, signal_bytes(stage))
        return run_stages(setup, grader, work, stage, warmup)


def _fine_tune(setup: Setup[SftConfig]) -> dict[str, Any]:
    config = setup.config
    data = demonstrations(setup.training, setup.task, setup.skeleton, config.sampling.length)
    steps = config.steps_over(len(data))
    check_length(config, steps, len(data))
    stage = Supervised(
        data, setup.skeleton, config, config.optimizer, steps, config.batch_size, config.time_weighting
    )
    with Grader(setup.task) as grader:
        return run_stages(setup, grader, Workload(_sft_tokens(stage), has_reference=False), stage)


def _sft_tokens(stage: Supervised) -> int:
    longest = max(max(row.forwards) for row in stage.data)
    return _peak_tokens(longest, max(row.tokens for row in stage.data), stage.batch_size, stage.run)


def _peak_tokens(least: int, each: int, batch_size: int, config: RunConfig) -> int:
    """The most tokens in a micro-batch, which holds at least one row. A batch's members cost up to `each`."""
    return max(
        least, min(config.engine.micro_batch_tokens, math.ceil(batch_size / distributed.size()) * each)
    )
