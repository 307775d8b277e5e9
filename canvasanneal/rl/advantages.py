"""Group-relative advantages (Eq. 4)."""

import torch
from torch import Tensor

_LEAST_SPREAD = 1e-4  # so that rewards which differ by rounding stay all but tied


def group_advantages(rewards_BG: Tensor, scaled: bool = False) -> Tensor:
    """Each reward less its group's mean; if `scaled`, over the group's standard deviation.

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
