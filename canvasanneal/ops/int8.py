"""`linear`, `grouped_linear` and `moe` on frozen weights from `quantize`, with their sums taken in int32.

Each quantises its input, unless the op before has made that `quantized` form. Gradients pass straight through
the rounding: they are those of the float op, on weights that are dequantised for the moment.

T tokens, S slots, E experts, I inputs, O outputs, K an adapter's rank, D hidden width, G twice an expert's.
"""

from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops import autocast
from canvasanneal.ops.grouped_linear import grouped_linear_backward
from canvasanneal.ops.linear import Update, checked_update, linear_backward, update_gradients
from canvasanneal.ops.moe import Slots, leaves_slots, moe_backward
from canvasanneal.ops.quantize import Quantized, check_quantized, dequantize, quantize
from canvasanneal.ops.reference import int8 as reference
from canvasanneal.ops.registry import check_dtype, check_floats, check_shapes, define, empty_as

_MOST_INPUTS = 2**17  # so many products of two int8 values still fit in int32

_linear = define(
    reference.int8_linear, lambda x, _, __, weight, *rest: x.new_empty(x.shape[0], weight.shape[0])
)
_grouped = define(
    reference.int8_grouped_linear,
    lambda x, _, __, weight, *rest: x.new_empty(*rest[-1].shape, weight.shape[1]),
)
_moe = define(reference.int8_moe, empty_as)
_moe_slots = define(reference.int8_moe_slots, lambda x, *rest: x.new_empty(*rest[-2].shape, x.shape[1]))
_moe_saving = define(
    reference.int8_moe_saving,
    lambda x, _, __, gate_up, *rest: (empty_as(x), x.new_empty(rest[-2].numel(), gate_up.shape[1])),
)


def int8_linear(
    x_TI: Tensor,
    weight: Quantized,
    bias: Tensor | None = None,
    update: Update | None = None,
    quantized: Quantized | None = None,
) -> Tensor:
    """`linear`, for a weight that was [O, I]."""
    op = "int8_linear"
    x_TI, bias = autocast.lower(x_TI, bias)
    operands = _operands(op, x_TI, quantized, "weight", weight)
    check_shapes(op, x_TI=x_TI, weight_OP=weight.values, bias_O=bias)
    check_floats(op, x_TI, bias)
    if update is None:
        return _linear(*operands, bias, None, None, 0.0, [])
    return _linear(*operands, bias, *checked_update(op, x_TI, weight.values, update))


def int8_grouped_linear(
    x: Tensor, weight: Quantized, experts_TS: Tensor, quantized: Quantized | None = None
) -> Tensor:
    """`grouped_linear`, for a weight that was [E, O, I]."""
    op = "int8_grouped_linear"
    (x,) = autocast.lower(x)
    operands = _operands(op, x, quantized, "weight", weight)
    check_shapes(
        op, **{"x_TSI" if x.ndim == 3 else "x_TI": x}, weight_EOP=weight.values, experts_TS=experts_TS
    )
    check_dtype(op, torch.int64, experts_TS=experts_TS)
    return _grouped(*operands, experts_TS)


def int8_moe(
    x_TD: Tensor,
    gate_up: Quantized,
    down: Quantized,
    weights_TS: Tensor,
    experts_TS: Tensor,
    quantized: Quantized | None = None,
    *,
    gelu: bool = False,
) -> Tensor:
    """`moe`, for weights that were [E, 2F, D] and [E, D, F]. Each slot's SwiGLU values are quantised too."""
    (x_TD,) = autocast.lower(x_TD)
    (weights_TS,) = autocast.fp32(weights_TS)
    operands = moe_operands(x_TD, gate_up, down, weights_TS, experts_TS, quantized)
    if torch.is_grad_enabled() and (x_TD.requires_grad or weights_TS.requires_grad):
        return _moe_saving(*operands, weights_TS, experts_TS, gelu)[0]
    return _moe(*operands, weights_TS, experts_TS, gelu)


def int8_moe_before_norm(
    x_TD: Tensor,
    gate_up: Quantized,
    down: Quantized,
    weights_TS: Tensor,
    experts_TS: Tensor,
    quantized: Quantized | None,
    gelu: bool = False,
) -> Tensor | Slots:
    """`int8_moe`, which may leave its last sum to `fused_rms_norm`."""
    (x_TD,) = autocast.lower(x_TD)
    arguments = x_TD, gate_up, down, weights_TS, experts_TS, quantized
    if leaves_slots(x_TD):
        return Slots(_moe_slots(*moe_operands(*arguments), experts_TS, gelu), weights_TS)
    return int8_moe(*arguments, gelu=gelu)


def _operands(op: str, x: Tensor, quantized: Quantized | None, name: str, weight: Quantized) -> tuple:
    """What every one of these ops takes first."""
    check_floats(op, x)
    if x.ndim < 2 or x.shape[-1] > _MOST_INPUTS:
        raise InputError(f"{op}: x has shape {tuple(x.shape)}, not rows of at most {_MOST_INPUTS} values")
    check_quantized(op, name, weight, x.shape[-1])
    if quantized is None:
        return x, *quantize(x), *weight
    check_quantized(op, "quantized", quantized, x.shape[-1])
    if quantized.scales.shape != x.shape[:-1] or quantized.scales.device != x.device:
        raise InputError(f"{op}: quantized must be made from x, which is {tuple(x.shape)} on {x.device}")
    return x, *quantized, *weight


def moe_operands(
    x_TD: Tensor,
    gate_up: Quantized,
    down: Quantized,
    weights_TS: Tensor,
    experts_TS: Tensor,
    quantized: Quantized | None,
) -> tuple:
    """The checked operands of a layer: x, then the values and scales of x, of gate_up and of down."""
    op = "int8_moe"
    operands = _operands(op, x_TD, quantized, "gate_up", gate_up)
    routing = {"weights_TS": weights_TS, "experts_TS": experts_TS}
    rows = check_shapes(op, x_TD=x_TD, gate_up_EGP=gate_up.values, **routing)["G"]
    if rows % 2:
        raise InputError(f"{op}: gate_up has {rows} rows an expert, which are not two equal halves")
    check_quantized(op, "down", down, rows // 2)
    check_shapes(op, x_TD=x_TD, gate_up_EGP=gate_up.values, down_EDQ=down.values)
    check_dtype(op, torch.float32, weights_TS=weights_TS)
    check_dtype(op, torch.int64, experts_TS=experts_TS)
    return *operands, *down


def _linear_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x_TI, _, _, weight_OP, scales_O, _, low_TL, b_OK, ctx.scale, ctx.widths = inputs
    ctx.width = x_TI.shape[1]
    ctx.save_for_backward(weight_OP, scales_O, low_TL, b_OK)


def _linear_gradients(ctx: Any, grad_TO: Tensor) -> tuple:
    weight_OP, scales_O, low_TL, b_OK = ctx.saved_tensors
    need_x, *_, need_bias, need_low, need_b, _, _ = ctx.needs_input_grad
    dx_TI = None
    if need_x:
        weight_OI = dequantize(Quantized(weight_OP, scales_O), ctx.width, grad_TO.dtype)
        dx_TI = linear_backward(grad_TO, None, weight_OI, True)[0]
    dupdate = update_gradients(grad_TO, Update(low_TL, b_OK, ctx.scale, ctx.widths), need_low, need_b)
    return dx_TI, *[None] * 4, grad_TO.sum(0) if need_bias else None, *dupdate


def _grouped_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(*inputs[3:])


def _grouped_gradients(ctx: Any, grad_TSO: Tensor) -> tuple:
    *weight, experts_TS = ctx.saved_tensors
    weight_EOI = dequantize(Quantized(*weight), ctx.shape[-1], grad_TSO.dtype)
    unread_x = grad_TSO.new_empty(()).expand(ctx.shape)  # only a weight's gradient needs its values
    return grouped_linear_backward(grad_TSO, unread_x, weight_EOI, experts_TS, False)[0], *[None] * 5


def _moe_save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    *tensors, ctx.gelu = inputs[3:]
    ctx.save_for_backward(*tensors, output[1])


def _moe_gradients(ctx: Any, grad_TD: Tensor | None, _: Tensor | None) -> tuple:
    if grad_TD is None:
        return (None,) * 10
    *layer, weights_TS, experts_TS, saved_RG = ctx.saved_tensors
    gate_up_EGD = dequantize(Quantized(*layer[:2]), grad_TD.shape[1], grad_TD.dtype)
    down_EDF = dequantize(Quantized(*layer[2:]), saved_RG.shape[1] // 2, grad_TD.dtype)
    # The gradient stands in for x, whose values only the weights' gradients need.
    inputs = grad_TD, gate_up_EGD, down_EDF, weights_TS, experts_TS
    grads = moe_backward(grad_TD, *inputs, saved_RG, False, ctx.gelu)
    return grads[0], *[None] * 6, grads[3], None, None


torch.library.register_autograd(_linear, _linear_gradients, setup_context=_linear_save)
torch.library.register_autograd(_grouped, _grouped_gradients, setup_context=_grouped_save)
torch.library.register_autograd(_moe_saving, _moe_gradients, setup_context=_moe_save)
