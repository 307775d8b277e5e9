"""Rows as int8 and a scale. T rows, I values in each, P = I rounded up to whole rotations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels import constants
from canvasanneal.kernels.launch import block_grid, dense_rows, locate_block, on_device, row_tile

WIDEST = 4096  # of the rows that one program can hold and rotate at once
ROTATION = tl.constexpr(constants.ROTATION)
_STAGES = tl.constexpr(constants.ROTATION.bit_length() - 1)
_GAIN = tl.constexpr(constants.ROTATION_GAIN)
_SMALLEST = tl.constexpr(torch.finfo(torch.float32).tiny)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with it holds the nearest integer in its low bits


@triton.jit
def _rotate(x, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The fast Walsh–Hadamard transform of each run. No value moves, so the row keeps its layout."""
    signs = tl.where(tl.arange(0, 2)[None, :, None] == 0, 1.0, -1.0)
    for stage in tl.static_range(_STAGES):
        pairs = x.reshape(ROWS * BLOCK >> (stage + 1), 2, 1 << stage)
        # As integers, a pair's sum less one is exactly the other: a register of this thread, or one shuffle.
        bits = pairs.to(tl.int32, bitcast=True)
        partners = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        x = (partners + signs * pairs).reshape(ROWS, BLOCK)
    return x


@triton.jit
def _sizes(rotated):
    """Magnitudes as their bits, so that NaN is the largest and reaches the scale."""
    return rotated.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _store(rotated, size, values_ptr, scales_ptr, rows, lanes, tokens, WIDTH: tl.constexpr):
    PADDED: tl.constexpr = (WIDTH + ROTATION - 1) // ROTATION * ROTATION
    step = size.to(tl.float32, bitcast=True) * (1 / 127)
    inverse = tl.div_rn(1.0, tl.maximum(step, _SMALLEST))
    # The bound keeps the product from being fused with the sum that rounds it.
    levels = (tl.minimum(rotated * inverse, 127.0) + _ROUNDER).to(tl.int32, bitcast=True)
    tl.store(values_ptr + rows * PADDED + lanes, levels.to(tl.int8), (rows < tokens) & (lanes < PADDED))
    # Stored from the row's own shape: for a [ROWS, 1] store, Triton has every thread rotate the whole row.
    tl.store(scales_ptr + rows + 0 * lanes, step * (1 / _GAIN), (rows < tokens) & (lanes == 0))


@triton.jit
def store_quantized(
    x, values_ptr, scales_ptr, rows, tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Quantise whole rows of fp32 values, which are zero from WIDTH on."""
    rotated, lanes = _rotate(x, ROWS, BLOCK), tl.arange(0, BLOCK)[None, :]
    size = tl.max(_sizes(rotated), 1, keep_dims=True)
    _store(rotated, size, values_ptr, scales_ptr, rows, lanes, tokens, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _quantize_kernel(
    x_ptr, values_ptr, scales_ptr, stride, tokens,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes, row_ptr = tl.arange(0, BLOCK)[None, :], x_ptr + rows * stride
    if BLOCK >= WIDTH:
        x = tl.load(row_ptr + lanes, (rows < tokens) & (lanes < WIDTH), 0.0)
        store_quantized(x.to(tl.float32), values_ptr, scales_ptr, rows, tokens, WIDTH, ROWS, BLOCK)
    else:  # one row, read twice
        sizes = tl.zeros((ROWS, BLOCK), tl.int32)
        for start in range(0, WIDTH, BLOCK):
            x = tl.load(row_ptr + start + lanes, start + lanes < WIDTH, 0.0)
            sizes = tl.maximum(sizes, _sizes(_rotate(x.to(tl.float32), ROWS, BLOCK)))
        size = tl.max(sizes, 1, keep_dims=True)
        for start in range(0, WIDTH, BLOCK):
            x = tl.load(row_ptr + start + lanes, start + lanes < WIDTH, 0.0)
            rotated = _rotate(x.to(tl.float32), ROWS, BLOCK)
            _store(rotated, size, values_ptr, scales_ptr, rows, start + lanes, tokens, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _dequantize_kernel(
    values_ptr, scales_ptr, x_ptr, tokens,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = locate_block(tokens, PADDED, ROWS, BLOCK)
    levels = tl.load(values_ptr + rows * PADDED + columns, inside, 0).to(tl.float32)
    x = _rotate(levels, ROWS, BLOCK) * (tl.load(scales_ptr + rows, rows < tokens, 0.0) * (1 / _GAIN))
    tl.store(x_ptr + rows * WIDTH + columns, x.to(x_ptr.dtype.element_ty), inside & (columns < WIDTH))


def empty_quantized(x_TI: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = x_TI.shape
    values_TP = x_TI.new_empty(tokens, constants.padded(width), dtype=torch.int8)
    return values_TP, x_TI.new_empty(tokens, dtype=torch.float32)


def quantize(x_TI: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, width), x_TI = x_TI.shape, dense_rows(x_TI)
    quantized, tile = empty_quantized(x_TI), row_tile(min(constants.padded(width), WIDEST))
    with on_device(x_TI):
        _quantize_kernel[(triton.cdiv(tokens, tile["ROWS"]),)](
            x_TI, *quantized, x_TI.stride(0), tokens, width, **tile
        )
    return quantized


def dequantize(values_TP: Tensor, scales_T: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    tokens, padded = values_TP.shape
    x_TI = values_TP.new_empty(tokens, width, dtype=dtype)
    grid, tile = block_grid(tokens, padded)
    with on_device(x_TI):
        _dequantize_kernel[grid](
            values_TP.contiguous(), scales_T.contiguous(), x_TI, tokens, width, padded, **tile
        )
    return x_TI
