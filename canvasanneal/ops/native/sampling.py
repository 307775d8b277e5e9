"""Launchers for csrc/sampling.cpp."""

import torch
from torch import Tensor

from canvasanneal.kernels.constants import REMASKINGS
from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.logits import Logits


def draw(
    logits_ABV: Tensor,
    keys_R: Tensor,
    temperature_R: Tensor,
    top_p_R: Tensor,
    top_k_R: Tensor,
    active_R: Tensor,
    mask_id: int,
    remasking: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    score_R, logprob_R, entropy_R = (torch.empty_like(temperature_R) for _ in range(3))
    results = torch.empty_like(keys_R), score_R, logprob_R, entropy_R
    per_row = keys_R, temperature_R, top_p_R, top_k_R, active_R
    call("draw", Logits(logits_ABV), *per_row, mask_id, REMASKINGS.index(remasking), *results)
    return results


def commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    score_BL: Tensor,
    k_B: Tensor,
    mask_id: int,
    log_threshold: float | None,
    log_editing: float,
) -> Tensor:
    new_BL = tokens_BL.clone()
    threshold = log_threshold is not None, log_threshold or 0.0
    call("commit", new_BL, drawn_BL, score_BL, k_B, *new_BL.shape, mask_id, *threshold, log_editing)
    return new_BL
