"""Group-relative advantages. B groups, G completions a group, N canvas positions."""

from dataclasses import replace

import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.rl.losses import even_weights
from canvasanneal.rl.objective import Config, Objective
from canvasanneal.rl.rollouts import Rollouts

_LEAST_SPREAD = 1e-4  # so that rewards which differ by rounding stay all but tied


def with_advantages(rollouts: Rollouts, objective: Objective, config: Config) -> Rollouts:
    """The round with the objective's advantages, by token and as each completion's mean."""
    given = torch.as_tensor((objective.advantages or default_advantages)(rollouts, config)).detach().float()
    shape, graded_BG1 = rollouts.tokens_BGN.shape, rollouts.rewards_BG.isfinite()[..., None]
    require(
        given.shape in (shape[:2], shape),
        f"the objective's advantages have shape {list(given.shape)}: give {list(shape[:2])} or {list(shape)}",
    )
    by_token = given.cpu().reshape(*shape[:2], -1)
    # A failed reward is NaN, which may have spread through its group.
    is_lost = ~graded_BG1 | (by_token.isnan() & ~graded_BG1.all(dim=1, keepdim=True))
    by_token = by_token.masked_fill(is_lost, 0)
    require(
        by_token.isfinite().all(), "the objective's advantages are not finite: does a tied group divide by 0?"
    )
    mean_BG = by_token[..., 0] if given.ndim == 2 else (by_token * even_weights(rollouts.live_BGN)).sum(dim=2)
    return replace(rollouts, advantages_BG=mean_BG, advantages_BGN=by_token.expand(shape))


def default_advantages(rollouts: Rollouts, config: Config) -> Tensor:
    """Advantages [B, G] of the kind that `objective.advantages` names."""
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
