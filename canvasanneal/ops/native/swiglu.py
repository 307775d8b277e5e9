"""Launchers for csrc/swiglu.cpp. T tokens, F inner width."""

from torch import Tensor

from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.strides import strided
from canvasanneal.ops.reference.quantize import empty_quantized


def swiglu(gate_TF: Tensor, up_TF: Tensor, gelu: bool, quantized: tuple = (None, None)) -> Tensor:
    out_TF = gate_TF.new_empty(gate_TF.shape)
    inputs = *strided(gate_TF), *strided(up_TF)
    call("swiglu", gate_TF.dtype, *inputs, *gate_TF.shape, gelu, out_TF, *quantized)
    return out_TF


def quantized_swiglu(gate_TF: Tensor, up_TF: Tensor, gelu: bool) -> tuple[Tensor, Tensor, Tensor]:
    quantized = empty_quantized(gate_TF)
    return swiglu(gate_TF, up_TF, gelu, quantized), *quantized


def swiglu_backward(grad_TF: Tensor, gate_TF: Tensor, up_TF: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    dgate_TF, dup_TF = gate_TF.new_empty(gate_TF.shape), gate_TF.new_empty(gate_TF.shape)
    inputs = *strided(grad_TF), *strided(gate_TF), *strided(up_TF)
    call("swiglu_backward", gate_TF.dtype, *inputs, *gate_TF.shape, gelu, dgate_TF, dup_TF)
    return dgate_TF, dup_TF
