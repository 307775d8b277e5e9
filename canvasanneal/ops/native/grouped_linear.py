"""One matrix product an expert. T tokens, S slots, R = T·S rows sorted by expert, I inputs, O outputs."""

from torch import Tensor

from canvasanneal.ops.native import products
from canvasanneal.ops.native.slots import SortedSlots
from canvasanneal.ops.reference import grouped_linear as reference


def grouped_linear(x: Tensor, weight_EOI: Tensor, experts_TS: Tensor) -> Tensor:
    if products.torch_multiplies(x.dtype):
        return reference.grouped_linear(x, weight_EOI, experts_TS)
    slots = SortedSlots(experts_TS, len(weight_EOI))
    matrix, index_R = slots.locate(x)
    return products.multiply_groups(matrix, weight_EOI, slots.starts, index_R)[slots.rows_TS]


def grouped_linear_backward(
    grad_TSO: Tensor, x: Tensor, weight_EOI: Tensor, experts_TS: Tensor, weight_grad: bool
) -> tuple[Tensor, Tensor]:
    if products.torch_multiplies(x.dtype):
        return reference.grouped_linear_backward(grad_TSO, x, weight_EOI, experts_TS, weight_grad)
    slots = SortedSlots(experts_TS, len(weight_EOI))
    grad, grad_index_R = slots.locate(grad_TSO)
    dx_RI = products.multiply_groups(grad, weight_EOI.mT, slots.starts, grad_index_R)
    dx = dx_RI[slots.rows_TS] if x.ndim == 3 else slots.sum(dx_RI)
    if not weight_grad:
        return dx, x.new_empty(0)
    matrix, index_R = slots.locate(x)
    return dx, products.weight_gradient(grad, matrix, slots.starts, grad_index_R, index_R)
