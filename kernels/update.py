"""An adapter's terms, low · bᵀ, as more terms of a tile's sum. K an adapter's rank.

A product's outputs may be up to three parts, such as q, k and v. Each part has K columns of `low` to itself.
"""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl


@triton.jit
def add_update(total, low_rows, b_rows, parts, first, last, scale, RANK: tl.constexpr):
    """`low_rows` [M, 1] and `b_rows` [1, N] point to rows. The columns' `parts` run from `first` to `last`.

    A `scale` takes `low` through the registers, so callers that can apply it elsewhere give None.
    """
    dtype = low_rows.dtype.element_ty
    # The steps that spill no registers beside a full tile of sums.
    TERMS: tl.constexpr = 16 if dtype == tl.float32 else 64 if RANK >= 64 and scale is None else 32
    STEPS: tl.constexpr = (RANK + TERMS - 1) // TERMS
    for step in range(first * STEPS, (last + 1) * STEPS):
        part, ranks = step // STEPS, step % STEPS * TERMS + tl.arange(0, TERMS)
        low = tl.load(low_rows + part * RANK + ranks[None, :], ranks[None, :] < RANK, 0.0)
        b = tl.load(b_rows + ranks[:, None], (ranks[:, None] < RANK) & (parts == part), 0.0)
        if scale is not None:
            low = (low.to(tl.float32) * scale).to(dtype)
        total = tl.dot(low, b, total, input_precision="ieee")
    return total


@triton.jit
def add_dense_update(
    total, low_ptr, b_ptr, rows, left, scale,
    OUTPUTS: tl.constexpr, RANK: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
):  # fmt: skip
    """For the tile of those `rows` of low, and of the columns from `left` on."""
    BN: tl.constexpr = total.shape[1]
    LOWS: tl.constexpr = RANK * (1 + (SECOND < OUTPUTS) + (THIRD < OUTPUTS))
    columns = (left + tl.arange(0, BN)[None, :]) % OUTPUTS  # spare columns repeat the first ones
    low_rows, b_rows = low_ptr + rows[:, None] * LOWS, b_ptr + columns.to(tl.int64) * RANK
    if LOWS == RANK:
        total = add_update(total, low_rows, b_rows, 0, 0, 0, scale, RANK)
    else:
        first, last = _part(left, SECOND, THIRD), _part(tl.minimum(left + BN, OUTPUTS) - 1, SECOND, THIRD)
        total = add_update(total, low_rows, b_rows, _part(columns, SECOND, THIRD), first, last, scale, RANK)
    return total


@triton.jit
def _part(column, SECOND: tl.constexpr, THIRD: tl.constexpr):
    return (column >= SECOND).to(tl.int32) + (column >= THIRD).to(tl.int32)


def part_starts(widths: Sequence[int], outputs: int) -> tuple[int, int]:
    """The columns at which the second and the third part start: `outputs` for a part that is not there."""
    second, third, *_ = *accumulate(widths), outputs, outputs
    return second, third
