"""Experts with an adapter, with the letters of ops/reference/adapted_moe.py.

One sort serves all four products, and each update is summed inside its main product.
"""

from torch import Tensor

from canvasanneal.ops.native import products
from canvasanneal.ops.native.int8 import multiply_groups as multiply_int8_groups
from canvasanneal.ops.native.slots import SortedSlots
from canvasanneal.ops.native.swiglu import quantized_swiglu, swiglu
from canvasanneal.ops.reference import adapted_moe as reference


def adapted_moe(
    x_TD: Tensor,
    gate_up: Tensor,
    gate_up_a_ELD: Tensor | None,
    gate_up_b_EGK: Tensor | None,
    down: Tensor,
    down_a_EKF: Tensor | None,
    down_b_EDK: Tensor | None,
    weights_TS: Tensor | None,
    experts_TS: Tensor,
    int8: list[Tensor],
    scale: float,
    saves: bool,
    gelu: bool,
) -> tuple[Tensor, Tensor]:
    if not int8 and products.torch_multiplies(x_TD.dtype):
        layer = gate_up, gate_up_a_ELD, gate_up_b_EGK, down, down_a_EKF, down_b_EDK
        return reference.adapted_moe(x_TD, *layer, weights_TS, experts_TS, int8, scale, saves, gelu)
    slots, dtype = SortedSlots(experts_TS, len(down)), x_TD.dtype
    starts, tokens_R = slots.starts, slots.tokens_R

    def adapter(
        x: Tensor, index_R: Tensor | None, a: Tensor | None, b: Tensor | None
    ) -> products.Adapter | None:
        if a is None or b is None:
            return None
        parts = a.shape[1] // b.shape[2]
        low_RL = products.multiply_groups(x, a, starts, index_R)
        return products.Adapter(low_RL, b, scale, [b.shape[1] // parts] * parts)

    update = adapter(x_TD, tokens_R, gate_up_a_ELD, gate_up_b_EGK)
    if int8:
        values_TP, scales_T, scales_EG, scales_ED = int8
        saved_RG = multiply_int8_groups(
            dtype, (values_TP, scales_T), tokens_R, (gate_up, scales_EG), starts, None, update
        )
        gate_RF, up_RF = saved_RG.chunk(2, 1)
        active_RF, values_RQ, scales_R = quantized_swiglu(gate_RF, up_RF, gelu)
        update = adapter(active_RF, None, down_a_EKF, down_b_EDK)
        y_RD = multiply_int8_groups(
            dtype, (values_RQ, scales_R), None, (down, scales_ED), starts, None, update
        )
    else:
        saved_RG = products.multiply_groups(x_TD, gate_up, starts, tokens_R, None, update)
        gate_RF, up_RF = saved_RG.chunk(2, 1)
        active_RF = swiglu(gate_RF, up_RF, gelu)
        update = adapter(active_RF, None, down_a_EKF, down_b_EDK)
        y_RD = products.multiply_groups(active_RF, down, starts, None, None, update)
    y = y_RD[slots.rows_TS] if weights_TS is None else slots.sum(y_RD, weights_TS.contiguous())
    return y, saved_RG if saves else saved_RG.new_empty(0, gate_up.shape[1])
