"""A dense product. T tokens, I inputs, O outputs, K an adapter's rank."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from canvasanneal.ops import autocast
from canvasanneal.ops.reference import linear as reference
from canvasanneal.ops.registry import check_floats, check_shapes, define, optional_gradient


def _fake_backward(grad_TO: Tensor, x_TI: Tensor | None, weight_OI: Tensor, input_grad: bool) -> tuple:
    dx_TI = grad_TO.new_empty((grad_TO.shape[0], weight_OI.shape[1]) if input_grad else (0,))
    return dx_TI, optional_gradient(weight_OI, x_TI is not None)


def _fake(x_TI: Tensor, weight_OI: Tensor, *_: Any) -> Tensor:
    return x_TI.new_empty(x_TI.shape[0], weight_OI.shape[0])


_forward = define(reference.linear, _fake, triton=False)
_updated = define(reference.updated_linear, _fake, triton=False)
linear_backward = define(reference.linear_backward, _fake_backward, triton=False)


class Update(NamedTuple):
    """An adapter's part of a product: scale · low · bᵀ, where low is x · aᵀ."""

    low_TK: Tensor
    b_OK: Tensor
    scale: float


def linear(
    x_TI: Tensor, weight_OI: Tensor, bias: Tensor | None = None, update: Update | None = None
) -> Tensor:
    """x · weightᵀ + bias + update: cuBLAS on a GPU, the back end's own product on a CPU."""
    x_TI, weight_OI, bias = autocast.lower(x_TI, weight_OI, bias)
    check_shapes("linear", x_TI=x_TI, weight_OI=weight_OI, bias_O=bias)
    check_floats("linear", x_TI, weight_OI, bias)
    if update is None:
        return (_forward if x_TI.is_cpu else reference.linear)(x_TI, weight_OI, bias)
    update = Update(*autocast.lower(*update))
    check_update("linear", x_TI, weight_OI, update)
    return (_updated if x_TI.is_cpu else reference.updated_linear)(x_TI, weight_OI, bias, *update)


def check_update(op: str, x_TI: Tensor, weight_OP: Tensor, update: Update) -> None:
    low_TK, b_OK, _ = update
    check_shapes(op, x_TI=x_TI, weight_OP=weight_OP, low_TK=low_TK, b_OK=b_OK)
    check_floats(op, x_TI, low_TK, b_OK)


def update_gradients(grad_TO: Tensor, update: Update, need_low: bool, need_b: bool) -> tuple:
    if not (need_low or need_b):
        return None, None, None
    dlow_TK, db_OK = linear_backward(grad_TO, update.low_TK if need_b else None, update.b_OK, need_low)
    return dlow_TK * update.scale if need_low else None, db_OK * update.scale if need_b else None, None


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x_TI, weight_OI, _, *update = inputs
    ctx.scale = update.pop() if update else None
    ctx.save_for_backward(x_TI if ctx.needs_input_grad[1] else None, weight_OI, *update)


def _gradients(ctx: Any, grad_TO: Tensor) -> tuple:
    need_x, need_weight, need_bias, *needs = ctx.needs_input_grad
    x_TI, weight_OI, *factors = ctx.saved_tensors
    dx_TI, dweight_OI = linear_backward(grad_TO, x_TI, weight_OI, need_x)
    return (
        dx_TI if need_x else None,
        dweight_OI if need_weight else None,
        grad_TO.sum(0) if need_bias else None,
        *(update_gradients(grad_TO, Update._make([*factors, ctx.scale]), *needs[:2]) if factors else ()),
    )


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
torch.library.register_autograd(_updated, _gradients, setup_context=_save)
