"""A dense product, as one group of csrc/products.cpp. T tokens, I inputs, O outputs, K a rank."""

import torch
from torch import Tensor

from canvasanneal.ops.native import products
from canvasanneal.ops.reference import linear as reference

_PART = 4096  # outputs
_REPACKED = 384  # tokens, from which gathering a transposed weight for each block costs more than one copy


def _multiply(
    x_TI: Tensor, weight_OI: Tensor, bias_O: Tensor | None, update: products.Adapter | None
) -> Tensor:
    if x_TI.shape[0] >= _REPACKED and weight_OI.stride(1) != 1:
        weight_OI = weight_OI.contiguous()
    bias_O = None if bias_O is None else bias_O.contiguous()
    return products.multiply_groups(
        x_TI, weight_OI[None], products.one_group(x_TI.shape[0]), None, bias_O, update
    )


def linear(x_TI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
    if products.torch_multiplies(x_TI.dtype):
        return reference.linear(x_TI, weight_OI, bias_O)
    return _multiply(x_TI, weight_OI, bias_O, None)


def fp32_linear(x_TI: Tensor, weight_OI: Tensor) -> Tensor:
    return linear(x_TI.float(), weight_OI.float(), None)


def updated_linear(
    x_TI: Tensor,
    weight_OI: Tensor,
    bias_O: Tensor | None,
    low_TL: Tensor,
    b_OK: Tensor,
    scale: float,
    widths: list[int],
) -> Tensor:
    if products.torch_multiplies(x_TI.dtype):
        return reference.updated_linear(x_TI, weight_OI, bias_O, low_TL, b_OK, scale, widths)
    return _multiply(x_TI, weight_OI, bias_O, products.Adapter(low_TL, b_OK, scale, widths))


def _input_gradient(grad_TO: Tensor, weight_OI: Tensor) -> Tensor:
    """A sum over a whole vocabulary is taken in parts, since one long sum would round more."""
    if weight_OI.shape[0] <= _PART or products.torch_multiplies(grad_TO.dtype):
        return linear(grad_TO, weight_OI.T, None)
    dx_TI = grad_TO.new_zeros(grad_TO.shape[0], weight_OI.shape[1], dtype=torch.float32)
    for grad, weight in zip(grad_TO.split(_PART, 1), weight_OI.split(_PART), strict=True):
        products.add_product(dx_TI, grad, weight)
    return dx_TI.to(grad_TO.dtype)


def linear_backward(
    grad_TO: Tensor, x_TI: Tensor | None, weight_OI: Tensor, input_grad: bool
) -> tuple[Tensor, Tensor]:
    dx_TI = _input_gradient(grad_TO, weight_OI) if input_grad else grad_TO.new_empty(0)
    if x_TI is None:
        return dx_TI, grad_TO.new_empty(0)
    if products.torch_multiplies(x_TI.dtype):
        return dx_TI, grad_TO.T @ x_TI
    return dx_TI, products.weight_gradient(grad_TO, x_TI, products.one_group(x_TI.shape[0]))[0]
