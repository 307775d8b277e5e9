"""SwiGLU. T tokens, F inner width."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from canvasanneal.ops.reference.quantize import quantize


def swiglu(gate_TF: Tensor, up_TF: Tensor) -> Tensor:
    return silu(gate_TF.float()).mul_(up_TF).to(gate_TF.dtype).contiguous()


def quantized_swiglu(gate_TF: Tensor, up_TF: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    out_TF = swiglu(gate_TF, up_TF)
    return out_TF, *quantize(out_TF)


def swiglu_backward(grad_TF: Tensor, gate_TF: Tensor, up_TF: Tensor) -> tuple[Tensor, Tensor]:
    dtype, gate_TF = gate_TF.dtype, gate_TF.float()
    dgate_TF = torch.ops.aten.silu_backward(grad_TF.float() * up_TF, gate_TF)
    return dgate_TF.to(dtype).contiguous(), silu(gate_TF).mul_(grad_TF).to(dtype).contiguous()
