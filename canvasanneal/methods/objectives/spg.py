"""SPG: raises the ELBO of good completions, and lowers an upper bound on bad ones' likelihood."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from canvasanneal import methods
from canvasanneal.methods import Config, Maskable, Masking, Scores, choose, even_weights, require, row_weights


@dataclass
class Options:
    draws: int = 2
    """Random maskings over which each completion's bounds are averaged."""
    bound_power: float = 1.5
    """The exponent in the upper bound on the likelihood."""
    bound_share: float = 0.5
    """The weight on that upper bound, for completions below their group's mean."""

    def __post_init__(self) -> None:
        require(self.draws > 0, f"objective.draws must be positive, not {self.draws}")
        require(self.bound_power > 0, f"objective.bound_power must be positive, not {self.bound_power}")
        require(
            0 <= self.bound_share <= 1, f"objective.bound_share must be in [0, 1], not {self.bound_share}"
        )


def draw(group: Maskable, config: Config, rng: np.random.Generator) -> list[Masking]:
    """States that the sampler passes through: one live block partly masked, and all of the later ones."""
    open_GN, live_GN, block_GN = group.open_GN, group.live_GN, group.block_GN - group.block_GN[:, :1]
    size, length = open_GN.shape
    has_live = methods.steps_of(block_GN, live_GN)
    maskings = []
    for _ in range(config.draws):
        block_G1 = np.where(has_live, rng.random(has_live.shape), -1).argmax(axis=1)[:, None]
        inside_GN = live_GN & (block_GN == block_G1)
        within_GN = choose(inside_GN, 1 + np.floor(rng.random(size) * inside_GN.sum(axis=1)), rng)
        earlier_GN = (block_GN < block_G1) & (rng.random((size, length)) < config.prompt_mask_rate)
        maskings.append(Masking(open_GN & (earlier_GN | within_GN | (block_GN > block_G1))))
    return maskings


def loss(scores: Scores, config: Config) -> Tensor:
    now, scored, power = scores.now_BVGN, scores.scored_BVGN, config.bound_power
    count_BG = scores.live_BGN.sum(dim=2)
    lower_BG = (now * even_weights(scored)).sum(dim=3).mean(dim=1)

    rate_BVG1 = scored.sum(dim=3, keepdim=True).clamp(min=1) / count_BG[:, None, :, None].clamp(min=1)
    seen_B1GN = scored.any(dim=1, keepdim=True)
    # Positions that no view scored stay finite, or their NaN gradient would survive a weight of 0.
    exponents = (power * now - rate_BVG1.log()).masked_fill(seen_B1GN & ~scored, -math.inf)
    pooled_BGN = exponents.logsumexp(dim=1) - math.log(now.shape[1])
    upper_BG = (pooled_BGN * even_weights(seen_B1GN[:, 0])).sum(dim=2) / power

    score_BG = torch.where(scores.advantages_BG > 0, lower_BG, lower_BG.lerp(upper_BG, config.bound_share))
    return -(row_weights(scores, config, "tokens") * scores.advantages_BG * score_BG).sum()


OBJECTIVE = methods.Objective(loss, draw, options=Options, has_ratio=False, skips_tied_groups=True)
