"""Attention over ranges of keys. T queries, U keys, H heads, G key heads, R = H / G, K head width, S ranges.

A row is one query under one of the R heads that share a key head, so those heads and neighbouring queries
share each load of a key. A query's ranges are disjoint, so the S slots are taken one after another, and in
each a row has one range. A tile of BM rows walks the stretches that its ranges cover, BN keys at a time, and
reads nothing from the gaps between them. Ranges are clipped to the keys that exist.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.launch import dense_rows, on_device
from canvasanneal.kernels.tiles import Tile, attention_backward_tiles, attention_tiles
from canvasanneal.kernels.tuning import band, launch_tuned

_LOG2_E = tl.constexpr(1.4426950408889634)
_SCAN = tl.constexpr(128)  # tiles of rows whose bounds a key tile examines at a time


@triton.jit
def _locate(tile, R: tl.constexpr, BM: tl.constexpr):
    """The query and the head of each row of a tile, under this program's key head."""
    rows = tile * BM + tl.arange(0, BM)
    return (rows // R).to(tl.int64), (tl.program_id(1) * R + rows % R).to(tl.int64)


@triton.jit
def _load_rows(pointer, offsets, real, K: tl.constexpr, BK: tl.constexpr):
    lanes = tl.arange(0, BK)[None, :]
    return tl.load(pointer + offsets[:, None] + lanes, real[:, None] & (lanes < K), 0.0)


@triton.jit
def _store_rows(pointer, offsets, real, values, K: tl.constexpr, BK: tl.constexpr):
    lanes = tl.arange(0, BK)[None, :]
    values = values.to(pointer.dtype.element_ty)
    tl.store(pointer + offsets[:, None] + lanes, values, real[:, None] & (lanes < K))


@triton.jit
def _load_ranges(spans_ptr, token, slot, tokens, keys, slots):
    """Each row's range in a slot. An empty one becomes (keys, 0), which no minimum or maximum picks."""
    pointers = spans_ptr + (token * slots + slot) * 2
    start = tl.maximum(tl.load(pointers, token < tokens, 0), 0)
    end = tl.minimum(tl.load(pointers + 1, token < tokens, 0), keys)
    return tl.where(start < end, start, keys), tl.where(start < end, end, 0)


@triton.jit
def _stretch_end(start, end, low):
    """The first key after `low` that no range covers."""
    high, reach = low, tl.max(tl.where(start <= low, end, 0))
    while reach > high:
        high, reach = reach, tl.max(tl.where(start <= reach, end, 0))
    return high


@triton.jit
def _first_from(values, least, otherwise):
    return tl.min(tl.where(values >= least, values, otherwise))


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens", "keys", "slots"])
def _block_attention_kernel(
    q_ptr, k_ptr, v_ptr, spans_ptr, out_ptr, lse_ptr,
    q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride, tokens, keys, slots,
    H: tl.constexpr, R: tl.constexpr, K: tl.constexpr, SCALE: tl.constexpr,
    BK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    token, head = _locate(tl.program_id(0), R, BM)
    q = _load_rows(q_ptr, token * q_stride + head * q_head_stride, token < tokens, K, BK)
    k_ptr += tl.program_id(1).to(tl.int64) * k_head_stride
    v_ptr += tl.program_id(1).to(tl.int64) * v_head_stride
    peak = tl.full((BM,), -3e38, tl.float32)  # finite, so that a row with no key so far stays free of NaN
    mass, total = tl.zeros((BM,), tl.float32), tl.zeros((BM, BK), tl.float32)
    for slot in range(slots):
        start, end = _load_ranges(spans_ptr, token, slot, tokens, keys, slots)
        low = tl.min(start)
        while low < keys:
            high = _stretch_end(start, end, low)
            stop = tl.minimum(end, high)  # the last tile may reach into the next stretch
            for first in range(low, high, BN):
                key = first + tl.arange(0, BN)
                k = _load_rows(k_ptr, key.to(tl.int64) * k_stride, key < high, K, BK)
                v = _load_rows(v_ptr, key.to(tl.int64) * v_stride, key < high, K, BK)
                seen = (start[:, None] <= key[None, :]) & (key[None, :] < stop[:, None])
                scores = tl.where(seen, _dot(q, k.T) * (SCALE * _LOG2_E), float("-inf"))
                top = tl.maximum(peak, tl.max(scores, 1))
                weights, shrink = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
                peak, mass = top, mass * shrink + tl.sum(weights, 1)
                total = _dot(weights, v, total * shrink[:, None])
            low = _first_from(start, high, keys)
    peak, mass = tl.where(mass == 0, 0.0, peak), tl.where(mass == 0, 1.0, mass)
    _store_rows(out_ptr, (token * H + head) * K, token < tokens, total / mass[:, None], K, BK)
    tl.store(lse_ptr + token * H + head, (peak + tl.log2(mass)) / _LOG2_E, token < tokens)


@triton.jit(do_not_specialize=["tokens", "keys", "slots"])
def _block_dq_kernel(
    q_ptr, k_ptr, v_ptr, spans_ptr, grad_ptr, out_ptr, lse_ptr, mean_ptr, dq_ptr,
    q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride, tokens, keys, slots,
    H: tl.constexpr, R: tl.constexpr, K: tl.constexpr, SCALE: tl.constexpr,
    BK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Also writes each row's grad · out, the weighted mean of its weights' gradients."""
    token, head = _locate(tl.program_id(0), R, BM)
    place, real = token * H + head, token < tokens
    q = _load_rows(q_ptr, token * q_stride + head * q_head_stride, real, K, BK)
    grad = _load_rows(grad_ptr, place * K, real, K, BK)
    mean = tl.sum(grad.to(tl.float32) * _load_rows(out_ptr, place * K, real, K, BK).to(tl.float32), 1)
    tl.store(mean_ptr + place, mean, real)
    shift = tl.load(lse_ptr + place, real, 0.0) * _LOG2_E
    k_ptr += tl.program_id(1).to(tl.int64) * k_head_stride
    v_ptr += tl.program_id(1).to(tl.int64) * v_head_stride
    dq = tl.zeros((BM, BK), tl.float32)
    for slot in range(slots):
        start, end = _load_ranges(spans_ptr, token, slot, tokens, keys, slots)
        low = tl.min(start)
        while low < keys:
            high = _stretch_end(start, end, low)
            stop = tl.minimum(end, high)  # the last tile may reach into the next stretch
            for first in range(low, high, BN):
                key = first + tl.arange(0, BN)
                k = _load_rows(k_ptr, key.to(tl.int64) * k_stride, key < high, K, BK)
                v = _load_rows(v_ptr, key.to(tl.int64) * v_stride, key < high, K, BK)
                seen = (start[:, None] <= key[None, :]) & (key[None, :] < stop[:, None])
                scores = tl.where(seen, _dot(q, k.T) * (SCALE * _LOG2_E) - shift[:, None], float("-inf"))
                dq = _dot(tl.exp2(scores) * (_dot(grad, v.T) - mean[:, None]), k, dq)
            low = _first_from(start, high, keys)
    _store_rows(dq_ptr, place * K, real, dq * SCALE, K, BK)


@triton.jit(do_not_specialize=["tokens", "keys", "slots"])
def _block_bounds_kernel(spans_ptr, bounds_ptr, tokens, keys, slots, R: tl.constexpr, BM: tl.constexpr):
    """bounds[slot, tile] is the least start and the greatest end among a tile's rows."""
    token, _ = _locate(tl.program_id(0), R, BM)
    bounds_ptr += tl.program_id(0) * 2
    for slot in range(slots):
        start, end = _load_ranges(spans_ptr, token, slot, tokens, keys, slots)
        tl.store(bounds_ptr, tl.min(start))
        tl.store(bounds_ptr + 1, tl.max(end))
        bounds_ptr += tl.num_programs(0) * 2


@triton.jit(do_not_specialize=["tokens", "keys", "slots"])
def _block_dkv_kernel(
    q_ptr, k_ptr, v_ptr, spans_ptr, grad_ptr, lse_ptr, mean_ptr, bounds_ptr, dk_ptr, dv_ptr,
    q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride, tokens, keys, slots,
    H: tl.constexpr, R: tl.constexpr, K: tl.constexpr, SCALE: tl.constexpr,
    BK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Owns BN keys, and walks the runs of tiles whose bounds meet them. Scores are [key, row] here."""
    left, key_head = tl.program_id(0) * BN, tl.program_id(1).to(tl.int64)
    key, count = left + tl.arange(0, BN), tl.cdiv(tokens * R, BM)
    k = _load_rows(k_ptr + key_head * k_head_stride, key.to(tl.int64) * k_stride, key < keys, K, BK)
    v = _load_rows(v_ptr + key_head * v_head_stride, key.to(tl.int64) * v_stride, key < keys, K, BK)
    dk, dv = tl.zeros((BN, BK), tl.float32), tl.zeros((BN, BK), tl.float32)
    for slot in range(slots):
        for scanned in range(0, count, _SCAN):
            numbers, limit = scanned + tl.arange(0, _SCAN), scanned + _SCAN
            meets = tl.load(bounds_ptr + numbers * 2, numbers < count, 0) < left + BN
            meets &= tl.load(bounds_ptr + numbers * 2 + 1, numbers < count, 0) > left
            low = tl.min(tl.where(meets, numbers, limit))
            while low < limit:
                high = _first_from(tl.where(meets, limit, numbers), low, limit)
                for tile in range(low, high):
                    token, head = _locate(tile, R, BM)
                    place, real = token * H + head, token < tokens
                    q = _load_rows(q_ptr, token * q_stride + head * q_head_stride, real, K, BK)
                    grad = _load_rows(grad_ptr, place * K, real, K, BK)
                    shift = tl.load(lse_ptr + place, real, 0.0)[None, :] * _LOG2_E
                    mean = tl.load(mean_ptr + place, real, 0.0)[None, :]
                    start, end = _load_ranges(spans_ptr, token, slot, tokens, keys, slots)
                    seen = (start[None, :] <= key[:, None]) & (key[:, None] < end[None, :])
                    scores = tl.where(seen, _dot(k, q.T) * (SCALE * _LOG2_E) - shift, float("-inf"))
                    weights = tl.exp2(scores)
                    dv = _dot(weights, grad, dv)
                    # Chosen, not only multiplied by zero: a key that nobody sees may hold NaN.
                    dk = _dot(tl.where(seen, weights * (_dot(v, grad.T) - mean), 0.0), q, dk)
                low = _first_from(tl.where(meets, numbers, limit), high, limit)
        bounds_ptr += count * 2
    offsets = (key.to(tl.int64) * (H // R) + key_head) * K
    _store_rows(dk_ptr, offsets, key < keys, dk * SCALE, K, BK)
    _store_rows(dv_ptr, offsets, key < keys, dv, K, BK)


def _options(tile: Tile, q_THK: Tensor, k_UGK: Tensor, scale: float) -> dict[str, Any]:
    _, heads, width = q_THK.shape
    sizes = {"H": heads, "R": heads // k_UGK.shape[1], "K": width, "SCALE": scale}
    # Without a stated limit, ptxas spills a few registers to reach a round count.
    return {**sizes, "maxnreg": 255, **tile.options()}


def _row_grid(q_THK: Tensor, options: dict[str, int]) -> tuple[int, int]:
    return triton.cdiv(len(q_THK) * options["R"], options["BM"]), options["H"] // options["R"]


def _inputs(q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, spans_TS2: Tensor) -> tuple[tuple, tuple]:
    """The tensors that open a kernel's arguments, and the strides and sizes that close them."""
    heads = [dense_rows(x) for x in (q_THK, k_UGK, v_UGK)]
    strides = [stride for x in heads for stride in x.stride()[:2]]
    return (*heads, spans_TS2.contiguous()), (*strides, len(q_THK), len(k_UGK), spans_TS2.shape[1])


def block_attention(
    q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, spans_TS2: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out_THK, lse_TH = q_THK.new_empty(q_THK.shape), q_THK.new_empty(q_THK.shape[:2], dtype=torch.float32)
    tensors, sizes = _inputs(q_THK, k_UGK, v_UGK, spans_TS2)

    def launch(tile: Tile) -> None:
        options = _options(tile, q_THK, k_UGK, scale)
        _block_attention_kernel[_row_grid(q_THK, options)](*tensors, out_THK, lse_TH, *sizes, **options)

    (tokens, heads, width), (keys, key_heads, _) = q_THK.shape, k_UGK.shape
    kernel = f"block attention, {q_THK.dtype}, {heads} heads over {key_heads} of {width}"
    bands = f"{band(tokens, 64, 8192)} queries, {band(keys, 1024, 8192)} keys"
    # The online softmax rounds after each tile of keys.
    launch_tuned(kernel, bands, attention_tiles(q_THK), launch, (out_THK, lse_TH), same_bits=False)
    return out_THK, lse_TH


def block_attention_backward(
    grad_THK: Tensor,
    q_THK: Tensor,
    k_UGK: Tensor,
    v_UGK: Tensor,
    spans_TS2: Tensor,
    out_THK: Tensor,
    lse_TH: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dq_THK, dk_UGK, dv_UGK = (x.new_empty(x.shape) for x in (q_THK, k_UGK, v_UGK))
    grad_THK, lse_TH, mean_TH = grad_THK.contiguous(), lse_TH.contiguous(), lse_TH.new_empty(lse_TH.shape)
    tensors, sizes = _inputs(q_THK, k_UGK, v_UGK, spans_TS2)
    by_rows, by_keys = (_options(tile, q_THK, k_UGK, scale) for tile in attention_backward_tiles(q_THK))
    row_tiles, key_heads = _row_grid(q_THK, by_keys)
    bounds = spans_TS2.new_empty(spans_TS2.shape[1], row_tiles, 2)
    with on_device(q_THK):
        _block_dq_kernel[_row_grid(q_THK, by_rows)](
            *tensors, grad_THK, out_THK.contiguous(), lse_TH, mean_TH, dq_THK, *sizes, **by_rows
        )
        _block_bounds_kernel[(row_tiles,)](
            tensors[3], bounds, *sizes[-3:], by_keys["R"], by_keys["BM"], num_warps=1
        )
        _block_dkv_kernel[triton.cdiv(len(k_UGK), by_keys["BN"]), key_heads](
            *tensors, grad_THK, lse_TH, mean_TH, bounds, dk_UGK, dv_UGK, *sizes, **by_keys
        )
    return dq_THK, dk_UGK, dv_UGK
