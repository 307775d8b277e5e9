"""Rows as int8 and a scale. T rows, I values in each, P = I rounded up to whole rotations.

Every back end takes these same steps in fp32, and so gives the same bits.
"""

import torch
from torch import Tensor

from canvasanneal.kernels.constants import ROTATION, ROTATION_GAIN, padded


def empty_quantized(x_TI: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = x_TI.shape
    values_TP = x_TI.new_empty(tokens, padded(width), dtype=torch.int8)
    return values_TP, x_TI.new_empty(tokens, dtype=torch.float32)


def rotate(x_TP: Tensor) -> Tensor:
    """Each run of ROTATION values times Sylvester's Hadamard matrix, whose entries are ±1."""
    for _ in range(ROTATION.bit_length() - 1):
        even, odd = x_TP.unflatten(1, (x_TP.shape[1] // ROTATION, ROTATION // 2, 2)).unbind(3)
        x_TP = torch.cat([even + odd, even - odd], 2).flatten(1)
    return x_TP


def quantize(x_TI: Tensor) -> tuple[Tensor, Tensor]:
    width = x_TI.shape[1]
    rotated_TP = rotate(torch.nn.functional.pad(x_TI.float(), (0, padded(width) - width)))
    step_T = rotated_TP.abs().amax(1) * (1 / 127)
    inverse_T = step_T.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()
    return (rotated_TP * inverse_T[:, None]).round().to(torch.int8), step_T / ROTATION_GAIN


def dequantize(values_TP: Tensor, scales_T: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return (rotate(values_TP.float())[:, :width] * (scales_T[:, None] / ROTATION_GAIN)).to(dtype).contiguous()
