"""A dense product. T tokens, I inputs, O outputs, K an adapter's rank."""

import torch
from torch import Tensor


def linear(x_TI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x_TI, weight_OI, bias_O)


def updated_linear(
    x_TI: Tensor, weight_OI: Tensor, bias_O: Tensor | None, low_TK: Tensor, b_OK: Tensor, scale: float
) -> Tensor:
    return linear(x_TI, weight_OI, bias_O).addmm_(low_TK, b_OK.T, alpha=scale)


def linear_backward(
    grad_TO: Tensor, x_TI: Tensor | None, weight_OI: Tensor, input_grad: bool
) -> tuple[Tensor, Tensor]:
    """Gradients of x, if asked for, and of the weight, if x is given."""
    dx_TI = grad_TO @ weight_OI if input_grad else grad_TO.new_empty(0)
    return dx_TI, grad_TO.new_empty(0) if x_TI is None else grad_TO.T @ x_TI
