"""Made-up rounds, from which the learner's costs and faults show before anything is sampled.

Shapes: B groups, G completions a group, N canvas positions.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from canvasanneal.rl.guidance import revises
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.tasks.rewards.grading import Grade
from canvasanneal.training.grpo.stage import Reinforcement
from canvasanneal.training.grpo.supervised import supervised_terms

_ROWS_PROBED = 16  # probing is quadratic in the rows, and one costs as much as another


def made_up(starts: list[Start], size: int, sampling: SamplingConfig) -> Rollouts:
    """Graded rows that repeat their prompt, are committed from left to right, and differ in their rewards."""
    place_GN = torch.arange(size)[:, None] + torch.arange(sampling.length)
    tokens_BGN = torch.stack([start.prompt[place_GN % len(start.prompt)] for start in starts]).long()
    step_N = torch.arange(sampling.length) * sampling.steps_per_block // sampling.block_tokens
    surprise_BGN = torch.linspace(0.1, 1, tokens_BGN.numel()).view_as(tokens_BGN)
    return Rollouts(
        starts=starts,
        tokens_BGN=tokens_BGN,
        commit_step_BGN=step_N.repeat(len(starts), size, 1),
        logprobs_BGN=-surprise_BGN,
        entropy_BGN=surprise_BGN,
        live_BGN=surprise_BGN > 0,
        counted_BGN=surprise_BGN > 0,
    ).with_grades([[Grade({"reward": row / size}, row > 0) for row in range(size)] for _ in starts])


def most_tokens(stage: Reinforcement, prompt: Tensor) -> tuple[int, int]:
    """The most tokens that scoring can take for one row, which no micro-batch splits, and for its group."""
    config, blocks = stage.config, stage.actor.skeleton.blocks
    size, sampling = min(config.group_size, _ROWS_PROBED), config.sampling.fitted(blocks.size)
    worst = made_up([replace(stage.actor.starts(0)[0], prompt=prompt)], size, sampling)
    worst.tokens_BGN[0] = torch.arange(size * sampling.length).view(size, -1)  # no two rows share anything
    if revises(stage.guidance):  # the teacher may write each row otherwise
        worst.commit_step_BGN[0].fill_diagonal_(-1)
    row_tokens, group_tokens = 0, (len(prompt) + 2 * sampling.length) * len(supervised_terms(config))
    for view in stage.learner.scorer.viewer.views(worst, 0, np.random.default_rng(0)):
        tokens = max(view.only(row_G).tokens(blocks) for row_G in np.eye(size, dtype=bool))
        row_tokens += tokens
        group_tokens += tokens if len(view.inputs) == 1 and not blocks.size else config.group_size * tokens
    return row_tokens, group_tokens
