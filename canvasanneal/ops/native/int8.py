"""Launchers for csrc/int8.cpp, with the letters of ops/reference/int8.py."""

from typing import Any

import torch
from torch import Tensor

from canvasanneal.ops.native import products
from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.slots import SortedSlots, in_chunks
from canvasanneal.ops.native.swiglu import quantized_swiglu


def multiply_groups(
    dtype: torch.dtype,
    x: tuple[Tensor, Tensor],
    index_R: Tensor | None,
    weight: tuple[Tensor, Tensor],
    starts: Tensor,
    bias_O: Tensor | None = None,
    update: products.Adapter | None = None,
) -> Tensor:
    """y[r] = weight[group of r] · x[index[r]] + bias + update, for x and weight as values and scales."""
    outputs, depth = weight[0].shape[-2:]
    y_RO = x[0].new_empty((x[0] if index_R is None else index_R).shape[0], outputs, dtype=dtype)
    operands = *map(Tensor.contiguous, x), index_R, *map(Tensor.contiguous, weight)
    sizes = starts.shape[0] - 1, outputs, depth
    call("int8_grouped_product", dtype, *operands, *sizes, bias_O, update, starts, y_RO)
    return y_RO


def int8_linear(
    x_TI: Tensor,
    values_TP: Tensor,
    scales_T: Tensor,
    weight_OP: Tensor,
    scales_O: Tensor,
    bias_O: Tensor | None,
    low_TL: Tensor | None,
    b_OK: Tensor | None,
    scale: float,
    widths: list[int],
) -> Tensor:
    operands = (values_TP, scales_T), None, (weight_OP, scales_O), products.one_group(x_TI.shape[0])
    bias_O = None if bias_O is None else bias_O.contiguous()
    update = None if low_TL is None or b_OK is None else products.Adapter(low_TL, b_OK, scale, widths)
    return multiply_groups(x_TI.dtype, *operands, bias_O, update)


def int8_grouped_linear(
    x: Tensor, values: Tensor, scales: Tensor, weight_EOP: Tensor, scales_EO: Tensor, experts_TS: Tensor
) -> Tensor:
    slots = SortedSlots(experts_TS, len(weight_EOP))
    matrix, index_R = slots.locate(values)
    y_RO = multiply_groups(x.dtype, (matrix, scales), index_R, (weight_EOP, scales_EO), slots.starts)
    return y_RO[slots.rows_TS]


def _experts(
    slots: SortedSlots, gelu: bool, x_TD: Tensor, values_TP: Tensor, scales_T: Tensor, *layer: Tensor
) -> tuple[Tensor, Tensor]:
    """The experts' outputs, and their gate and up values, as sorted rows."""
    gate_up, down = (layer[0], layer[1]), (layer[2], layer[3])
    saved_RG = multiply_groups(x_TD.dtype, (values_TP, scales_T), slots.tokens_R, gate_up, slots.starts)
    gate_RF, up_RF = saved_RG.chunk(2, 1)
    active = quantized_swiglu(gate_RF, up_RF, gelu)[1:]
    return multiply_groups(x_TD.dtype, active, None, down, slots.starts), saved_RG


def int8_moe_slots(*arguments: Any) -> Tensor:
    *operands, experts_TS, gelu = arguments
    slots = SortedSlots(experts_TS, len(operands[-1]))
    return _experts(slots, gelu, *operands)[0][slots.rows_TS]


def int8_moe_saving(*arguments: Any) -> tuple[Tensor, Tensor]:
    *operands, weights_TS, experts_TS, gelu = arguments
    slots = SortedSlots(experts_TS, len(operands[-1]))
    y_RD, saved_RG = _experts(slots, gelu, *operands)
    return slots.sum(y_RD, weights_TS.contiguous()), saved_RG


def int8_moe(
    x_TD: Tensor,
    values_TP: Tensor,
    scales_T: Tensor,
    gate_up_EGP: Tensor,
    scales_EG: Tensor,
    down_EDQ: Tensor,
    scales_ED: Tensor,
    weights_TS: Tensor,
    experts_TS: Tensor,
    gelu: bool,
) -> Tensor:
    experts, hidden = scales_ED.shape
    sizes = experts, hidden, scales_EG.shape[1] // 2

    def run(
        out_TD: Tensor, experts_TS: Tensor, values_TP: Tensor, scales_T: Tensor, weights_TS: Tensor
    ) -> None:
        slots = SortedSlots(experts_TS, experts)
        operands = values_TP, scales_T, gate_up_EGP, scales_EG, down_EDQ, scales_ED, weights_TS
        order = slots.starts, slots.tokens_R, slots.rows_TS
        call(
            "int8_moe",
            x_TD.dtype,
            *map(Tensor.contiguous, operands),
            *order,
            *experts_TS.shape,
            *sizes,
            gelu,
            out_TD,
        )

    return in_chunks(run, x_TD.new_empty(x_TD.shape), experts_TS, values_TP, scales_T, weights_TS)
