"""A dense product. T tokens, I inputs, O outputs, K an adapter's rank, L = K for each part of the outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops import autocast
from canvasanneal.ops.reference import linear as reference
from canvasanneal.ops.registry import check_floats, check_shapes, define, optional_gradient

_MOST_PARTS = 3


def _fake_backward(grad_TO: Tensor, x_TI: Tensor | None, weight_OI: Tensor, input_grad: bool) -> tuple:
    dx_TI = grad_TO.new_empty((grad_TO.shape[0], weight_OI.shape[1]) if input_grad else (0,))
    return dx_TI, optional_gradient(weight_OI, x_TI is not None)


def _fake(x_TI: Tensor, weight_OI: Tensor, *_: Any) -> Tensor:
    return x_TI.new_empty(x_TI.shape[0], weight_OI.shape[0])


_forward = define(reference.linear, _fake, triton=False)
_updated = define(reference.updated_linear, _fake)
_fp32 = define(reference.fp32_linear, lambda x, weight: _fake(x, weight).float())
linear_backward = define(reference.linear_backward, _fake_backward, triton=False)


class Update(NamedTuple):
    """An adapter's part of a product: scale · low · bᵀ, where low is x · aᵀ."""

    low_TK: Tensor
    b_OK: Tensor
    scale: float
    widths: Sequence[int] = ()
    """The outputs of up to three projections that share the product, such as q, k and v.

    Their rows of a are stacked as those of b are, so low has K columns for each in turn.
    """


def linear(
    x_TI: Tensor, weight_OI: Tensor, bias: Tensor | None = None, update: Update | None = None
) -> Tensor:
    """x · weightᵀ + bias + update: cuBLAS on a GPU, the back end's own product on a CPU."""
    x_TI, weight_OI, bias = autocast.lower(x_TI, weight_OI, bias)
    check_shapes("linear", x_TI=x_TI, weight_OI=weight_OI, bias_O=bias)
    check_floats("linear", x_TI, weight_OI, bias)
    if update is None:
        return (_forward if x_TI.is_cpu else reference.linear)(x_TI, weight_OI, bias)
    return _updated(x_TI, weight_OI, bias, *checked_update("linear", x_TI, weight_OI, update))


def fp32_linear(x_TI: Tensor, weight_OI: Tensor) -> Tensor:
    """x · weightᵀ, with its fp32 sums left unrounded, as a router needs them.

    A product of two half-precision values is exact in fp32, so tensor cores serve as well as fp32 operands.
    """
    x_TI, weight_OI = autocast.widest(x_TI, weight_OI)
    if x_TI.dtype == torch.float32:
        with autocast.disabled(x_TI):
            return linear(x_TI, weight_OI)
    check_shapes("fp32_linear", x_TI=x_TI, weight_OI=weight_OI)
    check_floats("fp32_linear", x_TI, weight_OI)
    return _fp32(x_TI, weight_OI)


def checked_update(op: str, x_TI: Tensor, weight_OP: Tensor, update: Update) -> Update:
    """The update, with its widths spelt out."""
    low_TL, b_OK, scale, widths = autocast.lower(*update)
    sizes = check_shapes(op, x_TI=x_TI, weight_OP=weight_OP, low_TL=low_TL, b_OK=b_OK)
    check_floats(op, x_TI, low_TL, b_OK)
    if widths and (len(widths) > _MOST_PARTS or min(widths) < 1 or sum(widths) != sizes["O"]):
        raise InputError(f"{op}: widths {widths} are not up to {_MOST_PARTS} parts of {sizes['O']} outputs")
    widths = list(widths) or [sizes["O"]]
    if sizes["L"] != (needed := len(widths) * sizes["K"]):
        raise InputError(f"{op}: b_OK has shape {tuple(b_OK.shape)}, so low needs {needed} columns")
    return Update(low_TL, b_OK, float(scale), widths)


def update_gradients(grad_TO: Tensor, update: Update, need_low: bool, need_b: bool) -> tuple:
    """A gradient, or None, for each field of the update."""
    if not (need_low or need_b):
        return None, None, None, None
    low_TL, b_OK, scale, widths = update
    parts = zip(
        grad_TO.split(widths, 1), low_TL.tensor_split(len(widths), 1), b_OK.split(widths), strict=True
    )
    dlows, dbs = zip(
        *(linear_backward(grad, low if need_b else None, b, need_low) for grad, low, b in parts), strict=True
    )

    def joined(grads: tuple[Tensor, ...], dim: int) -> Tensor:
        return (torch.cat(grads, dim) if len(grads) > 1 else grads[0]) * scale

    return joined(dlows, 1) if need_low else None, joined(dbs, 0) if need_b else None, None, None


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x_TI, weight_OI, *rest = inputs
    ctx.settings = rest[3:]
    ctx.save_for_backward(x_TI if ctx.needs_input_grad[1] else None, weight_OI, *rest[1:3])


def _gradients(ctx: Any, grad_TO: Tensor) -> tuple:
    need_x, need_weight, *needs = ctx.needs_input_grad
    x_TI, weight_OI, *factors = ctx.saved_tensors
    dx_TI, dweight_OI = linear_backward(grad_TO.to(weight_OI.dtype), x_TI, weight_OI, need_x)
    grads = [dx_TI if need_x else None, dweight_OI if need_weight else None]
    if needs:
        grads.append(grad_TO.sum(0) if needs[0] else None)
    if factors:
        grads += update_gradients(grad_TO, Update(*factors, *ctx.settings), *needs[1:3])
    return tuple(grads)


for _op in _forward, _updated, _fp32:
    torch.library.register_autograd(_op, _gradients, setup_context=_save)
