"""All the norms between two parts of a layer in one pass, with the letters of ops/reference/sandwich.py.

P programs. Each step is rounded as it would be in a kernel of its own.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.constants import MOST_READERS, padded
from canvasanneal.kernels.launch import on_device, row_tile
from canvasanneal.kernels.norm import MAX_PARTIALS
from canvasanneal.kernels.quantize import empty_quantized, store_quantized
from canvasanneal.kernels.slot_sum import sum_slots


@triton.jit
def _load(pointer, offsets, inside):
    return tl.load(pointer + offsets, inside, 0.0).to(tl.float32)


@triton.jit
def _rounded(x, dtype: tl.constexpr):
    return x.to(dtype).to(tl.float32)


@triton.jit
def _inverse_rms(x, eps, D: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)


@triton.jit
def _weighted(unit, weight_ptr, lanes, D: tl.constexpr):
    dtype = weight_ptr.dtype.element_ty
    return _rounded(_rounded(unit, dtype) * _load(weight_ptr, lanes, lanes < D), dtype)


@triton.jit
def _normed(x, weight_ptr, lanes, eps, D: tl.constexpr):
    return _weighted(x * _inverse_rms(x, eps, D), weight_ptr, lanes, D)


@triton.jit
def _read(
    unit, weight_ptr, out_ptr, values_ptr, scales_ptr, rows, tokens,
    D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if weight_ptr is not None:
        lanes = tl.arange(0, BLOCK)[None, :]
        out = _weighted(unit, weight_ptr, lanes, D)
        tl.store(out_ptr + rows * D + lanes, out.to(out_ptr.dtype.element_ty), (rows < tokens) & (lanes < D))
        if values_ptr is not None:
            store_quantized(out, values_ptr, scales_ptr, rows, tokens, D, ROWS, BLOCK)


@triton.jit(do_not_specialize=["tokens"])
def _sandwich_kernel(
    y_ptr, slot_weights_ptr, y_weight_ptr, beside_ptr, beside_weight_ptr, post_ptr, residual_ptr, gain_ptr,
    stream_ptr, weight0_ptr, weight1_ptr, weight2_ptr, out0_ptr, out1_ptr, out2_ptr,
    values0_ptr, scales0_ptr, values1_ptr, scales1_ptr, values2_ptr, scales2_ptr,
    tokens, eps, S: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    dtype = stream_ptr.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    offsets, inside = rows * D + lanes, (rows < tokens) & (lanes < D)
    if slot_weights_ptr is not None:
        y = _rounded(sum_slots(y_ptr, slot_weights_ptr, rows, lanes, inside, tokens, S, D), dtype)
    else:
        y = _load(y_ptr, offsets, inside)
    if beside_ptr is not None:
        beside = _normed(_load(beside_ptr, offsets, inside), beside_weight_ptr, lanes, eps, D)
        y = _rounded(_normed(y, y_weight_ptr, lanes, eps, D) + beside, dtype)
    stream = _rounded(_normed(y, post_ptr, lanes, eps, D) + _load(residual_ptr, offsets, inside), dtype)
    if gain_ptr is not None:
        stream = _rounded(stream * _load(gain_ptr, rows, rows < tokens), dtype)
    tl.store(stream_ptr + offsets, stream.to(dtype), inside)
    unit = stream * _inverse_rms(stream, eps, D)
    _read(unit, weight0_ptr, out0_ptr, values0_ptr, scales0_ptr, rows, tokens, D, ROWS, BLOCK)
    _read(unit, weight1_ptr, out1_ptr, values1_ptr, scales1_ptr, rows, tokens, D, ROWS, BLOCK)
    _read(unit, weight2_ptr, out2_ptr, values2_ptr, scales2_ptr, rows, tokens, D, ROWS, BLOCK)


@triton.jit
def _pull(pulled, dweight, grad_ptr, weight_ptr, unit, offsets, lanes, inside, D: tl.constexpr):
    """Adds a reader's part to the gradients of the normalised stream and of its own weight."""
    if weight_ptr is not None:
        grad = _load(grad_ptr, offsets, inside)
        pulled += grad * _load(weight_ptr, lanes, lanes < D)
        dweight += tl.where(inside, grad * unit, 0.0)  # rows past the end are 0 · inf if eps is 0
    return pulled, dweight


@triton.jit
def _through_norm(grad, unit, scale, D: tl.constexpr):
    return scale * (grad - unit * (tl.sum(grad * unit, 1, keep_dims=True) / D))


@triton.jit
def _store_partial(row_ptr, dweight, weight_ptr, lanes, D: tl.constexpr):
    if weight_ptr is not None:
        tl.store(row_ptr + lanes, tl.sum(dweight, 0, keep_dims=True), lanes < D)


@triton.jit(do_not_specialize=["tokens"])
def _sandwich_backward_kernel(
    grad_ptr, y_ptr, post_ptr, stream_ptr, gain_ptr, weight0_ptr, weight1_ptr, weight2_ptr,
    grad0_ptr, grad1_ptr, grad2_ptr, dy_ptr, dresidual_ptr, partials_ptr, tokens, eps,
    W: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    dtype = dy_ptr.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    lanes, zeros = tl.arange(0, BLOCK)[None, :], tl.zeros((ROWS, BLOCK), tl.float32)
    dpost, dweight0, dweight1, dweight2 = zeros, zeros, zeros, zeros
    for first in range(program * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        offsets, inside = rows * D + lanes, (rows < tokens) & (lanes < D)
        stream = _load(stream_ptr, offsets, inside)
        scale = _inverse_rms(stream, eps, D)
        unit = stream * scale
        pulled, dweight0 = _pull(zeros, dweight0, grad0_ptr, weight0_ptr, unit, offsets, lanes, inside, D)
        pulled, dweight1 = _pull(pulled, dweight1, grad1_ptr, weight1_ptr, unit, offsets, lanes, inside, D)
        pulled, dweight2 = _pull(pulled, dweight2, grad2_ptr, weight2_ptr, unit, offsets, lanes, inside, D)
        grad = _through_norm(pulled, unit, scale, D) + _load(grad_ptr, offsets, inside)
        if gain_ptr is not None:
            grad *= _load(gain_ptr, rows, rows < tokens)
        tl.store(dresidual_ptr + offsets, grad.to(dtype), inside)
        y = _load(y_ptr, offsets, inside)
        scale = _inverse_rms(y, eps, D)
        dy = _through_norm(grad * _load(post_ptr, lanes, lanes < D), y * scale, scale, D)
        tl.store(dy_ptr + offsets, dy.to(dtype), inside)
        dpost += tl.where(inside, grad * y * scale, 0.0)
    if partials_ptr is not None:
        partials_ptr += program * (W * D)
        _store_partial(partials_ptr, dpost, post_ptr, lanes, D)
        _store_partial(partials_ptr + D, dweight0, weight0_ptr, lanes, D)
        _store_partial(partials_ptr + 2 * D, dweight1, weight1_ptr, lanes, D)
        _store_partial(partials_ptr + 3 * D, dweight2, weight2_ptr, lanes, D)


def _filled(tensors: Sequence[Tensor | None], count: int = MOST_READERS) -> list[Tensor | None]:
    """So many arguments of a kernel: the tensors, each contiguous, and then None."""
    return [None if x is None else x.contiguous() for x in tensors] + [None] * (count - len(tensors))


def sandwich_norm(
    y: Tensor,
    weights_TS: Tensor | None,
    branches: list[Tensor],
    post_D: Tensor,
    residual_TD: Tensor,
    gain_T: Tensor | None,
    readers: list[Tensor],
    eps: float,
    quantizes: int,
) -> list[Tensor]:
    (tokens, width), slots = residual_TD.shape, 1 if weights_TS is None else y.shape[1]
    stream_TD, *outs = (y.new_empty(tokens, width) for _ in range(1 + len(readers)))
    quantized = [part for _ in range(quantizes) for part in empty_quantized(stream_TD)]
    tile = row_tile(padded(width) if quantizes else width)
    with on_device(y):
        _sandwich_kernel[(triton.cdiv(tokens, tile["ROWS"]),)](
            *_filled([y, weights_TS, *branches], 5), *_filled([post_D, residual_TD, gain_T], 3), stream_TD,
            *_filled(readers), *_filled(outs), *_filled(quantized, 2 * MOST_READERS),
            tokens, eps, slots, width, **tile,
        )  # fmt: skip
    return [stream_TD, *outs, *quantized]


def sandwich_norm_backward(
    grad_TD: Tensor,
    reader_grads: list[Tensor],
    y_TD: Tensor,
    post_D: Tensor,
    stream_TD: Tensor,
    gain_T: Tensor | None,
    readers: list[Tensor],
    eps: float,
    weight_grad: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, width), rows = y_TD.shape, 1 + len(readers)
    dy_TD, dresidual_TD, tile = y_TD.new_empty(tokens, width), y_TD.new_empty(tokens, width), row_tile(width)
    programs = min(triton.cdiv(tokens, tile["ROWS"]), MAX_PARTIALS)
    partials_PWD = y_TD.new_empty(programs, rows, width, dtype=torch.float32) if weight_grad else None
    with on_device(y_TD):
        _sandwich_backward_kernel[(programs,)](
            *_filled([grad_TD, y_TD, post_D, stream_TD, gain_T], 5), *_filled(readers),
            *_filled(reader_grads), dy_TD, dresidual_TD, partials_PWD, tokens, eps, rows, width, **tile,
        )  # fmt: skip
    dweights_WD = y_TD.new_empty(0, width) if partials_PWD is None else partials_PWD.sum(0).to(y_TD.dtype)
    return dy_TD, dresidual_TD, dweights_WD
