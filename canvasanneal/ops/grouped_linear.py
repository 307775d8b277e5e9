"""One matrix product an expert. T tokens, S slots, E experts, I inputs, O outputs."""

from typing import Any

import torch
from torch import Tensor

from canvasanneal.ops import autocast
from canvasanneal.ops.reference import grouped_linear as reference
from canvasanneal.ops.registry import (
    check_dtype,
    check_floats,
    check_shapes,
    define,
    empty_as,
    optional_gradient,
)

_forward = define(
    reference.grouped_linear, lambda x, weight, experts: x.new_empty(*experts.shape, weight.shape[1])
)
grouped_linear_backward = define(
    reference.grouped_linear_backward,
    lambda grad, x, weight, experts, wanted: (empty_as(x), optional_gradient(weight, wanted)),
)


def grouped_linear(x: Tensor, weight_EOI: Tensor, experts_TS: Tensor) -> Tensor:
    """y[t, s] = weight[experts[t, s]] · x[t, s], as [T, S, O]. An x of shape [T, I] serves every slot."""
    x, weight_EOI = autocast.lower(x, weight_EOI)
    check_floats("grouped_linear", x, weight_EOI)
    named_x = {"x_TSI" if x.ndim == 3 else "x_TI": x}
    check_shapes("grouped_linear", **named_x, weight_EOI=weight_EOI, experts_TS=experts_TS)
    check_dtype("grouped_linear", torch.int64, experts_TS=experts_TS)
    return _forward(x, weight_EOI, experts_TS)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad_TSO: Tensor) -> tuple:
    wanted = ctx.needs_input_grad[1]
    dx, dweight_EOI = grouped_linear_backward(grad_TSO, *ctx.saved_tensors, wanted)
    return dx, dweight_EOI if wanted else None, None


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
