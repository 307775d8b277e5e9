"""An adapter's terms, low · bᵀ, as more terms of a tile's sum. K an adapter's rank.

A product's outputs may be up to three parts, such as q, k and v. Each part has K columns of `low` to itself.
"""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl


@triton.jit
def add_update(total, low_rows, b_rows, parts, first, last, RANK: tl.constexpr):
    """`low_rows` [M, 1] and `b_rows` [1, N] point to rows. The columns' `parts` run from `first` to `last`.

    Callers apply the adapter's scale. Scaling `low` here would make it an operand in registers, which the
    sm_90 code of Triton 3.7.1 overwrites while the loop's last product is still reading it.
    """
    dtype = low_rows.dtype.element_ty
    TERMS: tl.constexpr = 16 if dtype == tl.float32 else 32  # at 64 the products spill registers on an A100
    STEPS: tl.constexpr = (RANK + TERMS - 1) // TERMS
    for step in range(first * STEPS, (last + 1) * STEPS):
        part, ranks = step // STEPS, step % STEPS * TERMS + tl.arange(0, TERMS)
        low = tl.load(low_rows + part * RANK + ranks[None, :], ranks[None, :] < RANK, 0.0)
        b = tl.load(b_rows + ranks[:, None], (ranks[:, None] < RANK) & (parts == part), 0.0)
        total = tl.dot(low, b, total, input_precision="ieee")
    return total


@triton.jit
def add_dense_update(
    total, low_ptr, b_ptr, rows, left,
    OUTPUTS: tl.constexpr, RANK: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
):  # fmt: skip
    """`total` plus the update of its tile: those `rows` of low, and the columns from `left` on."""
    BN: tl.constexpr = total.shape[1]
    LOWS: tl.constexpr = RANK * (1 + (SECOND < OUTPUTS) + (THIRD < OUTPUTS))
    columns = (left + tl.arange(0, BN)[None, :]) % OUTPUTS  # spare columns repeat the first ones
    low_rows, b_rows = low_ptr + rows[:, None] * LOWS, b_ptr + columns.to(tl.int64) * RANK
    if LOWS == RANK:
        total = add_update(total, low_rows, b_rows, 0, 0, 0, RANK)
    elif (BN - 1) & (SECOND | THIRD) == 0:  # a tile lies in one part, and needs no registers for a mask
        total = add_update(total, low_rows + _part(left, SECOND, THIRD) * RANK, b_rows, 0, 0, 0, RANK)
    else:
        first, last = _part(left, SECOND, THIRD), _part(tl.minimum(left + BN, OUTPUTS) - 1, SECOND, THIRD)
        total = add_update(total, low_rows, b_rows, _part(columns, SECOND, THIRD), first, last, RANK)
    return total


@triton.jit
def _part(column, SECOND: tl.constexpr, THIRD: tl.constexpr):
    return (column >= SECOND).to(tl.int32) + (column >= THIRD).to(tl.int32)


def part_starts(widths: Sequence[int], outputs: int) -> tuple[int, int]:
    """The columns at which the second and the third part start: `outputs` for a part that is not there."""
    second, third, *_ = *accumulate(widths), outputs, outputs
    return second, third
