"""A dense product. T tokens, I inputs, O outputs, K an adapter's rank, L = K for each part of the outputs."""

import torch
from torch import Tensor


def linear(x_TI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x_TI, weight_OI, bias_O)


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
    return add_update(linear(x_TI, weight_OI, bias_O), low_TL, b_OK, scale, widths)


def add_update(y_TO: Tensor, low_TL: Tensor, b_OK: Tensor, scale: float, widths: list[int]) -> Tensor:
    """y, with each part's update added in place."""
    for y, low_TK, b in zip(
        y_TO.split(widths, 1), low_TL.tensor_split(len(widths), 1), b_OK.split(widths), strict=True
    ):
        y.addmm_(low_TK, b.T, alpha=scale)
    return y_TO


def linear_backward(
    grad_TO: Tensor, x_TI: Tensor | None, weight_OI: Tensor, input_grad: bool
) -> tuple[Tensor, Tensor]:
    """Gradients of x, if asked for, and of the weight, if x is given."""
    dx_TI = grad_TO @ weight_OI if input_grad else grad_TO.new_empty(0)
    return dx_TI, grad_TO.new_empty(0) if x_TI is None else grad_TO.T @ x_TI
