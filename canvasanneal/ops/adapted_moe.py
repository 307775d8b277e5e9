"""A layer of SwiGLU experts with LoRA, in floats or in int8, for the models' own use.

Sampler and learner run the same forward kernels. T tokens, S slots, R = T·S rows sorted by expert, E experts,
D hidden width, F expert width, G = 2F, K an adapter's rank, L = 2K, I inputs, O outputs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops import autocast
from canvasanneal.ops.grouped_linear import grouped_linear, grouped_linear_backward
from canvasanneal.ops.int8 import moe_operands
from canvasanneal.ops.moe import Slots, check_moe, leaves_slots
from canvasanneal.ops.quantize import Quantized, dequantize
from canvasanneal.ops.reference import adapted_moe as reference
from canvasanneal.ops.registry import check_floats, check_shapes, define
from canvasanneal.ops.swiglu import swiglu, swiglu_backward


class Adapted(NamedTuple):
    """A stack of weights [E, O, I], and the factors of their updates if they have any.

    For gate and up together, a is [E, 2K, I] and b is [E, O, K], each with the gate's rows first.
    """

    weight: Tensor | Quantized
    a: Tensor | None = None
    b: Tensor | None = None


def _fake(x_TD: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, weights_TS, experts_TS, _, _, saves, _ = rest
    y = x_TD.new_empty((*experts_TS.shape, x_TD.shape[1]) if weights_TS is None else x_TD.shape)
    return y, x_TD.new_empty(experts_TS.numel() if saves else 0, gate_up.shape[1])


_forward = define(reference.adapted_moe, _fake)


def adapted_moe_before_norm(
    x_TD: Tensor,
    gate_up: Adapted,
    down: Adapted,
    scale: float,
    weights_TS: Tensor,
    experts_TS: Tensor,
    quantized: Quantized | None = None,
    gelu: bool = False,
) -> Tensor | Slots:
    """`moe` or `int8_moe` with scale · b · a · x added to each product. It may leave its last sum."""
    x_TD, *lowered = autocast.lower(x_TD, *gate_up, *down)
    gate_up, down = Adapted(*lowered[:3]), Adapted(*lowered[3:])
    first, second, int8 = gate_up.weight, down.weight, []
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        _, values_TP, scales_T, *_ = moe_operands(x_TD, first, second, weights_TS, experts_TS, quantized)
        int8 = [values_TP, scales_T, first.scales, second.scales]
        first, second = first.values, second.values
    else:
        assert isinstance(first, Tensor) and isinstance(second, Tensor)
        check_moe(x_TD, first, second, weights_TS, experts_TS)
    _check_factors(x_TD, first, gate_up, down)
    layer = x_TD, first, gate_up.a, gate_up.b, second, down.a, down.b
    if leaves_slots(x_TD):
        return Slots(_forward(*layer, None, experts_TS, int8, scale, False, gelu)[0], weights_TS)
    return _forward(*layer, weights_TS, experts_TS, int8, scale, torch.is_grad_enabled(), gelu)[0]


def _check_factors(x_TD: Tensor, gate_up_EGP: Tensor, gate_up: Adapted, down: Adapted) -> None:
    op = "adapted_moe"
    factors = {"a_ELD": gate_up.a, "b_EGK": gate_up.b, "down_a_EKF": down.a, "down_b_EDK": down.b}
    sizes = check_shapes(op, x_TD=x_TD, gate_up_EGP=gate_up_EGP, **factors)
    check_floats(op, x_TD, *factors.values())
    if gate_up.a is not None and sizes["L"] != 2 * sizes["K"]:
        raise InputError(
            f"{op}: gate and up of rank {sizes['K']} need twice that many rows, not {sizes['L']}"
        )
    if down.a is not None and sizes["G"] != 2 * sizes["F"]:
        raise InputError(f"{op}: down's a takes {sizes['F']} inputs, but an expert has {sizes['G'] // 2}")


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, int8, ctx.scale, _, ctx.gelu = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *tensors, *int8[2:])


def _gradients(ctx: Any, grad_TD: Tensor | None, _: Tensor | None) -> tuple:
    saved_RG, x_TD, gate_up, a, b, down, down_a, down_b, weights_TS, experts_TS, *scales = ctx.saved_tensors
    needed = ctx.needs_input_grad
    rest = None, [None] * (4 if scales else 0), None, None, None
    if grad_TD is None:
        return *[None] * 8, *rest
    if scales:  # gradients pass straight through the rounding
        gate_up = dequantize(Quantized(gate_up, scales[0]), x_TD.shape[1], x_TD.dtype)
        down = dequantize(Quantized(down, scales[1]), saved_RG.shape[1] // 2, x_TD.dtype)
    slots_R, by_slot = experts_TS.flatten().argsort(stable=True), experts_TS.shape
    gate, up = torch.empty_like(saved_RG).index_copy_(0, slots_R, saved_RG).chunk(2, 1)
    active_TSF, weights_TS1 = swiglu(gate, up, gelu=ctx.gelu).unflatten(0, by_slot), weights_TS[..., None]
    # The routing weights are moved before the down product, so that its outputs need not be kept.
    pulled_TSF, *ddown = _product_gradients(
        grad_TD[:, None].expand(*by_slot, -1).contiguous(), (active_TSF * weights_TS1).to(x_TD.dtype),
        down, down_a, down_b, ctx.scale, experts_TS, needed[4],
    )  # fmt: skip
    dweights_TS = active_TSF.mul_(pulled_TSF).sum(2, dtype=torch.float32)
    dsaved_RG = torch.cat(swiglu_backward(pulled_TSF.mul_(weights_TS1).flatten(0, 1), gate, up, ctx.gelu), 1)
    del gate, up, active_TSF, pulled_TSF, down  # the peak of memory comes next
    dx_TD, *dgate_up = _product_gradients(
        dsaved_RG.unflatten(0, by_slot), x_TD, gate_up, a, b, ctx.scale, experts_TS, needed[1]
    )
    return dx_TD, *dgate_up, *ddown, dweights_TS, *rest


def _product_gradients(
    grad_TSO: Tensor,
    x: Tensor,
    weight_EOI: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    scale: float,
    experts_TS: Tensor,
    weight_grad: bool,
) -> tuple:
    """Gradients of x, the weight, a and b. x · aᵀ is narrow, and so is computed again."""
    dx, dweight_EOI = grouped_linear_backward(grad_TSO, x, weight_EOI, experts_TS, weight_grad)
    dweight_EOI = dweight_EOI if weight_grad else None
    if a is None or b is None:
        return dx, dweight_EOI, None, None
    with autocast.disabled(x):
        lows = grouped_linear(x, a, experts_TS).split(b.shape[2], 2)
    parts = zip(grad_TSO.chunk(len(lows), 2), lows, b.chunk(len(lows), 1), strict=True)
    dlows, dbs = zip(*(grouped_linear_backward(*part, experts_TS, True) for part in parts), strict=True)
    through_a, da = grouped_linear_backward(torch.cat(dlows, 2).mul_(scale), x, a, experts_TS, True)
    return dx.add_(through_a), dweight_EOI, da, torch.cat(dbs, 1).mul_(scale)


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
