"""RMSNorm. T tokens, S slots, D hidden width."""

import torch
from torch import Tensor

from canvasanneal.ops.reference.grouped_linear import sum_slots
from canvasanneal.ops.reference.quantize import quantize


def normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x over its root mean square along the last dimension, and that factor, both in fp32."""
    x = x.float()
    scale = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return x * scale, scale


def rms_norm(x_TD: Tensor, weight_D: Tensor, eps: float) -> Tensor:
    # Rounded before the weight is applied, as in the published models.
    return normalize(x_TD, eps)[0].to(x_TD.dtype).mul_(weight_D).contiguous()


def add_rms_norm(x_TD: Tensor, residual_TD: Tensor, weight_D: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    sum_TD = (x_TD + residual_TD).contiguous()
    return rms_norm(sum_TD, weight_D, eps), sum_TD


def fused_rms_norm(
    x: Tensor,
    weights_TS: Tensor | None,
    shared_TD: Tensor | None,
    residual_TD: Tensor,
    weight_D: Tensor,
    eps: float,
    quantizes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`add_rms_norm` of x, [T, D] or weighted [T, S, D], plus `shared_TD`; then `quantize`, or no rows."""
    x_TD = x if weights_TS is None else sum_slots(x, weights_TS)
    out_TD, sum_TD = add_rms_norm(x_TD if shared_TD is None else x_TD + shared_TD, residual_TD, weight_D, eps)
    return out_TD, sum_TD, *quantize(out_TD if quantizes else out_TD[:0])


def rms_norm_backward(
    grad_TD: Tensor, grad_sum_TD: Tensor | None, x_TD: Tensor, weight_D: Tensor, eps: float, weight_grad: bool
) -> tuple[Tensor, Tensor]:
    """Gradients of the normalised input (plus `grad_sum_TD`, which bypassed the norm) and of the weight."""
    unit_TD, scale_T1 = normalize(x_TD, eps)
    product_TD = grad_TD * unit_TD
    dweight_D = product_TD.sum(0) if weight_grad else product_TD.new_empty(0)
    along_T1 = (product_TD @ weight_D.float())[:, None] / x_TD.shape[1]
    dx_TD = torch.mul(grad_TD, weight_D.float()).addcmul_(unit_TD, along_T1, value=-1).mul_(scale_T1)
    if grad_sum_TD is not None:
        dx_TD += grad_sum_TD
    return dx_TD.to(x_TD.dtype).contiguous(), dweight_D.to(weight_D.dtype)
