"""Launchers for csrc/quantize.cpp. T rows, I values in each, P = I rounded up to whole rotations."""

import torch
from torch import Tensor

from canvasanneal.ops.native.library import call, use_huge_pages
from canvasanneal.ops.native.strides import strided
from canvasanneal.ops.reference.quantize import empty_quantized


def quantize(x_TI: Tensor) -> tuple[Tensor, Tensor]:
    quantized = empty_quantized(x_TI)
    call("quantize", x_TI.dtype, *strided(x_TI), *x_TI.shape, *quantized)
    return quantized


def dequantize(values_TP: Tensor, scales_T: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    x_TI = values_TP.new_empty(values_TP.shape[0], width, dtype=dtype)
    use_huge_pages(x_TI)
    call("dequantize", dtype, values_TP.contiguous(), scales_T.contiguous(), *x_TI.shape, x_TI)
    return x_TI
