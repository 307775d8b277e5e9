"""Group-relative advantages. B groups, G completions a group."""

import torch
from torch import Tensor

from canvasanneal.rl.config import ObjectiveConfig
from canvasanneal.rl.rollouts import Rollouts

_LEAST_SPREAD = 1e-4  # so that rewards which differ by rounding stay all but tied


def round_advantages(rollouts: Rollouts, config: ObjectiveConfig) -> Tensor:
    """[B, G], of the kind that the settings name."""
    if config.advantages == "maxrl":
        return maxrl_advantages(rollouts.verdicts_BG.where(rollouts.rewards_BG.isfinite(), torch.nan))
    return group_advantages(rollouts.rewards_BG, config.scale_advantages)


def group_advantages(rewards_BG: Tensor, scaled: bool = False) -> Tensor:
    """Eq. 4: each reward less its group's mean; if `scaled`, over the group's standard deviation.

    A reward that could not be computed is NaN: it stays out of the mean and gets no advantage.
    """
    rewards_BG = rewards_BG.double()
    # The mean of equal floats need not equal them, and a tied group must come out as exactly zero.
    varies_B1 = (rewards_BG > rewards_BG.nan_to_num(torch.inf).amin(dim=-1, keepdim=True)).any(
        dim=-1, keepdim=True
    )
    centred_BG = rewards_BG - rewards_BG.nanmean(dim=-1, keepdim=True)
    if scaled:
        others_B1 = rewards_BG.isfinite().sum(dim=-1, keepdim=True) - 1
        centred_BG /= (centred_BG.square().nansum(dim=-1, keepdim=True) / others_B1).sqrt() + _LEAST_SPREAD
    return torch.where(rewards_BG.isfinite() & varies_B1, centred_BG, 0.0).float()


def maxrl_advantages(verdicts_BG: Tensor) -> Tensor:
    """MaxRL (Tajwar et al., 2026): (r − mean) / mean, for verdicts of 1, 0 or NaN where there is none.

    It follows the gradient of the pass rate's logarithm, so hard problems are not given up for easy ones.
    """
    rate_B1 = verdicts_BG.float().nanmean(dim=-1, keepdim=True)
    return group_advantages(verdicts_BG) / rate_B1.where(rate_B1 > 0, 1.0)
