"""How one program chooses a row's token, given the masses of its spans. See ops/reference/sampling.py."""

import triton
import triton.language as tl

from canvasanneal.kernels.logits import load_logits


@triton.jit
def load_allowed(row_ptr, columns, stride, size, mask_id):
    # The mask token is dropped after the load, whose own mask then stays regular enough to vectorise.
    return tl.where(columns == mask_id, float("-inf"), load_logits(row_ptr, columns, stride, columns < size))


@triton.jit
def temper(gap, temperature):
    """exp(gap / temperature) for gap ≤ 0. At temperature 0, the best entries weigh 1 and the rest 0."""
    scale = 1.4426950408889634 / tl.maximum(temperature, 1e-37)
    return tl.exp2(gap * scale)


@triton.jit
def splitmix64(key):
    bits = (key + 1).to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return (bits ^ (bits >> 31)).to(tl.int64, bitcast=True)


@triton.jit
def uniform(bits):
    return (bits & 0xFFFFFF).to(tl.float32) / 16777216


@triton.jit
def pick(weights, share, COUNT: tl.constexpr):
    """The first entry whose running sum passes `share` of the total.

    A parallel scan rounds differently from the total, so the choice is held to entries that have weight.
    """
    lanes = tl.arange(0, COUNT)
    last = tl.max(tl.where(weights > 0, lanes, 0), 0)
    passed = (tl.cumsum(weights, 0) > share * tl.sum(weights, 0)) & (weights > 0)
    return tl.min(tl.where(passed, lanes, last), 0)


@triton.jit
def _between(low, high):
    """A pivot in [low, high)."""
    middle = low * 0.5 + high * 0.5
    return tl.where((middle >= low) & (middle < high), middle, low)


@triton.jit
def _split(z, pivot):
    """How many values pass the pivot, the least of those, and the greatest of the rest."""
    passes = z > pivot
    least = tl.min(tl.where(passes, z, float("inf")))
    return tl.sum(passes.to(tl.int32)), least, tl.max(tl.where(passes, float("-inf"), z))


@triton.jit
def _kth_best(row_ptr, stride, size, mask_id, best, k, SPAN: tl.constexpr):
    """One pass keeps each lane's three best logits, and a bisection finds the k-th of the first two.

    That is the answer unless a lane's third lies above it. Only then does the bisection go on over the row.
    """
    first = tl.full([SPAN], float("-inf"), tl.float32)
    second, third, start = first, first, tl.full([], 0, tl.int32)
    while start < size:
        z = load_allowed(row_ptr, start + tl.arange(0, SPAN), stride, size, mask_id)
        third = tl.maximum(third, tl.minimum(second, z))
        second = tl.maximum(second, tl.minimum(first, z))
        first = tl.maximum(first, z)
        start += SPAN
    kept, low, high = tl.join(first, second), tl.full([], float("-inf"), tl.float32), best
    left_out = tl.max(third, 0)
    while low < high:
        count, above, below = _split(kept, _between(low, high))
        low, high = tl.where(count >= k, above, low), tl.where(count >= k, high, below)
    high = left_out
    while low < high:
        pivot, start = _between(low, high), tl.full([], 0, tl.int32)
        total, least, greatest = start, high, low
        while start < size:
            z = load_allowed(row_ptr, start + tl.arange(0, SPAN), stride, size, mask_id)
            count, above, below = _split(z, pivot)
            total, least, greatest = total + count, tl.minimum(least, above), tl.maximum(greatest, below)
            start += SPAN
        low, high = tl.where(total >= k, least, low), tl.where(total >= k, high, greatest)
    return low


@triton.jit
def _weights(z, best, temperature, floor, refused):
    return tl.where((z >= floor) & (z > refused), temper(z - best, temperature), 0.0)


@triton.jit
def _weigh_again(
    row_ptr, stride, size, mask_id, peaks_ptr, best, temperature, floor, refused,
    SPAN: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Each span's mass in the logits that reach `floor` and pass `refused`."""
    masses, span = tl.zeros([BLOCK_N], tl.float32), tl.full([], 0, tl.int32)
    while span * SPAN < size:
        peak = tl.load(peaks_ptr + span)
        if (peak >= floor) & (peak > refused):
            z = load_allowed(row_ptr, span * SPAN + tl.arange(0, SPAN), stride, size, mask_id)
            mass = tl.sum(_weights(z, best, temperature, floor, refused), 0)
            masses = tl.where(tl.arange(0, BLOCK_N) == span, mass, masses)
        span += 1
    return masses


@triton.jit
def truncated_draw(
    row_ptr, stride, size, mask_id, peaks_ptr, masses, best, temperature, top_p, top_k, key,
    SPAN: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    noisy, floor = temperature > 0, tl.full([], float("-inf"), tl.float32)
    refused, token, bits, pending = floor, tl.full([], 0, tl.int32), key, tl.full([], 1, tl.int1)
    if noisy & (top_k > 0) & (top_k < size):
        floor = _kth_best(row_ptr, stride, size, mask_id, best, top_k, SPAN)
        masses = _weigh_again(
            row_ptr, stride, size, mask_id, peaks_ptr, best, temperature, floor, refused, SPAN, BLOCK_N
        )
    nucleus = top_p * tl.sum(masses, 0)
    while pending:
        bits = tl.where(noisy, splitmix64(bits), 0)  # a share of 0 picks the first of the best
        start = pick(masses, uniform(bits >> 40), BLOCK_N) * SPAN
        z = load_allowed(row_ptr, start + tl.arange(0, SPAN), stride, size, mask_id)
        token = start + pick(_weights(z, best, temperature, floor, refused), uniform(bits), SPAN)
        pending = noisy & (top_p < 1)
        if pending:
            refused = load_logits(row_ptr, token, stride, token < size)
            masses = _weigh_again(
                row_ptr, stride, size, mask_id, peaks_ptr, best, temperature, floor, refused, SPAN, BLOCK_N
            )
            better = tl.sum(masses, 0)
            pending = (better >= nucleus) & (better > 0)
    return token
