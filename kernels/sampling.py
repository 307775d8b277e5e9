"""Twins of ops/reference/sampling.py. R rows of N spans; B canvases of L positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.launch import on_device
from canvasanneal.kernels.logits import (
    LOWEST,
    layout,
    load_logits,
    locate_span,
    merge_spans,
    reduce_span,
    row_start,
    span_tile,
)


@triton.jit
def _load_allowed(row_ptr, columns, stride, size, mask_id):
    # The mask token is dropped after the load, whose own mask then stays regular enough to vectorise.
    return tl.where(columns == mask_id, float("-inf"), load_logits(row_ptr, columns, stride, columns < size))


@triton.jit
def _temper(gap, temperature):
    """exp(gap / temperature) for gap ≤ 0. At temperature 0, the best entries weigh 1 and the rest 0."""
    scale = 1.4426950408889634 / tl.maximum(temperature, 1e-37)
    return tl.exp2(gap * scale)


@triton.jit
def _uniforms(key):
    bits = (key + 1).to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits = bits ^ (bits >> 31)
    return (bits >> 40).to(tl.float32) / 16777216, (bits & 0xFFFFFF).to(tl.float32) / 16777216


@triton.jit
def _pick(weights, uniform, COUNT: tl.constexpr):
    """The first entry whose running sum passes `uniform` of the total.

    A parallel scan rounds differently from the total, so the choice is held to entries that have weight.
    """
    lanes = tl.arange(0, COUNT)
    last = tl.max(tl.where(weights > 0, lanes, 0), 0)
    passed = (tl.cumsum(weights, 0) > uniform * tl.sum(weights, 0)) & (weights > 0)
    return tl.min(tl.where(passed, lanes, last), 0)


@triton.jit(do_not_specialize=["inner", "mask_id"])
def _weigh_spans_kernel(
    logits_ptr, inner, outer_stride, inner_stride, stride, size, temperature_ptr, active_ptr, mask_id,
    peaks_ptr, masses_ptr, tempered_ptr, SPAN: tl.constexpr,
):  # fmt: skip
    row, columns = locate_span(size, SPAN)
    if tl.load(active_ptr + row):
        row_ptr = row_start(logits_ptr, row, inner, outer_stride, inner_stride)
        z = _load_allowed(row_ptr, columns, stride, size, mask_id)
        peak, mass = reduce_span(z)
        temperature = tl.load(temperature_ptr + row)
        tempered = mass  # exact at temperature 1; at 0 it only has to be positive where the span has a token
        if (temperature > 0) & (temperature != 1):
            tempered = tl.sum(_temper(z - peak, temperature), 0)
        tl.store(peaks_ptr + tl.program_id(0), peak)
        tl.store(masses_ptr + tl.program_id(0), mass)
        tl.store(tempered_ptr + tl.program_id(0), tempered)


@triton.jit(do_not_specialize=["inner", "mask_id"])
def _draw_kernel(
    logits_ptr, inner, outer_stride, inner_stride, stride, size, temperature_ptr, active_ptr, mask_id,
    peaks_ptr, masses_ptr, tempered_ptr, keys_ptr, tokens_ptr, log_confidence_ptr, logprob_ptr,
    SPAN: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if tl.load(active_ptr + row):
        spans, lanes = tl.cdiv(size, SPAN), tl.arange(0, BLOCK_N)
        peaks = tl.load(peaks_ptr + row * spans + lanes, lanes < spans, LOWEST)
        tempered = tl.load(tempered_ptr + row * spans + lanes, lanes < spans, 0.0)
        best, mass = merge_spans(peaks, tl.load(masses_ptr + row * spans + lanes, lanes < spans, 0.0))

        temperature = tl.load(temperature_ptr + row)
        for_span, for_token = _uniforms(tl.load(keys_ptr + row))
        noisy = (temperature > 0).to(tl.float32)  # a uniform of 0 picks the first of the best
        tempered *= _temper(peaks - best, temperature)
        span = _pick(tempered, for_span * noisy, BLOCK_N)
        row_ptr = row_start(logits_ptr, row, inner, outer_stride, inner_stride)
        z = _load_allowed(row_ptr, span * SPAN + tl.arange(0, SPAN), stride, size, mask_id)
        token = span * SPAN + _pick(_temper(z - best, temperature), for_token * noisy, SPAN)
        token = tl.where(mass > 0, token, (mask_id == 0).to(tl.int32))

        mask_logit = load_logits(row_ptr, mask_id, stride, (mask_id >= 0) & (mask_id < size))
        peak = tl.maximum(best, mask_logit)
        mass = mass * tl.exp(best - peak) + tl.exp(mask_logit - peak)
        tl.store(tokens_ptr + row, token)
        gap = load_logits(row_ptr, token, stride, token < size) - peak
        log_confidence = gap - tl.log(mass)
        tl.store(log_confidence_ptr + row, log_confidence)
        mass = tl.sum(tempered, 0) * _temper(best - peak, temperature) + _temper(
            mask_logit - peak, temperature
        )
        logprob = gap / tl.maximum(temperature, 1e-37) - tl.log(mass)
        is_tempered = (temperature > 0) & (log_confidence == log_confidence)
        tl.store(logprob_ptr + row, tl.where(is_tempered, logprob, log_confidence))
    else:
        tl.store(tokens_ptr + row, mask_id)
        tl.store(log_confidence_ptr + row, float("-inf"))
        tl.store(logprob_ptr + row, float("-inf"))


@triton.jit
def _load_positions(tokens_ptr, log_confidence_ptr, positions, length, mask_id):
    inside = positions < length
    tokens, score = (
        tl.load(tokens_ptr + positions, inside, 0),
        tl.load(log_confidence_ptr + positions, inside, 0.0),
    )
    return tokens, inside & (tokens == mask_id), tl.where(score == score, score, float("-inf"))


@triton.jit(do_not_specialize=["length", "mask_id"])
def _commit_kernel(
    tokens_ptr, drawn_ptr, log_confidence_ptr, k_ptr, out_ptr, length, mask_id, log_threshold,
    THRESHOLD: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    positions, start = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK), row * length
    tokens, masked, score = _load_positions(
        tokens_ptr + start, log_confidence_ptr + start, positions, length, mask_id
    )
    rank = tl.zeros([BLOCK], tl.int32)
    for block in range(BLOCKS):
        rivals = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        _, competes, rival_score = _load_positions(
            tokens_ptr + start, log_confidence_ptr + start, rivals, length, mask_id
        )
        ahead = (rival_score > score[:, None]) | (
            (rival_score == score[:, None]) & (rivals < positions[:, None])
        )
        rank += tl.sum((ahead & competes).to(tl.int32), 1)
    k = tl.load(k_ptr + row)
    chosen = ((rank == 0) | (score >= log_threshold)) & (k > 0) if THRESHOLD else rank < k
    drawn = tl.load(drawn_ptr + start + positions, positions < length, 0)
    tl.store(out_ptr + start + positions, tl.where(masked & chosen, drawn, tokens), positions < length)


def draw(
    logits_ABV: Tensor, keys_R: Tensor, temperature_R: Tensor, active_R: Tensor, mask_id: int
) -> tuple[Tensor, Tensor, Tensor]:
    rows, (spans, span) = len(keys_R), span_tile(logits_ABV.shape[2])
    results = torch.empty_like(keys_R), torch.empty_like(temperature_R), torch.empty_like(temperature_R)
    peaks_RN, masses_RN, tempered_RN = (temperature_R.new_empty(rows, spans) for _ in range(3))
    both = logits_ABV, *layout(logits_ABV), temperature_R, active_R, mask_id, peaks_RN, masses_RN, tempered_RN
    with on_device(logits_ABV):
        _weigh_spans_kernel[(rows * spans,)](*both, SPAN=span)
        _draw_kernel[(rows,)](
            *both, keys_R, *results, SPAN=span, BLOCK_N=triton.next_power_of_2(spans), num_warps=8
        )
    return results


def commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    log_confidence_BL: Tensor,
    k_B: Tensor,
    mask_id: int,
    log_threshold: float | None,
) -> Tensor:
    new_BL, (rows, length) = torch.empty_like(tokens_BL), tokens_BL.shape
    block = 32 if length <= 32 else 64
    blocks = triton.next_power_of_2(triton.cdiv(length, block))  # few distinct values, so few compilations
    with on_device(new_BL):
        _commit_kernel[(rows * blocks,)](
            tokens_BL, drawn_BL, log_confidence_BL, k_B, new_BL, length, mask_id, log_threshold or 0.0,
            THRESHOLD=log_threshold is not None, BLOCK=block, BLOCKS=blocks,
        )  # fmt: skip
    return new_BL
