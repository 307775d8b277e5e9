"""Shapes: R = A·B rows, C logits for the tokens from `first` on, G targets a row.

Targets count from the start of the vocabulary. A row whose targets are all negative is ignored.
A row's scale is one over its temperature. z is a logit after the soft cap, of which 0 is none.
"""

import torch
from torch import Tensor


def capped(logits: Tensor, softcap: float) -> Tensor:
    return (logits / softcap).tanh() * softcap if softcap else logits


def reduce_logits(
    logits_ABC: Tensor, targets_RG: Tensor, first: int, softcap: float, scale_R: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' logits (0 outside the chunk), each row's peak, and its mass Σ exp((z − peak)·scale)."""
    logits_RC, columns_RG, inside_RG = _rows(logits_ABC, targets_RG, first, softcap)
    peak_R = logits_RC.amax(1).clamp_min(torch.finfo(torch.float32).min)  # so a chunk of -inf has mass 0
    mass_R = ((logits_RC - peak_R[:, None]) * scale_R[:, None]).exp().sum(1)
    return logits_RC.gather(1, columns_RG).where(inside_RG, 0), peak_R, mass_R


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
    """Σ_g u_g·onehot(y_g) − (Σ_g u_g)·softmax(z·scale), times the cap's slope, rounded once.

    `out` is contiguous and may be the logits.
    """
    logits_RC, columns_RG, inside_RG = _rows(logits_ABC, targets_RG, first, softcap)
    d_logits_RC = ((logits_RC - peak_R[:, None]) * scale_R[:, None]).exp() * (-grad_RG.sum(1) / mass_R)[
        :, None
    ]
    d_logits_RC.scatter_add_(1, columns_RG, grad_RG.where(inside_RG, 0))
    if softcap:
        d_logits_RC *= 1 - (logits_RC / softcap).square()
    out_ABC.copy_(d_logits_RC.view_as(out_ABC))


def _rows(
    logits_ABC: Tensor, targets_RG: Tensor, first: int, softcap: float
) -> tuple[Tensor, Tensor, Tensor]:
    logits_RC = capped(logits_ABC.flatten(0, 1).float(), softcap).where(
        (targets_RG >= 0).any(1, keepdim=True), 0
    )
    columns_RG = (targets_RG - first).clamp(0, logits_RC.shape[1] - 1)
    return logits_RC, columns_RG, columns_RG == targets_RG - first
