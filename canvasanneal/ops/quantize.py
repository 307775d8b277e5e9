"""Rows as int8 and a scale. I values in a row, P = I rounded up to whole rotations."""

from typing import NamedTuple

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.kernels.constants import padded
from canvasanneal.ops.reference import quantize as reference
from canvasanneal.ops.registry import check_dtype, check_float_dtype, check_floats, define

_quantize = define(reference.quantize, reference.empty_quantized)
_dequantize = define(
    reference.dequantize,
    lambda values, _, width, dtype: values.new_empty(values.shape[0], width, dtype=dtype),
)


class Quantized(NamedTuple):
    values: Tensor
    """int8 [..., P]: each row, padded with zeros and rotated, in units of its scale."""
    scales: Tensor
    """fp32 [...]."""


def quantize(x: Tensor) -> Quantized:
    """Rotate each run of 64 values in a row, then round the row to the 255 levels that reach its largest.

    The rotation spreads outliers, and is orthonormal: rows that were both rotated keep their dot product.
    """
    check_floats("quantize", x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise InputError(f"quantize: x has shape {tuple(x.shape)}, but a row needs at least one value")
    if x.ndim == 2:
        return Quantized(*_quantize(x.detach() if x.requires_grad else x))
    values, scales = _quantize(x.detach().reshape(-1, x.shape[-1]))
    return Quantized(values.view(*x.shape[:-1], values.shape[1]), scales.view(x.shape[:-1]))


def dequantize(x: Quantized, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The rows of `width` values that x stands for, with the rotation undone."""
    check_quantized("dequantize", "x", x, width)
    check_float_dtype("dequantize", dtype)
    values, scales = x
    rows = _dequantize(values.reshape(-1, values.shape[-1]), scales.detach().reshape(-1), width, dtype)
    return rows.view(*scales.shape, width)


def check_quantized(op: str, name: str, x: Quantized, width: int) -> None:
    """Hold x to what `quantize` gives for rows of that width."""
    if not isinstance(x, Quantized):
        raise InputError(f"{op}: {name} must be what `quantize` returns, not {type(x).__name__}")
    values, scales = x
    check_dtype(op, torch.int8, values=values)
    check_dtype(op, torch.float32, scales=scales)
    if width < 1 or values.shape != (*scales.shape, padded(width)) or values.device != scales.device:
        raise InputError(
            f"{op}: {name} does not hold rows of width {width}: its values are {tuple(values.shape)} on "
            f"{values.device}, and its scales {tuple(scales.shape)} on {scales.device}"
        )
