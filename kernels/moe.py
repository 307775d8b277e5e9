"""A layer of SwiGLU experts: sort, gated product, down product, slot sum.

T tokens, S slots, R = T·S sorted rows, E experts, D hidden width, F expert width, G = 2F.
"""

import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.align import align
from canvasanneal.kernels.grouped_product import SORTED, gated_product, product, weight_gradient
from canvasanneal.kernels.launch import on_device, row_tile
from canvasanneal.kernels.slot_sum import slot_sum
from canvasanneal.kernels.swiglu import activate, activation_gradients


@triton.jit
def _activation_backward_kernel(
    pulled_ptr, saved_ptr, weights_ptr, dsaved_ptr, dweights_ptr, weighted_ptr, slots_ptr, starts_ptr,
    E: tl.constexpr, F: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """From pulled = grad · down (by slot): the gradients of gate, up and the routing weight."""
    dtype = dsaved_ptr.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real, lanes = rows < tl.load(starts_ptr + E), tl.arange(0, BLOCK)[None, :]
    inside, gates = real & (lanes < F), rows * (2 * F) + lanes
    slots = tl.load(slots_ptr + rows, real, 0).to(tl.int64)
    weight = tl.load(weights_ptr + slots, real, 0.0)
    pulled = tl.load(pulled_ptr + slots * F + lanes, inside, 0.0).to(tl.float32)
    gate = tl.load(saved_ptr + gates, inside, 0.0).to(tl.float32)
    up = tl.load(saved_ptr + gates + F, inside, 0.0).to(tl.float32)
    active = activate(gate, up, GELU)
    dgate, dup = activation_gradients(pulled * weight, gate, up, GELU)
    tl.store(dweights_ptr + slots, tl.sum(pulled * active, 1, keep_dims=True), real)
    tl.store(dsaved_ptr + gates, dgate.to(dtype), inside)
    tl.store(dsaved_ptr + gates + F, dup.to(dtype), inside)
    if weighted_ptr is not None:
        tl.store(weighted_ptr + rows * F + lanes, (active * weight).to(dtype), inside)


def moe_slots(
    x_TD: Tensor,
    gate_up_EGD: Tensor,
    down_EDF: Tensor,
    experts_TS: Tensor,
    gelu: bool = False,
    saved_RG: Tensor | None = None,
) -> Tensor:
    groups = align(experts_TS, len(down_EDF))
    active_RF = gated_product(x_TD, experts_TS.shape[1], gate_up_EGD, groups, saved_RG, gelu=gelu)
    return product(active_RF, SORTED, down_EDF, groups).unflatten(0, experts_TS.shape)


def moe(
    x_TD: Tensor,
    gate_up_EGD: Tensor,
    down_EDF: Tensor,
    weights_TS: Tensor,
    experts_TS: Tensor,
    gelu: bool = False,
) -> Tensor:
    return slot_sum(moe_slots(x_TD, gate_up_EGD, down_EDF, experts_TS, gelu), weights_TS)


def moe_saving(
    x_TD: Tensor,
    gate_up_EGD: Tensor,
    down_EDF: Tensor,
    weights_TS: Tensor,
    experts_TS: Tensor,
    gelu: bool = False,
) -> tuple[Tensor, Tensor]:
    saved_RG = x_TD.new_empty(experts_TS.numel(), gate_up_EGD.shape[1])
    return slot_sum(moe_slots(x_TD, gate_up_EGD, down_EDF, experts_TS, gelu, saved_RG), weights_TS), saved_RG


def moe_backward(
    grad_TD: Tensor,
    x_TD: Tensor,
    gate_up_EGD: Tensor,
    down_EDF: Tensor,
    weights_TS: Tensor,
    experts_TS: Tensor,
    saved_RG: Tensor,
    weight_grad: bool,
    gelu: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (experts, _, width), rows, slots = down_EDF.shape, len(saved_RG), experts_TS.shape[1]
    groups, grad_TD = align(experts_TS, experts), grad_TD.contiguous()
    dsaved_RG, dweights_TS = saved_RG.new_empty(saved_RG.shape), weights_TS.new_empty(weights_TS.shape)
    weighted_RF = x_TD.new_empty(rows, width) if weight_grad else None
    tile = row_tile(width, 1024)
    with on_device(x_TD):
        _activation_backward_kernel[(triton.cdiv(rows, tile["ROWS"]),)](
            product(grad_TD, slots, down_EDF.mT, groups), saved_RG.contiguous(), weights_TS.contiguous(),
            dsaved_RG, dweights_TS, weighted_RF, *groups, experts, width, gelu, **tile,
        )  # fmt: skip
    dx_TD = slot_sum(product(dsaved_RG, SORTED, gate_up_EGD.mT, groups).unflatten(0, experts_TS.shape))
    if weighted_RF is None:
        return dx_TD, x_TD.new_empty(0), x_TD.new_empty(0), dweights_TS
    dgate_up_EGD = weight_gradient(dsaved_RG, SORTED, x_TD, slots, groups)
    return dx_TD, dgate_up_EGD, weight_gradient(grad_TD, slots, weighted_RF, SORTED, groups), dweights_TS
