"""A layer of SwiGLU experts with a low-rank update on either of its products.

T tokens, S slots, R = T·S rows sorted by expert, E experts, D hidden width, F expert width, G = 2F,
K an adapter's rank, L = 2K: the gate's rows of A come before up's, as they do in B and in the weight.
"""

import torch
from torch import Tensor

from canvasanneal.ops.reference.grouped_linear import Groups, sum_slots
from canvasanneal.ops.reference.int8 import multiply_groups
from canvasanneal.ops.reference.quantize import quantize
from canvasanneal.ops.reference.swiglu import swiglu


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
    """The layer's output, or without weights each slot's; and if it `saves`, the sorted gate and up values.

    For int8 weights, `int8` holds x's quantised values and scales, then the scales of gate_up and of down.
    """
    groups = Groups(experts_TS, len(down))

    def updated(y_RO: Tensor, x_RI: Tensor, a: Tensor | None, b: Tensor | None) -> Tensor:
        if a is None or b is None:
            return y_RO
        lows = groups.multiply(x_RI, a.mT).split(b.shape[2], 1)
        parts = [groups.multiply(low, rows.mT) for low, rows in zip(lows, b.chunk(len(lows), 1), strict=True)]
        return y_RO.add_(torch.cat(parts, 1), alpha=scale)

    x_RD = groups.gather(x_TD)
    if int8:
        quantized = groups.gather(int8[0]), groups.gather(int8[1][:, None])[:, 0]
        saved_RG = multiply_groups(groups, *quantized, gate_up, int8[2]).to(x_TD.dtype)
    else:
        saved_RG = groups.multiply(x_RD, gate_up.mT)
    saved_RG = updated(saved_RG, x_RD, gate_up_a_ELD, gate_up_b_EGK)
    gate_RF, up_RF = saved_RG.chunk(2, 1)
    active_RF = swiglu(gate_RF, up_RF, gelu)
    if int8:
        y_RD = multiply_groups(groups, *quantize(active_RF), down, int8[3]).to(x_TD.dtype)
    else:
        y_RD = groups.multiply(active_RF, down.mT)
    y_TSD = groups.scatter(updated(y_RD, active_RF, down_a_EKF, down_b_EDK))
    y = y_TSD if weights_TS is None else sum_slots(y_TSD, weights_TS)
    return y, saved_RG if saves else saved_RG.new_empty(0, gate_up.shape[1])
