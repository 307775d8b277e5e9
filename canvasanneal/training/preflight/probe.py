"""Made-up rounds, from which the learner's costs and faults show before anything is sampled.

Shapes: B groups, G completions a group, N canvas positions, K recorded steps, L block length.
"""

from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.rl.guidance import revises
from canvasanneal.rl.likelihood import IGNORED
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.tasks.rewards.grading import Grade
from canvasanneal.training.grpo.stage import Reinforcement
from canvasanneal.training.grpo.supervised import supervised_terms
from canvasanneal.writes import Writes

_ROWS_PROBED = 16  # probing is quadratic in the rows, and one costs as much as another


def made_up(starts: list[Start], size: int, sampling: SamplingConfig, skeleton: Policy) -> Rollouts:
    """Graded rows that repeat their prompt, are committed from left to right, and differ in their rewards."""
    place_GN = torch.arange(size)[:, None] + torch.arange(sampling.length)
    tokens_BGN = torch.stack([start.prompt[place_GN % len(start.prompt)] for start in starts]).long()
    step_N = torch.arange(sampling.length) * sampling.steps_per_block // sampling.block_tokens
    surprise_BGN = torch.linspace(0.1, 1, tokens_BGN.numel()).view_as(tokens_BGN)
    writes = {
        (b, g, 0): _made_up_writes(tokens_BGN[b, g], len(starts[b].prompt), sampling, skeleton)
        for b, g in product(range(len(starts)), range(size))
        if sampling.edits or not skeleton.has_mask
    }
    return Rollouts(
        starts=starts,
        tokens_BGN=tokens_BGN,
        commit_step_BGN=step_N.repeat(len(starts), size, 1),
        logprobs_BGN=-surprise_BGN,
        entropy_BGN=surprise_BGN,
        writes=writes,
        live_BGN=surprise_BGN > 0,
        counted_BGN=surprise_BGN > 0,
    ).with_grades([[Grade({"reward": row / size}, row > 0) for row in range(size)] for _ in starts])


def _made_up_writes(tokens_N: Tensor, prompt: int, sampling: SamplingConfig, skeleton: Policy) -> Writes:
    """A record in which each block has the most steps that it can, and each step rewrites all of it."""
    size, steps = sampling.block_tokens, sampling.steps_per_block + sampling.max_post_steps * sampling.edits
    first = skeleton.blocks.first(prompt) - prompt
    start_K = torch.arange(first, len(tokens_N), size).repeat_interleave(steps)
    step_K, position_KL = torch.arange(len(start_K)), start_K[:, None] + torch.arange(size)
    before_KL = tokens_N[(position_KL + step_K[:, None]) % len(tokens_N)]
    return Writes(
        step_K=step_K,
        start_K=start_K,
        before_KL=before_KL,
        tokens_KL=before_KL.roll(1, dims=1).where(position_KL >= 0, IGNORED),
        logprobs_KL=torch.zeros(before_KL.shape),
        temperature_K=torch.full(step_K.shape, sampling.temperature or 1.0),
        signal_KLD=None
        if skeleton.has_mask
        else torch.ones(1).expand(*before_KL.shape, skeleton.hidden_size),
    )


def most_tokens(stage: Reinforcement, prompt: Tensor) -> tuple[int, int]:
    """The most tokens that scoring can take for one row, which no micro-batch splits, and for its group."""
    config, blocks = stage.config, stage.actor.skeleton.blocks
    size, sampling = min(config.group_size, _ROWS_PROBED), fit_settings(stage.actor.skeleton, config.sampling)
    worst = made_up([replace(stage.actor.starts(0)[0], prompt=prompt)], size, sampling, stage.actor.skeleton)
    worst.tokens_BGN[0] = torch.arange(size * sampling.length).view(size, -1)  # no two rows share anything
    if revises(stage.guidance):  # the teacher may write each row otherwise
        worst.commit_step_BGN[0].fill_diagonal_(-1)
    row_tokens, group_tokens = 0, (len(prompt) + 2 * sampling.length) * len(supervised_terms(config))
    for view in stage.learner.scorer.viewer.views(worst, 0, np.random.default_rng(0)):
        tokens = max(view.only(row_G).tokens(blocks) for row_G in np.eye(size, dtype=bool))
        row_tokens += tokens
        group_tokens += tokens if len(view.inputs) == 1 and not blocks.size else config.group_size * tokens
    return row_tokens, group_tokens


def signal_bytes(stage: Reinforcement) -> int:
    """The most that the self-conditioning signals of a round take, at one turn a row."""
    config, skeleton = stage.config, stage.actor.skeleton
    if skeleton.has_mask:
        return 0
    sampling = fit_settings(skeleton, config.sampling)
    steps = min(stage.actor.recorded_steps, sampling.steps_per_block)
    tokens = config.batch_size * config.group_size * skeleton.blocks.end(0, sampling.length)
    return steps * tokens * skeleton.hidden_size * skeleton.dtype.itemsize
