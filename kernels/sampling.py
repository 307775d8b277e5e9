"""Twins of ops/reference/sampling.py. R rows of N spans; B canvases of L positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.choosing import load_allowed, splitmix64, temper, truncated_draw, uniform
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
def _moment(gap, weight):
    """Σ gap·weight, in which a token without weight counts for nothing even if its gap is -inf."""
    return tl.sum(tl.maximum(gap, -100.0) * weight, 0)


@triton.jit(do_not_specialize=["inner", "mask_id"])
def _weigh_spans_kernel(
    logits_ptr, inner, outer_stride, inner_stride, stride, size, temperature_ptr, active_ptr, mask_id,
    peaks_ptr, masses_ptr, tempered_ptr, moments_ptr, SPAN: tl.constexpr,
):  # fmt: skip
    row, columns = locate_span(size, SPAN)
    if tl.load(active_ptr + row):
        row_ptr = row_start(logits_ptr, row, inner, outer_stride, inner_stride)
        z = load_allowed(row_ptr, columns, stride, size, mask_id)
        peak, mass = reduce_span(z)
        temperature = tl.load(temperature_ptr + row)
        tempered = mass  # exact at temperature 1; at 0 it only has to be positive where the span has a token
        if (temperature > 0) & (temperature != 1):
            tempered = tl.sum(temper(z - peak, temperature), 0)
        tl.store(peaks_ptr + tl.program_id(0), peak)
        tl.store(masses_ptr + tl.program_id(0), mass)
        tl.store(tempered_ptr + tl.program_id(0), tempered)
        tl.store(moments_ptr + tl.program_id(0), _moment(z - peak, tl.exp(z - peak)))


@triton.jit
def _without_first_best(values, COUNT: tl.constexpr):
    """Where the first best entry is, and the best of the others."""
    lanes = tl.arange(0, COUNT)
    first = tl.min(tl.where(values == tl.max(values, 0), lanes, COUNT - 1), 0)
    return first, tl.max(tl.where(lanes == first, float("-inf"), values), 0)


@triton.jit(do_not_specialize=["inner", "mask_id"])
def _draw_kernel(
    logits_ptr, inner, outer_stride, inner_stride, stride, size, temperature_ptr, active_ptr, mask_id,
    peaks_ptr, masses_ptr, tempered_ptr, moments_ptr, keys_ptr, top_p_ptr, top_k_ptr,
    tokens_ptr, score_ptr, logprob_ptr, entropy_ptr,
    REMASKING: tl.constexpr, SPAN: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if tl.load(active_ptr + row):
        spans, lanes = tl.cdiv(size, SPAN), tl.arange(0, BLOCK_N)
        peaks = tl.load(peaks_ptr + row * spans + lanes, lanes < spans, LOWEST)
        masses = tl.load(masses_ptr + row * spans + lanes, lanes < spans, 0.0)
        tempered = tl.load(tempered_ptr + row * spans + lanes, lanes < spans, 0.0)
        moments = tl.load(moments_ptr + row * spans + lanes, lanes < spans, 0.0)
        best, mass = merge_spans(peaks, masses)
        drawable, temperature, key = mass > 0, tl.load(temperature_ptr + row), tl.load(keys_ptr + row)
        tempered *= temper(peaks - best, temperature)
        row_ptr = row_start(logits_ptr, row, inner, outer_stride, inner_stride)
        token = (mask_id == 0).to(tl.int32)
        if drawable:
            token = truncated_draw(
                row_ptr, stride, size, mask_id, peaks_ptr + row * spans, tempered, best, temperature,
                tl.load(top_p_ptr + row), tl.load(top_k_ptr + row), key, SPAN, BLOCK_N,
            )  # fmt: skip

        mask_logit = load_logits(row_ptr, mask_id, stride, (mask_id >= 0) & (mask_id < size))
        peak = tl.maximum(best, mask_logit)
        shares, mask_weight = tl.exp(peaks - peak), tl.exp(mask_logit - peak)
        mass = tl.where(drawable, mass * tl.exp(best - peak) + mask_weight, float("nan"))
        moment = tl.sum(moments * shares, 0) + _moment(peaks - peak, masses * shares)
        entropy = tl.log(mass) - (moment + tl.maximum(mask_logit - peak, -100.0) * mask_weight) / mass
        gap = load_logits(row_ptr, token, stride, token < size) - peak
        score = gap - tl.log(mass)
        tempered_mass = tl.sum(tempered, 0) * temper(best - peak, temperature)
        tempered_mass += temper(mask_logit - peak, temperature)
        logprob = gap / tl.maximum(temperature, 1e-37) - tl.log(tempered_mass)
        logprob = tl.where((temperature > 0) & (mass == mass), logprob, score)
        if REMASKING == "entropy":
            score = -entropy
        elif REMASKING == "margin":
            span, elsewhere = _without_first_best(peaks, BLOCK_N)
            z = load_allowed(row_ptr, span * SPAN + tl.arange(0, SPAN), stride, size, mask_id)
            _, beside = _without_first_best(z, SPAN)
            score = (tl.exp(best - peak) - tl.exp(tl.maximum(elsewhere, beside) - peak)) / mass
        elif REMASKING == "random":
            score = tl.where(mass == mass, uniform(splitmix64(~key) >> 40), mass)
        tl.store(tokens_ptr + row, token)
        tl.store(score_ptr + row, score)
        tl.store(logprob_ptr + row, logprob)
        tl.store(entropy_ptr + row, entropy)
    else:
        tl.store(tokens_ptr + row, mask_id)
        tl.store(score_ptr + row, float("-inf"))
        tl.store(logprob_ptr + row, float("-inf"))
        tl.store(entropy_ptr + row, 0.0)


@triton.jit
def _load_positions(tokens_ptr, score_ptr, positions, length, mask_id):
    inside = positions < length
    tokens, score = (
        tl.load(tokens_ptr + positions, inside, 0),
        tl.load(score_ptr + positions, inside, 0.0),
    )
    return tokens, inside & (tokens == mask_id), tl.where(score == score, score, float("-inf"))


@triton.jit(do_not_specialize=["length", "mask_id"])
def _commit_kernel(
    tokens_ptr, drawn_ptr, score_ptr, k_ptr, out_ptr, length, mask_id, log_threshold, log_editing,
    THRESHOLD: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    positions, start = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK), row * length
    tokens, masked, score = _load_positions(tokens_ptr + start, score_ptr + start, positions, length, mask_id)
    rank = tl.zeros([BLOCK], tl.int32)
    for block in range(BLOCKS):
        rivals = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        _, competes, rival_score = _load_positions(
            tokens_ptr + start, score_ptr + start, rivals, length, mask_id
        )
        ahead = (rival_score > score[:, None]) | (
            (rival_score == score[:, None]) & (rivals < positions[:, None])
        )
        rank += tl.sum((ahead & competes).to(tl.int32), 1)
    k = tl.load(k_ptr + row)
    chosen = ((rank == 0) | (score >= log_threshold)) & (k > 0) if THRESHOLD else rank < k
    chosen = tl.where(masked, chosen, score > log_editing)
    drawn = tl.load(drawn_ptr + start + positions, positions < length, 0)
    tl.store(out_ptr + start + positions, tl.where(chosen, drawn, tokens), positions < length)


def draw(
    logits_ABV: Tensor,
    keys_R: Tensor,
    temperature_R: Tensor,
    top_p_R: Tensor,
    top_k_R: Tensor,
    active_R: Tensor,
    mask_id: int,
    remasking: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, (spans, span) = len(keys_R), span_tile(logits_ABV.shape[2])
    score_R, logprob_R, entropy_R = (torch.empty_like(temperature_R) for _ in range(3))
    results = torch.empty_like(keys_R), score_R, logprob_R, entropy_R
    by_span = [temperature_R.new_empty(rows, spans) for _ in range(4)]
    both = logits_ABV, *layout(logits_ABV), temperature_R, active_R, mask_id, *by_span
    with on_device(logits_ABV):
        _weigh_spans_kernel[(rows * spans,)](*both, SPAN=span)
        _draw_kernel[(rows,)](
            *both, keys_R, top_p_R, top_k_R, *results,
            REMASKING=remasking, SPAN=span, BLOCK_N=triton.next_power_of_2(spans), num_warps=8,
        )  # fmt: skip
    return results


def commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    score_BL: Tensor,
    k_B: Tensor,
    mask_id: int,
    log_threshold: float | None,
    log_editing: float,
) -> Tensor:
    new_BL, (rows, length) = torch.empty_like(tokens_BL), tokens_BL.shape
    block = 32 if length <= 32 else 64
    blocks = triton.next_power_of_2(triton.cdiv(length, block))  # few distinct values, so few compilations
    with on_device(new_BL):
        _commit_kernel[(rows * blocks,)](
            tokens_BL, drawn_BL, score_BL, k_B, new_BL, length, mask_id, log_threshold or 0.0, log_editing,
            THRESHOLD=log_threshold is not None, BLOCK=block, BLOCKS=blocks,
        )  # fmt: skip
    return new_BL
