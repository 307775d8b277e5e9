"""Reading [A, B, V] logits of any strides as R = A·B rows of N spans.

A program takes one span, so that a few rows still fill the GPU; a second kernel merges a row's spans.
"""

import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.constants import SPAN

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the floor of a peak, so that -inf − peak is not NaN


def layout(logits_ABV: Tensor) -> tuple[int, ...]:
    """The arguments `inner, outer_stride, inner_stride, stride, size` of a kernel."""
    return logits_ABV.shape[1], *logits_ABV.stride(), logits_ABV.shape[2]


def span_tile(size: int) -> tuple[int, int]:
    """How many spans a row has, and their width. With 4 warps a thread keeps 32 logits in flight."""
    return triton.cdiv(size, SPAN), min(SPAN, triton.next_power_of_2(size))


@triton.jit
def locate_span(size, SPAN: tl.constexpr):
    """This program's row and columns. The grid has one axis, since the others end at 65,535."""
    program, spans = tl.program_id(0), tl.cdiv(size, SPAN)
    return (program // spans).to(tl.int64), program % spans * SPAN + tl.arange(0, SPAN)


@triton.jit
def row_start(logits_ptr, row, inner, outer_stride, inner_stride):
    return logits_ptr + row // inner * outer_stride + row % inner * inner_stride


@triton.jit
def load_logits(row_ptr, columns, stride, inside):
    return tl.load(row_ptr + columns.to(tl.int64) * stride, inside, float("-inf")).to(tl.float32)


@triton.jit
def reduce_span(z, scale=1.0):
    """The peak of z and its mass, Σ exp((z − peak)·scale)."""
    peak = tl.maximum(tl.max(z, 0), LOWEST)
    return peak, tl.sum(tl.exp((z - peak) * scale), 0)


@triton.jit
def merge_spans(peaks, masses, scale=1.0):
    peak = tl.max(peaks, 0)
    return peak, tl.sum(masses * tl.exp((peaks - peak) * scale), 0)


@triton.jit
def capped(z, softcap, CAPPED: tl.constexpr):
    """softcap · tanh(z / softcap), within 1e-6 of its value, or z without `CAPPED`.

    Near 0 the exponential form cancels, so a series serves there. The GPU's own tanh has only 11 bits.
    """
    if CAPPED:
        x = z * (1 / softcap)
        small = tl.abs(x) < 0.25
        square = tl.where(small, x, 0.0) * tl.where(small, x, 0.0)
        series = ((square * (-17 / 315) + 2 / 15) * square - 1 / 3) * square + 1
        decay = tl.exp2(tl.abs(x) * -2.8853900817779268)
        z = tl.where(small, z * series, tl.where(x < 0, -softcap, softcap) * ((1 - decay) / (1 + decay)))
    return z
