"""A layer of SwiGLU experts. T tokens, S slots, E experts, D hidden width, F expert width, G = 2F."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops import autocast
from canvasanneal.ops.backends import backend_for
from canvasanneal.ops.reference import moe as reference
from canvasanneal.ops.registry import (
    check_dtype,
    check_floats,
    check_shapes,
    define,
    empty_as,
    optional_gradient,
)


def _fake_saving(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, experts: Tensor, _: bool
) -> tuple:
    return empty_as(x), x.new_empty(experts.numel(), gate_up.shape[1])


def _fake_backward(
    grad: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, *rest: Any
) -> tuple:
    wanted = rest[-2]
    return empty_as(x), optional_gradient(gate_up, wanted), optional_gradient(down, wanted), empty_as(weights)


_forward = define(reference.moe, empty_as)
_saving = define(reference.moe_saving, _fake_saving)
_slots = define(reference.moe_slots, lambda x, _, __, experts, gelu: x.new_empty(*experts.shape, x.shape[1]))
moe_backward = define(reference.moe_backward, _fake_backward)


class Slots(NamedTuple):
    """A layer's output before its last sum: Σ_s weights[t, s] · y[t, s], plus the shared experts' part."""

    y_TSD: Tensor
    weights_TS: Tensor
    shared_TD: Tensor | None = None


def moe(
    x_TD: Tensor,
    gate_up_EGD: Tensor,
    down_EDF: Tensor,
    weights_TS: Tensor,
    experts_TS: Tensor,
    *,
    gelu: bool = False,
) -> Tensor:
    """y[t] = Σ_s weights[t, s] · down[e] · swiglu(gate_up[e] · x[t]), where e = experts[t, s] is in [0, E).

    An expert's gate rows come before its up rows. Weights and experts are as `route` returns them.
    `gelu` is as in `swiglu`.
    """
    x_TD, gate_up_EGD, down_EDF = autocast.lower(x_TD, gate_up_EGD, down_EDF)
    (weights_TS,) = autocast.fp32(weights_TS)
    check_moe(x_TD, gate_up_EGD, down_EDF, weights_TS, experts_TS)
    floats = x_TD, gate_up_EGD, down_EDF, weights_TS
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in floats):
        return _saving(*floats, experts_TS, gelu)[0]
    return _forward(*floats, experts_TS, gelu)


def leaves_slots(x: Tensor) -> bool:
    """A GPU's rollouts save a pass by it. The C++ kernel sums from a buffer that it keeps between calls."""
    return not torch.is_grad_enabled() and backend_for(x.device) == "triton"


def moe_before_norm(
    x_TD: Tensor,
    gate_up_EGD: Tensor,
    down_EDF: Tensor,
    weights_TS: Tensor,
    experts_TS: Tensor,
    gelu: bool = False,
) -> Tensor | Slots:
    """`moe`, which may leave its last sum to `fused_rms_norm`."""
    if not leaves_slots(x_TD):
        return moe(x_TD, gate_up_EGD, down_EDF, weights_TS, experts_TS, gelu=gelu)
    x_TD, gate_up_EGD, down_EDF = autocast.lower(x_TD, gate_up_EGD, down_EDF)
    check_moe(x_TD, gate_up_EGD, down_EDF, weights_TS, experts_TS)
    return Slots(_slots(x_TD, gate_up_EGD, down_EDF, experts_TS, gelu), weights_TS)


def check_moe(
    x_TD: Tensor, gate_up_EGD: Tensor, down_EDF: Tensor, weights_TS: Tensor, experts_TS: Tensor
) -> None:
    sizes = check_shapes(
        "moe",
        x_TD=x_TD,
        gate_up_EGD=gate_up_EGD,
        down_EDF=down_EDF,
        weights_TS=weights_TS,
        experts_TS=experts_TS,
    )
    check_floats("moe", x_TD, gate_up_EGD, down_EDF)
    check_dtype("moe", torch.float32, weights_TS=weights_TS)
    check_dtype("moe", torch.int64, experts_TS=experts_TS)
    if sizes["G"] != 2 * sizes["F"]:
        raise InputError(
            f"moe: experts of width {sizes['F']} need twice that many gate_up rows, not {sizes['G']}"
        )


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a gradient as large as the saved rows with zeros
    *tensors, ctx.gelu = inputs
    ctx.save_for_backward(*tensors, output[1])


def _gradients(ctx: Any, grad_TD: Tensor | None, _: Tensor | None) -> tuple:
    if grad_TD is None:
        return (None,) * 6
    needed = ctx.needs_input_grad
    grads = moe_backward(grad_TD, *ctx.saved_tensors, needed[1] or needed[2], ctx.gelu)
    return *(grad if need else None for grad, need in zip(grads, needed, strict=False)), None, None


torch.library.register_autograd(_saving, _gradients, setup_context=_save)
