"""RMSNorm, alone or fused with the residual sum before it. T tokens, D hidden width."""

from typing import Any

import torch
from torch import Tensor

from canvasanneal.ops import autocast
from canvasanneal.ops.reference import norm as reference
from canvasanneal.ops.registry import check_floats, check_shapes, define, empty_as, optional_gradient

_rms_norm = define(reference.rms_norm, empty_as)
_add_rms_norm = define(reference.add_rms_norm, lambda x, *_: (empty_as(x), empty_as(x)))
_backward = define(
    reference.rms_norm_backward,
    lambda grad, grad_sum, x, weight, eps, wanted: (empty_as(x), optional_gradient(weight, wanted)),
)


def rms_norm(x: Tensor, weight_D: Tensor, eps: float) -> Tensor:
    """Normalise the last dimension in fp32, round to the input's dtype, then multiply by the weight."""
    x, weight_D = autocast.widest(x, weight_D)
    check_floats("rms_norm", x, weight_D)
    if x.ndim not in (0, 2):
        return rms_norm(x[None].flatten(0, -2), weight_D, eps).view(x.shape)
    check_shapes("rms_norm", x_TD=x, weight_D=weight_D)
    return _rms_norm(x, weight_D, eps)


def add_rms_norm(
    x_TD: Tensor, residual_TD: Tensor | None, weight_D: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of x + residual, and that sum, which is the next residual."""
    if residual_TD is None:
        return rms_norm(x_TD, weight_D, eps), x_TD
    x_TD, residual_TD, weight_D = autocast.widest(x_TD, residual_TD, weight_D)
    check_shapes("add_rms_norm", x_TD=x_TD, residual_TD=residual_TD, weight_D=weight_D)
    check_floats("add_rms_norm", x_TD, residual_TD, weight_D)
    return _add_rms_norm(x_TD, residual_TD, weight_D, eps)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x_TD, weight_D, ctx.eps = inputs
    ctx.save_for_backward(x_TD, weight_D)


def _gradients(ctx: Any, grad_TD: Tensor) -> tuple:
    wanted = ctx.needs_input_grad[1]
    dx_TD, dweight_D = _backward(grad_TD, None, *ctx.saved_tensors, ctx.eps, wanted)
    return dx_TD, dweight_D if wanted else None, None


def _add_save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    _, _, weight_D, ctx.eps = inputs
    ctx.save_for_backward(output[1], weight_D)


def _add_gradients(ctx: Any, grad_TD: Tensor, grad_sum_TD: Tensor) -> tuple:
    wanted = ctx.needs_input_grad[2]
    dx_TD, dweight_D = _backward(grad_TD, grad_sum_TD, *ctx.saved_tensors, ctx.eps, wanted)
    return dx_TD, dx_TD, dweight_D if wanted else None, None


torch.library.register_autograd(_rms_norm, _gradients, setup_context=_save)
torch.library.register_autograd(_add_rms_norm, _add_gradients, setup_context=_add_save)
