"""Products of quantised rows. Each takes x and its quantised form, and reads only the latter.

T tokens, S slots, R = T·S rows sorted by expert, E experts, I inputs, O outputs, K an adapter's rank,
L = K for each part of the outputs, D hidden width, F expert width, G = 2F.
P and Q are widths rounded up to whole rotations.
"""

import torch
from torch import Tensor

from canvasanneal.ops.reference.grouped_linear import Groups, sum_slots
from canvasanneal.ops.reference.linear import add_update
from canvasanneal.ops.reference.quantize import quantize
from canvasanneal.ops.reference.swiglu import swiglu

_EXACT_TERMS = 1024  # fp32 holds any sum of this many products of two int8 values


def _product(values_TP: Tensor, scales_T: Tensor, weight_OP: Tensor, scales_O: Tensor) -> Tensor:
    sums_TO = values_TP.new_zeros(len(values_TP), len(weight_OP), dtype=torch.int32)
    for x, weight in zip(values_TP.split(_EXACT_TERMS, 1), weight_OP.split(_EXACT_TERMS, 1), strict=True):
        sums_TO += (x.float() @ weight.float().T).int()
    return sums_TO.float() * scales_T[:, None] * scales_O


def multiply_groups(
    groups: Groups, values_RP: Tensor, scales_R: Tensor, weight_EOP: Tensor, scales_EO: Tensor
) -> Tensor:
    rows = values_RP.split(groups.counts), scales_R.split(groups.counts)
    return torch.cat(list(map(_product, *rows, weight_EOP, scales_EO)))


def _gather(groups: Groups, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return groups.gather(values), groups.gather(scales[..., None])[:, 0]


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
    y_TO = _product(values_TP, scales_T, weight_OP, scales_O)
    y_TO = (y_TO if bias_O is None else y_TO + bias_O).to(x_TI.dtype)
    return y_TO if low_TL is None or b_OK is None else add_update(y_TO, low_TL, b_OK, scale, widths)


def int8_grouped_linear(
    x: Tensor, values: Tensor, scales: Tensor, weight_EOP: Tensor, scales_EO: Tensor, experts_TS: Tensor
) -> Tensor:
    groups = Groups(experts_TS, len(weight_EOP))
    y_RO = multiply_groups(groups, *_gather(groups, values, scales), weight_EOP, scales_EO)
    return groups.scatter(y_RO.to(x.dtype))


def _experts(
    x_TD: Tensor,
    values_TP: Tensor,
    scales_T: Tensor,
    weights: tuple[Tensor, ...],
    experts_TS: Tensor,
    gelu: bool,
) -> tuple[Tensor, Tensor]:
    groups = Groups(experts_TS, len(weights[0]))
    saved_RG = multiply_groups(groups, *_gather(groups, values_TP, scales_T), *weights[:2]).to(x_TD.dtype)
    gate_RF, up_RF = saved_RG.chunk(2, 1)
    y_RD = multiply_groups(groups, *quantize(swiglu(gate_RF, up_RF, gelu)), *weights[2:])
    return groups.scatter(y_RD.to(x_TD.dtype)), saved_RG


def int8_moe_slots(
    x_TD: Tensor,
    values_TP: Tensor,
    scales_T: Tensor,
    gate_up_EGP: Tensor,
    scales_EG: Tensor,
    down_EDQ: Tensor,
    scales_ED: Tensor,
    experts_TS: Tensor,
    gelu: bool,
) -> Tensor:
    """Each slot's output, [T, S, D], not yet weighted."""
    layer = gate_up_EGP, scales_EG, down_EDQ, scales_ED
    return _experts(x_TD, values_TP, scales_T, layer, experts_TS, gelu)[0]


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
    layer = gate_up_EGP, scales_EG, down_EDQ, scales_ED
    return int8_moe_saving(x_TD, values_TP, scales_T, *layer, weights_TS, experts_TS, gelu)[0]


def int8_moe_saving(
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
) -> tuple[Tensor, Tensor]:
    """The layer's output, and each sorted row's gate and up values for the backward pass."""
    layer = gate_up_EGP, scales_EG, down_EDQ, scales_ED
    y_TSD, saved_RG = _experts(x_TD, values_TP, scales_T, layer, experts_TS, gelu)
    return sum_slots(y_TSD, weights_TS), saved_RG
