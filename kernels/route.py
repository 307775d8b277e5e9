"""Top-k of the router's logits. T tokens, E experts, S slots, G groups of M experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.constants import TINY
from canvasanneal.kernels.launch import on_device, row_tile


@triton.jit
def _rankable(x):
    """NaN ranks first, so a diverged model still names real experts and its weights show the fault."""
    return tl.where(x != x, float("inf"), x)


@triton.jit
def _best(values, free, indices, LIMIT: tl.constexpr, AXIS: tl.constexpr):
    """The greatest free value and its index, the lowest among equals. Indices lie below LIMIT."""
    best = tl.max(tl.where(free, values, -float("inf")), AXIS, keep_dims=True)
    return best, tl.min(tl.where(free & (values == best), indices, LIMIT), AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def _route_kernel(
    logits_ptr, scales_ptr, weights_ptr, experts_ptr, tokens, E: tl.constexpr, S: tl.constexpr,
    RENORMALIZE: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes, slots = tl.arange(0, BLOCK)[None, :], tl.arange(0, SLOTS)[None, :]
    free = tl.broadcast_to(lanes < E, (ROWS, BLOCK))
    logits = tl.load(logits_ptr + rows * E + lanes, free & (rows < tokens), 0.0).to(tl.float32)
    logits = tl.where(free, _rankable(logits), -float("inf"))
    top = tl.max(logits, 1, keep_dims=True)
    chosen = tl.full((ROWS, SLOTS), -float("inf"), tl.float32)
    experts = tl.zeros((ROWS, SLOTS), tl.int32)
    for slot in range(S):
        best, expert = _best(logits, free, lanes, BLOCK, 1)
        free &= lanes != expert
        chosen, experts = tl.where(slots == slot, best, chosen), tl.where(slots == slot, expert, experts)
    mass = tl.exp(chosen - top)
    total = tl.sum(mass if RENORMALIZE else tl.exp(logits - top), 1, keep_dims=True)
    offsets, inside = rows * S + slots, (rows < tokens) & (slots < S)
    weights = mass / total
    if scales_ptr is not None:
        weights *= tl.load(scales_ptr + experts, inside, 0.0).to(tl.float32)
    tl.store(weights_ptr + offsets, weights, inside)
    tl.store(experts_ptr + offsets, experts.to(tl.int64), inside)


@triton.jit(do_not_specialize=["tokens"])
def _group_route_kernel(
    logits_ptr, bias_ptr, weights_ptr, experts_ptr, tokens, scale, tiny,
    G: tl.constexpr, M: tl.constexpr, TOP_GROUPS: tl.constexpr, S: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    group, member = tl.arange(0, GROUPS)[None, :, None], tl.arange(0, MEMBERS)[None, None, :]
    real, places = (group < G) & (member < M), group * M + member
    logits = tl.load(
        logits_ptr + rows[:, :, None] * (G * M) + places, real & (rows[:, :, None] < tokens), 0.0
    )
    biased = _rankable(tl.sigmoid(logits.to(tl.float32)) + tl.load(bias_ptr + places, real, 0.0))
    first, leader = _best(biased, real, member, MEMBERS, 2)
    second = tl.max(tl.where(real & (member != leader), biased, -float("inf")), 2, keep_dims=True)
    merit, dropped = _rankable(first + second), tl.broadcast_to(group < G, (ROWS, GROUPS, 1))
    for _ in range(TOP_GROUPS):
        dropped &= group != _best(merit, dropped, group, GROUPS, 1)[1]

    free, biased = tl.reshape(real & ~dropped, (ROWS, BLOCK)), tl.reshape(biased, (ROWS, BLOCK))
    lanes, slots = tl.reshape(places, (1, BLOCK)), tl.arange(0, SLOTS)[None, :]
    experts = tl.zeros((ROWS, SLOTS), tl.int32)
    for slot in range(S):
        expert = _best(biased, free, lanes, BLOCK, 1)[1]
        free &= lanes != expert
        experts = tl.where(slots == slot, expert, experts)
    offsets, inside = rows * S + slots, (rows < tokens) & (slots < S)
    scores = _chosen_scores(logits_ptr + rows * (G * M) + experts, inside)
    if RENORMALIZE:
        scores /= tl.sum(scores, 1, keep_dims=True) + tiny
    tl.store(weights_ptr + offsets, scores * scale, inside)
    tl.store(experts_ptr + offsets, experts.to(tl.int64), inside)


@triton.jit
def _chosen_scores(pointers, inside):
    return tl.where(inside, tl.sigmoid(tl.load(pointers, inside, 0.0).to(tl.float32)), 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _group_route_backward_kernel(
    logits_ptr, experts_ptr, grad_ptr, dlogits_ptr, tokens, scale, tiny,
    E: tl.constexpr, S: tl.constexpr, RENORMALIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    grad, chosen = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.int1)
    for slot in range(S):
        here = lanes == tl.load(experts_ptr + rows * S + slot, rows < tokens, -1)
        grad = tl.where(here, tl.load(grad_ptr + rows * S + slot, rows < tokens, 0.0), grad)
        chosen |= here
    scores = _chosen_scores(logits_ptr + rows * E + lanes, chosen)
    if RENORMALIZE:
        total = tl.sum(scores, 1, keep_dims=True) + tiny
        grad = (grad - tl.sum(grad * scores, 1, keep_dims=True) / total) / total
    pull = tl.where(chosen, scale * grad * scores * (1 - scores), 0.0).to(dlogits_ptr.dtype.element_ty)
    tl.store(dlogits_ptr + rows * E + lanes, pull, (rows < tokens) & (lanes < E))


def route(
    logits_TE: Tensor, top_k: int, renormalize: bool, scales_E: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits_TE.shape
    weights_TS = logits_TE.new_empty(tokens, top_k, dtype=torch.float32)
    experts_TS = logits_TE.new_empty(tokens, top_k, dtype=torch.int64)
    tile = row_tile(experts, 1024)
    with on_device(logits_TE):
        _route_kernel[(triton.cdiv(tokens, tile["ROWS"]),)](
            logits_TE.contiguous(), None if scales_E is None else scales_E.contiguous(),
            weights_TS, experts_TS, tokens,
            experts, top_k, renormalize, triton.next_power_of_2(top_k), **tile,
        )  # fmt: skip
    return weights_TS, experts_TS


def group_route(
    logits_TE: Tensor,
    bias_E: Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    tokens, members = len(logits_TE), len(bias_E) // groups
    weights_TS = logits_TE.new_empty(tokens, top_k, dtype=torch.float32)
    experts_TS = logits_TE.new_empty(tokens, top_k, dtype=torch.int64)
    padded = [triton.next_power_of_2(size) for size in (groups, members, top_k)]
    tile = row_tile(padded[0] * padded[1], 1024)
    with on_device(logits_TE):
        _group_route_kernel[(triton.cdiv(tokens, tile["ROWS"]),)](
            logits_TE.contiguous(), bias_E.contiguous(), weights_TS, experts_TS, tokens, scale, TINY,
            groups, members, top_groups, top_k, renormalize, *padded, **tile,
        )  # fmt: skip
    return weights_TS, experts_TS


def group_route_backward(
    logits_TE: Tensor, experts_TS: Tensor, grad_TS: Tensor, renormalize: bool, scale: float
) -> Tensor:
    tokens, experts = logits_TE.shape
    dlogits_TE, tile = logits_TE.new_empty(tokens, experts), row_tile(experts, 1024)
    with on_device(logits_TE):
        _group_route_backward_kernel[(triton.cdiv(tokens, tile["ROWS"]),)](
            logits_TE.contiguous(), experts_TS.contiguous(), grad_TS.contiguous(), dlogits_TE,
            tokens, scale, TINY, experts, experts_TS.shape[1], renormalize, **tile,
        )  # fmt: skip
    return dlogits_TE
