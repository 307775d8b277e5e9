"""A layer of SwiGLU experts. T tokens, S slots, E experts, D hidden width, F expert width, G = 2F.

R = T·S rows, one a slot, sorted by expert and within an expert by slot.
"""

import torch
from torch import Tensor

from canvasanneal.ops.reference.grouped_linear import Groups, sum_slots
from canvasanneal.ops.reference.swiglu import swiglu, swiglu_backward


def moe(
    x_TD: Tensor, gate_up_EGD: Tensor, down_EDF: Tensor, weights_TS: Tensor, experts_TS: Tensor, gelu: bool
) -> Tensor:
    return moe_saving(x_TD, gate_up_EGD, down_EDF, weights_TS, experts_TS, gelu)[0]


def moe_saving(
    x_TD: Tensor, gate_up_EGD: Tensor, down_EDF: Tensor, weights_TS: Tensor, experts_TS: Tensor, gelu: bool
) -> tuple[Tensor, Tensor]:
    """The layer's output, and each sorted row's gate and up values for the backward pass."""
    y_TSD, saved_RG = _experts(x_TD, gate_up_EGD, down_EDF, experts_TS, gelu)
    return sum_slots(y_TSD, weights_TS), saved_RG


def moe_slots(x_TD: Tensor, gate_up_EGD: Tensor, down_EDF: Tensor, experts_TS: Tensor, gelu: bool) -> Tensor:
    """Each slot's output, [T, S, D], not yet weighted."""
    return _experts(x_TD, gate_up_EGD, down_EDF, experts_TS, gelu)[0]


def _experts(
    x_TD: Tensor, gate_up_EGD: Tensor, down_EDF: Tensor, experts_TS: Tensor, gelu: bool
) -> tuple[Tensor, Tensor]:
    groups = Groups(experts_TS, len(down_EDF))
    saved_RG = groups.multiply(groups.gather(x_TD), gate_up_EGD.mT)
    gate_RF, up_RF = saved_RG.chunk(2, 1)
    return groups.scatter(groups.multiply(swiglu(gate_RF, up_RF, gelu), down_EDF.mT)), saved_RG


def moe_backward(
    grad_TD: Tensor,
    x_TD: Tensor,
    gate_up_EGD: Tensor,
    down_EDF: Tensor,
    weights_TS: Tensor,
    experts_TS: Tensor,
    saved_RG: Tensor,
    weight_grad: bool,
    gelu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of x, gate_up, down and the routing weights."""
    groups = Groups(experts_TS, len(down_EDF))
    gate_RF, up_RF = saved_RG.chunk(2, 1)
    grad_RD, weights_R1 = groups.gather(grad_TD), groups.gather(weights_TS[..., None])
    active_RF = swiglu(gate_RF, up_RF, gelu).float()
    pulled_RF = groups.multiply(grad_RD, down_EDF).float()
    dweights_TS = groups.scatter((pulled_RF * active_RF).sum(1))
    dsaved_RG = torch.cat(swiglu_backward(pulled_RF.mul_(weights_R1), gate_RF, up_RF, gelu), 1)
    dx_TD = groups.scatter(groups.multiply(dsaved_RG, gate_up_EGD)).sum(1)
    if not weight_grad:
        return dx_TD, x_TD.new_empty(0), x_TD.new_empty(0), dweights_TS
    dgate_up_EGD = groups.weight_gradient(dsaved_RG, groups.gather(x_TD))
    ddown_EDF = groups.weight_gradient(grad_RD, active_RF.mul_(weights_R1).to(x_TD.dtype))
    return dx_TD, dgate_up_EGD, ddown_EDF, dweights_TS
