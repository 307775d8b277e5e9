"""wd1: one-step log-likelihoods, weighted by softmaxes of the advantages within each group."""

import torch
from torch import Tensor

from canvasanneal.methods import Config, Objective, Scores


def loss(scores: Scores, config: Config) -> Tensor:
    def among_graded(values_BG: Tensor) -> Tensor:
        return values_BG.masked_fill(~scores.graded_BG, torch.finfo(values_BG.dtype).min).softmax(dim=1)

    advantages_BG = scores.advantages_BG
    weights_BG = among_graded(-advantages_BG) - among_graded(advantages_BG)
    groups = scores.total_rows / advantages_BG.shape[1]
    return (weights_BG * scores.now_BVGN.sum(dim=(1, 3))).sum() / groups


OBJECTIVE = Objective(loss, has_ratio=False, skips_tied_groups=True)
