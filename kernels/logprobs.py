"""Twins of ops/reference/logprobs.py. R rows of N spans, G targets a row, C logits from token `first` on."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.launch import on_device
from canvasanneal.kernels.logits import (
    LOWEST,
    capped,
    layout,
    load_logits,
    locate_span,
    merge_spans,
    reduce_span,
    row_start,
    span_tile,
)


@triton.jit
def _load_targets(targets_ptr, row, G: tl.constexpr, BLOCK_G: tl.constexpr):
    """A row's targets, and whether any of them counts."""
    slots = tl.arange(0, BLOCK_G)
    targets = tl.load(targets_ptr + row * G + slots, slots < G, -1)
    return targets, tl.max(targets, 0) >= 0


@triton.jit(do_not_specialize=["inner"])
def _reduce_spans_kernel(
    logits_ptr, inner, outer_stride, inner_stride, stride, size, targets_ptr,
    softcap, scale_ptr, peaks_ptr, masses_ptr,
    CAPPED: tl.constexpr, G: tl.constexpr, BLOCK_G: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, columns = locate_span(size, SPAN)
    _, live = _load_targets(targets_ptr, row, G, BLOCK_G)
    row_ptr = row_start(logits_ptr, row, inner, outer_stride, inner_stride)
    z = load_logits(row_ptr, columns, stride, (columns < size) & live)
    if CAPPED:
        z = tl.where(columns < size, capped(z, softcap, CAPPED), float("-inf"))
    peak, mass = reduce_span(z, tl.load(scale_ptr + row))
    tl.store(peaks_ptr + tl.program_id(0), peak)
    tl.store(masses_ptr + tl.program_id(0), tl.where(live, mass, 1.0))


@triton.jit(do_not_specialize=["inner", "first", "spans"])
def _merge_and_pick_kernel(
    logits_ptr, inner, outer_stride, inner_stride, stride, size, targets_ptr, first,
    softcap, scale_ptr, peaks_ptr, masses_ptr, spans, picked_ptr, peak_ptr, mass_ptr,
    CAPPED: tl.constexpr, G: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row, lanes, slots = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_G)
    peaks = tl.load(peaks_ptr + row * spans + lanes, lanes < spans, LOWEST)
    masses = tl.load(masses_ptr + row * spans + lanes, lanes < spans, 0.0)
    peak, mass = merge_spans(peaks, masses, tl.load(scale_ptr + row))
    tl.store(peak_ptr + row, peak)
    tl.store(mass_ptr + row, mass)

    targets, _ = _load_targets(targets_ptr, row, G, BLOCK_G)
    columns = targets - first
    inside = (columns >= 0) & (columns < size)
    picked = load_logits(
        row_start(logits_ptr, row, inner, outer_stride, inner_stride), columns, stride, inside
    )
    tl.store(picked_ptr + row * G + slots, tl.where(inside, capped(picked, softcap, CAPPED), 0.0), slots < G)


@triton.jit(do_not_specialize=["inner", "first"])
def _logit_gradient_kernel(
    logits_ptr, inner, outer_stride, inner_stride, stride, size, targets_ptr, first,
    softcap, scale_ptr, peak_ptr, mass_ptr, grad_ptr, out_ptr,
    CAPPED: tl.constexpr, G: tl.constexpr, BLOCK_G: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, columns = locate_span(size, SPAN)
    slots = tl.arange(0, BLOCK_G)
    _, live = _load_targets(targets_ptr, row, G, BLOCK_G)
    row_ptr = row_start(logits_ptr, row, inner, outer_stride, inner_stride)
    z = capped(load_logits(row_ptr, columns, stride, (columns < size) & live), softcap, CAPPED)
    total = tl.sum(tl.load(grad_ptr + row * G + slots, slots < G, 0.0), 0)
    dz = tl.exp((z - tl.load(peak_ptr + row)) * tl.load(scale_ptr + row)) * (-total / tl.load(mass_ptr + row))
    # Repeated targets nearly cancel, so their terms meet in fp32 and are rounded once.
    for g in range(G):
        column = (tl.load(targets_ptr + row * G + g) - first).to(tl.int32)
        dz += tl.where(columns == column, tl.load(grad_ptr + row * G + g), 0.0)
    if CAPPED:
        tanh = z * (1 / softcap)
        dz *= 1 - tanh * tanh
    tl.store(out_ptr + row * size + columns, dz.to(out_ptr.dtype.element_ty), columns < size)


def _options(targets_RG: Tensor, softcap: float) -> dict[str, int]:
    group = targets_RG.shape[1]
    return {"CAPPED": softcap > 0, "G": group, "BLOCK_G": triton.next_power_of_2(max(group, 1))}


def reduce_logits(
    logits_ABC: Tensor, targets_RG: Tensor, first: int, softcap: float, scale_R: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rows, (spans, span), options = (
        len(targets_RG),
        span_tile(logits_ABC.shape[2]),
        _options(targets_RG, softcap),
    )
    picked_RG = torch.empty_like(targets_RG, dtype=torch.float32)
    peaks_RN, masses_RN = picked_RG.new_empty(rows, spans), picked_RG.new_empty(rows, spans)
    peak_R, mass_R = picked_RG.new_empty(rows), picked_RG.new_empty(rows)
    inputs = logits_ABC, *layout(logits_ABC), targets_RG
    with on_device(logits_ABC):
        _reduce_spans_kernel[(rows * spans,)](
            *inputs, softcap, scale_R, peaks_RN, masses_RN, SPAN=span, **options
        )
        _merge_and_pick_kernel[(rows,)](
            *inputs, first, softcap, scale_R, peaks_RN, masses_RN, spans, picked_RG, peak_R, mass_R,
            BLOCK_N=triton.next_power_of_2(spans), num_warps=1, **options,
        )  # fmt: skip
    return picked_RG, peak_R, mass_R


def write_logit_gradient(
    logits_ABC: Tensor,
    targets_RG: Tensor,
    first: int,
    softcap: float,
    scale_R: Tensor,
    peak_R: Tensor,
    mass_R: Tensor,
    grad_RG: Tensor,
    out_ABC: Tensor,
) -> None:
    spans, span = span_tile(logits_ABC.shape[2])
    with on_device(logits_ABC):
        _logit_gradient_kernel[(len(targets_RG) * spans,)](
            logits_ABC, *layout(logits_ABC), targets_RG, first, softcap,
            scale_R, peak_R, mass_R, grad_RG, out_ABC, SPAN=span, **_options(targets_RG, softcap),
        )  # fmt: skip
