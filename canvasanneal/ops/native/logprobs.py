"""Launchers for csrc/logprobs.cpp."""

import torch
from torch import Tensor

from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.logits import Logits


def reduce_logits(
    logits_ABC: Tensor, targets_RG: Tensor, first: int, softcap: float, scale_R: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rows, group = targets_RG.shape
    picked_RG = targets_RG.new_empty(rows, group, dtype=torch.float32)
    peak_R, mass_R = picked_RG.new_empty(rows), picked_RG.new_empty(rows)
    chunk = Logits(logits_ABC), targets_RG, group, first, softcap
    call("reduce_logits", *chunk, scale_R, picked_RG, peak_R, mass_R)
    return picked_RG, peak_R, mass_R


def write_logit_gradient(
    logits_ABC: Tensor,
    targets_RG: Tensor,
    first: int,
    softcap: float,
    scale_R: Tensor,
    peak_R: Tensor,
    mass_R: Tensor,
    grad_RG: Tensor,
    out_ABC: Tensor,
) -> None:
    rows = Logits(logits_ABC), targets_RG, targets_RG.shape[1], first, softcap, scale_R
    call("write_logit_gradient", *rows, peak_R, mass_R, grad_RG, out_ABC)
