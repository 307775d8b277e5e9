"""Experts with an adapter, with the letters of ops/reference/adapted_moe.py.

One sort serves all four products, and each update is summed inside its main product.
"""

from torch import Tensor

from canvasanneal.kernels.align import align
from canvasanneal.kernels.grouped_product import SORTED, Scales, Update, gated_product, product
from canvasanneal.kernels.quantize import quantize
from canvasanneal.kernels.slot_sum import slot_sum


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
    gelu: bool = False,
) -> tuple[Tensor, Tensor]:
    groups, slots = align(experts_TS, len(down)), experts_TS.shape[1]

    def update(x: Tensor, share: int, a: Tensor | None, b: Tensor | None) -> Update | None:
        return None if a is None or b is None else Update(product(x, share, a, groups, gain=scale), b)

    saved_RG = x_TD.new_empty(experts_TS.numel() if saves else 0, gate_up.shape[1])
    x, scales = (int8[0], Scales(int8[1], int8[2], x_TD.dtype)) if int8 else (x_TD, None)
    gate_up_update = update(x_TD, slots, gate_up_a_ELD, gate_up_b_EGK)
    active_RF = gated_product(
        x, slots, gate_up, groups, saved_RG if saves else None, scales, gate_up_update, gelu
    )
    down_update = update(active_RF, SORTED, down_a_EKF, down_b_EDK)
    if int8:
        active_RF, scales_R = quantize(active_RF)
        scales = Scales(scales_R, int8[3], x_TD.dtype)
    y_TSD = product(active_RF, SORTED, down, groups, scales, down_update).unflatten(0, experts_TS.shape)
    return y_TSD if weights_TS is None else slot_sum(y_TSD, weights_TS), saved_RG
