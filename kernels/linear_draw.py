"""Twin of ops/reference/linear_draw.py. R rows, C logits from token `first` on, N spans in all.

Both products are cuBLAS's. One kernel for them all would need a tile's whole [rows, hidden] sum in registers,
which at a hidden size of 2,816 leaves room for about 16 rows, and so would read the table for every 16.
"""

import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels import constants
from canvasanneal.kernels.choosing import pick, uniform
from canvasanneal.kernels.launch import on_device
from canvasanneal.kernels.logits import capped

_FAINTEST = tl.constexpr(constants.FAINTEST)
_PART = 64  # a span's token is found by its part, and then within that, which saves a scan over the span


@triton.jit
def _gap(z, peak, scale, softcap, CAPPED: tl.constexpr):
    """NaN stays NaN, which `tl.clamp` does not promise."""
    gap = (capped(z, softcap, CAPPED) - peak) * scale
    return tl.where(gap < _FAINTEST, _FAINTEST, tl.where(gap > 0, 0.0, gap))


@triton.jit
def _weigh(gap):
    return tl.where(gap <= _FAINTEST, 0.0, tl.exp(gap))


@triton.jit
def _load(row_ptr, columns, size):
    return tl.load(row_ptr + columns, columns < size, float("-inf")).to(tl.float32)


@triton.jit
def _draw_in_span(gaps, masses, share, PARTS: tl.constexpr, PART: tl.constexpr):
    """The drawn token's place in the span, and its gap. `masses` are those of the parts."""
    parts, part = tl.arange(0, PARTS), pick(masses, share, PARTS)
    left = share * tl.sum(masses, 0) - tl.sum(tl.where(parts < part, masses, 0.0), 0)
    own_gaps = tl.sum(tl.where(parts[:, None] == part, gaps, 0.0), 0)
    weights = _weigh(own_gaps)
    lane = pick(weights, left / tl.maximum(tl.sum(weights, 0), 1e-30), PART)
    return part * PART + lane, tl.sum(tl.where(tl.arange(0, PART) == lane, own_gaps, 0.0), 0)


@triton.jit(do_not_specialize=["first", "spans"])
def _weigh_chunk_kernel(
    logits_ptr, size, first, bits_ptr, scale_ptr, softcap,
    best_ptr, argmax_ptr, decay_ptr, peaks_ptr, masses_ptr, moments_ptr, tokens_ptr, gaps_ptr, spans,
    CAPPED: tl.constexpr, SPAN: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """A program takes a row. It finds the best logit, and then reads the row again from the L2 cache."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr, old_best, scale = logits_ptr + row * size, tl.load(best_ptr + row), tl.load(scale_ptr + row)
    tile = tl.arange(0, SPAN // PART)[:, None] * PART + tl.arange(0, PART)[None, :]

    best, start = old_best, tl.full([], 0, tl.int32)
    while start < size:
        z = _load(row_ptr, tl.multiple_of(start, SPAN) + tile, size)
        own_best = tl.max(z)
        if own_best > best:
            best = own_best
            tl.store(argmax_ptr + row, first + start + tl.min(tl.where(z == best, tile, SPAN)))
        start += SPAN

    peak, share = capped(best, softcap, CAPPED), uniform(tl.load(bits_ptr + row))
    start = tl.full([], 0, tl.int32)
    while start < size:
        columns = tl.multiple_of(start, SPAN) + tile
        gaps = _gap(_load(row_ptr, columns, size), peak, scale, softcap, CAPPED)
        gaps = tl.where(columns < size, gaps, _FAINTEST)
        weights = _weigh(gaps)
        tl.debug_barrier()  # every thread has read what is now overwritten
        tl.store(row_ptr + columns, weights.to(logits_ptr.dtype.element_ty), columns < size)
        masses, at = tl.sum(weights, 1), row * spans + (first + start) // SPAN
        tl.store(peaks_ptr + at, peak)
        tl.store(masses_ptr + at, tl.sum(masses, 0))
        tl.store(moments_ptr + at, tl.sum(weights * gaps))
        drawn, gap = _draw_in_span(gaps, masses, share, SPAN // PART, PART)
        tl.store(tokens_ptr + at, first + start + drawn)
        tl.store(gaps_ptr + at, gap)
        start += SPAN
    tl.store(best_ptr + row, best)
    tl.store(decay_ptr + row, _weigh(_gap(old_best, peak, scale, softcap, CAPPED)))


def weigh_chunk(
    logits_RC: Tensor, first: int, bits_R: Tensor, scale_R: Tensor, softcap: float, tally: tuple[Tensor, ...]
) -> None:
    rows, size = logits_RC.shape
    with on_device(logits_RC):
        _weigh_chunk_kernel[(rows,)](
            logits_RC, size, first, bits_R, scale_R, softcap, *tally, tally[-1].shape[1],
            CAPPED=softcap > 0, SPAN=constants.SPAN, PART=_PART,
        )  # fmt: skip
