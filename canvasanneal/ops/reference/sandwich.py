"""The norms between two parts of a layer that norms each part's output as well as its input.

T tokens, S slots, D hidden width, W weights. A reader is one of the norms of the new residual stream.
"""

import torch
from torch import Tensor

from canvasanneal.ops.reference.grouped_linear import sum_slots
from canvasanneal.ops.reference.norm import normalize, rms_norm
from canvasanneal.ops.reference.quantize import quantize


def sandwich_norm(
    y: Tensor,
    weights_TS: Tensor | None,
    branches: list[Tensor],
    post_D: Tensor,
    residual_TD: Tensor,
    gain_T: Tensor | None,
    readers: list[Tensor],
    eps: float,
    quantizes: int,
) -> list[Tensor]:
    """The new stream, each reader's norm of it, then the values and scales of the first `quantizes` of those.

    y is [T, D], or weighted [T, S, D]. `branches` is empty, or y's weight, a second branch and its weight.
    """
    y_TD = y if weights_TS is None else sum_slots(y, weights_TS)
    if branches:
        y_TD = rms_norm(y_TD, branches[0], eps) + rms_norm(branches[1], branches[2], eps)
    stream_TD = rms_norm(y_TD, post_D, eps).add_(residual_TD)
    if gain_T is not None:
        stream_TD = (stream_TD * gain_T[:, None]).to(y.dtype)
    outs = [rms_norm(stream_TD, weight_D, eps) for weight_D in readers]
    return [stream_TD, *outs, *(part for out_TD in outs[:quantizes] for part in quantize(out_TD))]


def sandwich_norm_backward(
    grad_TD: Tensor,
    reader_grads: list[Tensor],
    y_TD: Tensor,
    post_D: Tensor,
    stream_TD: Tensor,
    gain_T: Tensor | None,
    readers: list[Tensor],
    eps: float,
    weight_grad: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of y, of the residual, and [W, D] of `post_D` and the readers' weights, or no rows."""
    (unit_TD, scale_T1), (y_unit_TD, y_scale_T1) = normalize(stream_TD, eps), normalize(y_TD, eps)
    pulls = [grad.float() * weight_D for grad, weight_D in zip(reader_grads, readers, strict=True)]
    dresidual_TD = _through_norm(torch.stack(pulls).sum(0), unit_TD, scale_T1) + grad_TD
    if gain_T is not None:
        dresidual_TD *= gain_T[:, None]
    dy_TD = _through_norm(dresidual_TD * post_D, y_unit_TD, y_scale_T1)
    terms = dresidual_TD * y_unit_TD, *(grad * unit_TD for grad in reader_grads)
    dweights_WD = torch.stack([term.sum(0) for term in terms])[: None if weight_grad else 0]
    dy_TD, dresidual_TD, dweights_WD = (x.to(y_TD.dtype) for x in (dy_TD, dresidual_TD, dweights_WD))
    return dy_TD.contiguous(), dresidual_TD.contiguous(), dweights_WD


def _through_norm(grad_TD: Tensor, unit_TD: Tensor, scale_T1: Tensor) -> Tensor:
    return (grad_TD - unit_TD * (grad_TD * unit_TD).mean(1, keepdim=True)) * scale_T1
