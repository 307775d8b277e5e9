"""Launchers for csrc/sampling.cpp."""

import torch
from torch import Tensor

from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.logits import Logits


def draw(
    logits_ABV: Tensor, keys_R: Tensor, temperature_R: Tensor, active_R: Tensor, mask_id: int
) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(keys_R), torch.empty_like(temperature_R), torch.empty_like(temperature_R)
    call("draw", Logits(logits_ABV), keys_R, temperature_R, active_R, mask_id, *results)
    return results


def commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    log_confidence_BL: Tensor,
    k_B: Tensor,
    mask_id: int,
    log_threshold: float | None,
) -> Tensor:
    new_BL = tokens_BL.clone()
    threshold = log_threshold is not None, log_threshold or 0.0
    call("commit", new_BL, drawn_BL, log_confidence_BL, k_B, *new_BL.shape, mask_id, *threshold)
    return new_BL
