"""SwiGLU. T tokens, F inner width."""

from typing import Any

import torch
from torch import Tensor

from canvasanneal.ops import autocast
from canvasanneal.ops.reference import swiglu as reference
from canvasanneal.ops.registry import check_floats, check_shapes, define, empty_as

_forward = define(reference.swiglu, empty_as)
swiglu_backward = define(reference.swiglu_backward, lambda grad, *_: (empty_as(grad), empty_as(grad)))


def swiglu(gate_TF: Tensor, up_TF: Tensor, *, gelu: bool = False) -> Tensor:
    """silu(gate) · up in fp32, rounded once. The two may be halves of one fused product.

    With `gelu` it is GeGLU, which has the tanh GELU in place of SiLU.
    """
    gate_TF, up_TF = autocast.widest(gate_TF, up_TF)
    check_shapes("swiglu", gate_TF=gate_TF, up_TF=up_TF)
    check_floats("swiglu", gate_TF, up_TF)
    return _forward(gate_TF, up_TF, gelu)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *halves, ctx.gelu = inputs
    ctx.save_for_backward(*halves)


def _gradients(ctx: Any, grad_TF: Tensor) -> tuple:
    return *swiglu_backward(grad_TF, *ctx.saved_tensors, ctx.gelu), None


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
