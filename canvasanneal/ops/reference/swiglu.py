"""SwiGLU, or with `gelu` GeGLU. T tokens, F inner width."""

import torch
from torch import Tensor
from torch.nn import functional

from canvasanneal.ops.reference.quantize import quantize


def _activated(gate_TF: Tensor, gelu: bool) -> Tensor:
    return functional.gelu(gate_TF, approximate="tanh") if gelu else functional.silu(gate_TF)


def swiglu(gate_TF: Tensor, up_TF: Tensor, gelu: bool) -> Tensor:
    return _activated(gate_TF.float(), gelu).mul_(up_TF).to(gate_TF.dtype).contiguous()


def quantized_swiglu(gate_TF: Tensor, up_TF: Tensor, gelu: bool) -> tuple[Tensor, Tensor, Tensor]:
    out_TF = swiglu(gate_TF, up_TF, gelu)
    return out_TF, *quantize(out_TF)


def swiglu_backward(grad_TF: Tensor, gate_TF: Tensor, up_TF: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    dtype, gate_TF = gate_TF.dtype, gate_TF.float()
    if gelu:
        dgate_TF = torch.ops.aten.gelu_backward(grad_TF.float() * up_TF, gate_TF, approximate="tanh")
    else:
        dgate_TF = torch.ops.aten.silu_backward(grad_TF.float() * up_TF, gate_TF)
    return dgate_TF.to(dtype).contiguous(), _activated(gate_TF, gelu).mul_(grad_TF).to(dtype).contiguous()
