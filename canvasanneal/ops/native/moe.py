"""Launchers for csrc/moe.cpp. T tokens, S slots, E experts, D hidden width, F expert width, G = 2F.

R = T·S rows, one a slot, sorted by expert and within an expert by slot.
"""

from torch import Tensor

from canvasanneal.ops.native import products
from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.slots import SortedSlots, in_chunks
from canvasanneal.ops.native.strides import strided
from canvasanneal.ops.native.swiglu import swiglu
from canvasanneal.ops.reference import moe as reference


def moe(
    x_TD: Tensor, gate_up_EGD: Tensor, down_EDF: Tensor, weights_TS: Tensor, experts_TS: Tensor, gelu: bool
) -> Tensor:
    if products.torch_multiplies(x_TD.dtype):
        return reference.moe(x_TD, gate_up_EGD, down_EDF, weights_TS, experts_TS, gelu)

    def run(out_TD: Tensor, experts_TS: Tensor, x_TD: Tensor, weights_TS: Tensor) -> None:
        slots = SortedSlots(experts_TS, down_EDF.shape[0])
        weights = gate_up_EGD.contiguous(), down_EDF.contiguous(), weights_TS.contiguous()
        order = slots.starts, slots.tokens_R, slots.rows_TS
        sizes = *experts_TS.shape, *down_EDF.shape
        call("moe", x_TD.dtype, *strided(x_TD), *weights, *order, *sizes, gelu, out_TD)

    return in_chunks(run, x_TD.new_empty(x_TD.shape), experts_TS, x_TD, weights_TS)


def _experts(
    slots: SortedSlots, x_TD: Tensor, gate_up_EGD: Tensor, down_EDF: Tensor, gelu: bool
) -> tuple[Tensor, Tensor]:
    """The experts' outputs, and their gate and up values, as sorted rows."""
    saved_RG = products.multiply_groups(x_TD, gate_up_EGD, slots.starts, slots.tokens_R)
    gate_RF, up_RF = saved_RG.chunk(2, 1)
    return products.multiply_groups(swiglu(gate_RF, up_RF, gelu), down_EDF, slots.starts), saved_RG


def moe_slots(x_TD: Tensor, gate_up_EGD: Tensor, down_EDF: Tensor, experts_TS: Tensor, gelu: bool) -> Tensor:
    slots = SortedSlots(experts_TS, len(down_EDF))
    return _experts(slots, x_TD, gate_up_EGD, down_EDF, gelu)[0][slots.rows_TS]


def moe_saving(
    x_TD: Tensor, gate_up_EGD: Tensor, down_EDF: Tensor, weights_TS: Tensor, experts_TS: Tensor, gelu: bool
) -> tuple[Tensor, Tensor]:
    if products.torch_multiplies(x_TD.dtype):
        return reference.moe_saving(x_TD, gate_up_EGD, down_EDF, weights_TS, experts_TS, gelu)
    slots = SortedSlots(experts_TS, len(down_EDF))
    y_RD, saved_RG = _experts(slots, x_TD, gate_up_EGD, down_EDF, gelu)
    return slots.sum(y_RD, weights_TS.contiguous()), saved_RG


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
    if products.torch_multiplies(x_TD.dtype):
        layer = x_TD, gate_up_EGD, down_EDF, weights_TS, experts_TS
        return reference.moe_backward(grad_TD, *layer, saved_RG, weight_grad, gelu)
    slots = SortedSlots(experts_TS, len(down_EDF))
    pulled_RF = products.multiply_groups(grad_TD, down_EDF.mT, slots.starts, slots.tokens_R)
    dsaved_RG, dweights_TS = saved_RG.new_empty(saved_RG.shape), weights_TS.new_empty(weights_TS.shape)
    inputs = pulled_RF, saved_RG.contiguous(), weights_TS.contiguous(), slots.rows_TS
    call("moe_backward_gate", x_TD.dtype, *inputs, *pulled_RF.shape, gelu, dsaved_RG, dweights_TS)
    active_RF = pulled_RF  # overwritten by the kernel
    dx_TD = slots.sum(products.multiply_groups(dsaved_RG, gate_up_EGD.mT, slots.starts))
    if not weight_grad:
        return dx_TD, x_TD.new_empty(0), x_TD.new_empty(0), dweights_TS
    dgate_up_EGD = products.weight_gradient(dsaved_RG, x_TD, slots.starts, index_R=slots.tokens_R)
    ddown_EDF = products.weight_gradient(grad_TD, active_RF, slots.starts, grad_index_R=slots.tokens_R)
    return dx_TD, dgate_up_EGD, ddown_EDF, dweights_TS
