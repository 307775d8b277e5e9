"""Per-head RMSNorm and rotary embedding in one pass.

T tokens, H heads, K head width, P positions, J <= K / 2. A row is one head of one token, held as the two
halves that are rotated and the rest. C cells of a KV cache, G key-value heads, X = H + 2G.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.launch import dense_rows, on_device, row_tile
from canvasanneal.kernels.norm import MAX_PARTIALS


@triton.jit
def _load_halves(pointers, inside, J: tl.constexpr):
    return tl.load(pointers, inside, 0.0).to(tl.float32), tl.load(pointers + J, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(pointers, low, high, inside, J: tl.constexpr):
    tl.store(pointers, low.to(pointers.dtype.element_ty), inside)
    tl.store(pointers + J, high.to(pointers.dtype.element_ty), inside)


@triton.jit
def _load_angles(positions_ptr, cos_ptr, sin_ptr, token, tokens, table_rows, lanes, J: tl.constexpr):
    """A position outside the tables reads nothing and gives NaN."""
    position = tl.load(positions_ptr + token, token < tokens, 0)
    known = (position >= 0) & (position < table_rows)
    offsets, inside = position * J + lanes, known & (lanes < J)
    cos = tl.where(known, tl.load(cos_ptr + offsets, inside, 0.0), float("nan"))
    return cos, tl.load(sin_ptr + offsets, inside, 0.0)


@triton.jit
def _load_rest(row_pointers, real, J: tl.constexpr, K: tl.constexpr, REST: tl.constexpr):
    lanes = 2 * J + tl.arange(0, REST)[None, :]
    return tl.load(row_pointers + lanes, real & (lanes < K), 0.0).to(tl.float32)


@triton.jit
def _store_rest(row_pointers, rest, real, J: tl.constexpr, K: tl.constexpr, REST: tl.constexpr):
    lanes = 2 * J + tl.arange(0, REST)[None, :]
    tl.store(row_pointers + lanes, rest.to(row_pointers.dtype.element_ty), real & (lanes < K))


@triton.jit
def _locate_heads(program, H: tl.constexpr, ROWS: tl.constexpr):
    """The token and the head of each of a program's rows."""
    rows = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows // H, rows % H


@triton.jit
def _rotate_rows(
    x_rows, out_rows, real, weight_ptr, positions_ptr, cos_ptr, sin_ptr, token, tokens, table_rows, eps,
    K: tl.constexpr, J: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    dtype = out_rows.dtype.element_ty
    lanes = tl.arange(0, BLOCK)[None, :]
    inside = real & (lanes < J)
    low, high = _load_halves(x_rows + lanes, inside, J)
    cos, sin = _load_angles(positions_ptr, cos_ptr, sin_ptr, token, tokens, table_rows, lanes, J)
    if REST:
        rest = _load_rest(x_rows, real, J, K, REST)
    if weight_ptr is not None:
        weight_low, weight_high = _load_halves(weight_ptr + lanes, lanes < J, J)
        squares = tl.sum(low * low + high * high, 1, keep_dims=True)
        if REST:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        scale = tl.rsqrt(squares / K + eps)
        low = ((low * scale).to(dtype).to(tl.float32) * weight_low).to(dtype).to(tl.float32)
        high = ((high * scale).to(dtype).to(tl.float32) * weight_high).to(dtype).to(tl.float32)
        if REST:
            rest = (rest * scale).to(dtype).to(tl.float32) * _load_rest(weight_ptr, True, J, K, REST)
    _store_halves(out_rows + lanes, low * cos - high * sin, high * cos + low * sin, inside, J)
    if REST:
        _store_rest(out_rows, rest, real, J, K, REST)


@triton.jit(do_not_specialize=["tokens", "table_rows"])
def _rope_kernel(
    x_ptr, weight_ptr, positions_ptr, cos_ptr, sin_ptr, out_ptr,
    token_stride, head_stride, tokens, table_rows, eps, H: tl.constexpr, K: tl.constexpr, J: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    token, head = _locate_heads(tl.program_id(0), H, ROWS)
    _rotate_rows(
        x_ptr + token * token_stride + head * head_stride, out_ptr + (token * H + head) * K, token < tokens,
        weight_ptr, positions_ptr, cos_ptr, sin_ptr, token, tokens, table_rows, eps, K, J, BLOCK, REST,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "table_rows", "cells"])
def _rope_into_cache_kernel(
    qkv_ptr, q_weight_ptr, k_weight_ptr, positions_ptr, cos_ptr, sin_ptr, cells_ptr, keys_ptr, values_ptr,
    q_ptr, tokens, table_rows, cells, eps, H: tl.constexpr, G: tl.constexpr, WIDTH: tl.constexpr,
    CELL_STRIDE: tl.constexpr, VALUES_FROM_KEYS: tl.constexpr, NORMALIZES_VALUES: tl.constexpr,
    K: tl.constexpr, J: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    """The first programs take the queries, and the others the keys and their values."""
    TO_VALUES: tl.constexpr = 0 if VALUES_FROM_KEYS else G
    X: tl.constexpr = H + G + TO_VALUES
    key_program = tl.program_id(0) - tl.cdiv(tokens.to(tl.int64) * H, ROWS)
    if key_program < 0:
        token, head = _locate_heads(tl.program_id(0), H, ROWS)
        _rotate_rows(
            qkv_ptr + (token * X + head) * K, q_ptr + (token * H + head) * K, token < tokens,
            q_weight_ptr, positions_ptr, cos_ptr, sin_ptr, token, tokens, table_rows, eps, K, J, BLOCK, REST,
        )  # fmt: skip
    else:
        token, head = _locate_heads(key_program, G, ROWS)
        cell = tl.load(cells_ptr + token, token < tokens, -1)
        real = (cell >= 0) & (cell < cells)  # a cell outside the cache is not written
        k_rows, targets = qkv_ptr + (token * X + H + head) * K, cell * CELL_STRIDE + head * K
        _rotate_rows(
            k_rows, keys_ptr + targets, real,
            k_weight_ptr, positions_ptr, cos_ptr, sin_ptr, token, tokens, table_rows, eps, K, J, BLOCK, REST,
        )  # fmt: skip
        lanes = tl.arange(0, WIDTH)[None, :]
        inside = real & (lanes < K)
        values = tl.load(k_rows + TO_VALUES * K + lanes, inside, 0.0)
        if NORMALIZES_VALUES:
            wide = values.to(tl.float32)
            values = (wide * tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / K + eps)).to(values.dtype)
        tl.store(values_ptr + targets + lanes, values, inside)


@triton.jit(do_not_specialize=["tokens", "table_rows"])
def _rope_backward_kernel(
    grad_ptr, x_ptr, weight_ptr, positions_ptr, cos_ptr, sin_ptr, dx_ptr, partials_ptr,
    token_stride, head_stride, tokens, table_rows, eps, H: tl.constexpr, K: tl.constexpr, J: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)[None, :]
    dweight_low, dweight_high = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    if REST:
        dweight_rest = tl.zeros((ROWS, REST), tl.float32)
    for first in range(program * ROWS, tokens.to(tl.int64) * H, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        token, offsets = rows // H, rows * K + lanes
        inside = (token < tokens) & (lanes < J)
        grad_low, grad_high = _load_halves(grad_ptr + offsets, inside, J)
        cos, sin = _load_angles(positions_ptr, cos_ptr, sin_ptr, token, tokens, table_rows, lanes, J)
        dlow, dhigh = grad_low * cos + grad_high * sin, grad_high * cos - grad_low * sin
        if REST:
            drest = _load_rest(grad_ptr + rows * K, token < tokens, J, K, REST)
        if weight_ptr is not None:
            x_rows = x_ptr + token * token_stride + rows % H * head_stride
            low, high = _load_halves(x_rows + lanes, inside, J)
            weight_low, weight_high = _load_halves(weight_ptr + lanes, lanes < J, J)
            squares = tl.sum(low * low + high * high, 1, keep_dims=True)
            if REST:
                rest = _load_rest(x_rows, token < tokens, J, K, REST)
                squares += tl.sum(rest * rest, 1, keep_dims=True)
            scale = tl.rsqrt(squares / K + eps)
            low, high = low * scale, high * scale
            dweight_low += tl.where(inside, dlow * low, 0.0)
            dweight_high += tl.where(inside, dhigh * high, 0.0)
            dlow, dhigh = dlow * weight_low, dhigh * weight_high
            along = tl.sum(dlow * low + dhigh * high, 1, keep_dims=True) / K
            if REST:
                rest *= scale
                dweight_rest += tl.where(token < tokens, drest * rest, 0.0)
                drest *= _load_rest(weight_ptr, True, J, K, REST)
                along += tl.sum(drest * rest, 1, keep_dims=True) / K
                drest = scale * (drest - rest * along)
            dlow, dhigh = scale * (dlow - low * along), scale * (dhigh - high * along)
        _store_halves(dx_ptr + offsets, dlow, dhigh, inside, J)
        if REST:
            _store_rest(dx_ptr + rows * K, drest, token < tokens, J, K, REST)
    if partials_ptr is not None:
        sum_low, sum_high = tl.sum(dweight_low, 0, keep_dims=True), tl.sum(dweight_high, 0, keep_dims=True)
        _store_halves(partials_ptr + program * K + lanes, sum_low, sum_high, lanes < J, J)
        if REST:
            _store_rest(partials_ptr + program * K, tl.sum(dweight_rest, 0, keep_dims=True), True, J, K, REST)


def _tile(width: int, pairs: int) -> dict[str, int]:
    """REST holds the lanes that are not rotated. At 0, nothing is compiled for them."""
    rest = width - 2 * pairs
    lanes = {"BLOCK": triton.next_power_of_2(pairs), "REST": rest and triton.next_power_of_2(rest)}
    return row_tile(width // 2, 1024) | lanes | {"K": width, "J": pairs}


def qk_norm_rope(
    x_THK: Tensor, weight_K: Tensor | None, positions_T: Tensor, cos_PJ: Tensor, sin_PJ: Tensor, eps: float
) -> Tensor:
    tokens, heads, width = x_THK.shape
    x_THK, out_THK, tile = dense_rows(x_THK), x_THK.new_empty(x_THK.shape), _tile(width, cos_PJ.shape[1])
    with on_device(x_THK):
        _rope_kernel[(triton.cdiv(tokens * heads, tile["ROWS"]),)](
            x_THK, None if weight_K is None else weight_K.contiguous(),
            positions_T.contiguous(), cos_PJ.contiguous(), sin_PJ.contiguous(), out_THK,
            *x_THK.stride()[:2], tokens, len(cos_PJ), eps, heads, **tile,
        )  # fmt: skip
    return out_THK


def rope_into_cache(
    qkv_TXK: Tensor,
    q_weight_K: Tensor | None,
    k_weight_K: Tensor | None,
    positions_T: Tensor,
    cos_PJ: Tensor,
    sin_PJ: Tensor,
    eps: float,
    cells_T: Tensor,
    keys_CGK: Tensor,
    values_CGK: Tensor,
    values_from_keys: bool = False,
    normalizes_values: bool = False,
) -> Tensor:
    (tokens, heads, width), (cells, key_heads, _) = qkv_TXK.shape, keys_CGK.shape
    heads -= key_heads if values_from_keys else 2 * key_heads
    q_THK, tile = qkv_TXK.new_empty(tokens, heads, width), _tile(width, cos_PJ.shape[1])
    inputs = qkv_TXK, q_weight_K, k_weight_K, positions_T, cos_PJ, sin_PJ, cells_T
    programs = triton.cdiv(tokens * heads, tile["ROWS"]) + triton.cdiv(tokens * key_heads, tile["ROWS"])
    with on_device(qkv_TXK):
        _rope_into_cache_kernel[(programs,)](
            *(None if x is None else x.contiguous() for x in inputs), keys_CGK, values_CGK, q_THK,
            tokens, len(cos_PJ), cells, eps, heads, key_heads, triton.next_power_of_2(width),
            keys_CGK.stride(0), values_from_keys, normalizes_values, **tile,
        )  # fmt: skip
    return q_THK


def qk_norm_rope_backward(
    grad_THK: Tensor,
    x_THK: Tensor | None,
    weight_K: Tensor | None,
    positions_T: Tensor,
    cos_PJ: Tensor,
    sin_PJ: Tensor,
    eps: float,
    weight_grad: bool,
) -> tuple[Tensor, Tensor]:
    tokens, heads, width = grad_THK.shape
    dx_THK, tile = grad_THK.new_empty(grad_THK.shape), _tile(width, cos_PJ.shape[1])
    x_THK = dx_THK if x_THK is None else dense_rows(x_THK)  # read only beside a weight
    programs = min(triton.cdiv(tokens * heads, tile["ROWS"]), MAX_PARTIALS)
    partials = dx_THK.new_empty(programs, width, dtype=torch.float32) if weight_grad else None
    with on_device(dx_THK):
        _rope_backward_kernel[(programs,)](
            grad_THK.contiguous(), x_THK, None if weight_K is None else weight_K.contiguous(),
            positions_T.contiguous(), cos_PJ.contiguous(), sin_PJ.contiguous(), dx_THK, partials,
            *x_THK.stride()[:2], tokens, len(cos_PJ), eps, heads, **tile,
        )  # fmt: skip
    return dx_THK, dx_THK.new_empty(0) if partials is None else partials.sum(0).to(dx_THK.dtype)
