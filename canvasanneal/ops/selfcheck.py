"""Runs every kernel, forward and backward, against its PyTorch reference in fp32 on the same device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from canvasanneal import ops
from canvasanneal.errors import RunError
from canvasanneal.ops.adapted_moe import Adapted, adapted_moe_before_norm
from canvasanneal.ops.backends import backend_for, use_backend
from canvasanneal.ops.fused import fused_rms_norm, fused_swiglu
from canvasanneal.ops.int8 import int8_moe_before_norm
from canvasanneal.ops.linear import fp32_linear
from canvasanneal.ops.logprobs import IGNORED
from canvasanneal.ops.moe import Slots, moe_before_norm
from canvasanneal.ops.reference.grouped_linear import sum_slots
from canvasanneal.ops.rope import rope_into_cache
from canvasanneal.ops.sampling import commit, draw
from canvasanneal.ops.sandwich import Branches, sandwich_norm

# A few roundings of the dtype. The fp32 limit admits cuBLAS in TF32 mode, which some containers turn on.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_ROUNDED_MIDWAY = ("moe", "linear_logprobs")  # even their fp32 results pass through the input's dtype
# These quantise values that they have computed, where the least difference can tip one to the next level.
_QUANTIZED_MIDWAY, _ONE_LEVEL = ("int8_moe", "quantized"), 1 / 127
_FRESH_DRAWS = 1_000_003  # a prime, so that the rows of a tensor that repeats them still differ


class Projection(NamedTuple):
    outputs: int
    inputs: int
    bias: bool
    rank: int
    """Its adapter's rank, or 0."""
    parts: tuple[int, ...] = ()
    """The outputs of each projection, where several share the product."""


class GemmaHeads(NamedTuple):
    """Attention with a scale of 1 and normed values. It may fill only part of each cell of the KV cache."""

    key_heads: int
    width: int
    values_from_keys: bool


@dataclass(frozen=True)
class Widths:
    """The model that is checked. Triton compiles a kernel anew for each width, so a run checks its own.

    The defaults use every kernel, and are the least that fill every tile and pipeline.
    """

    hidden: int = 512
    vocabulary: int = 9_000
    softcap: float | None = 30.0
    """The cap on the logits of a model whose steps end in `linear_draw`, or None."""
    heads: int = 32
    key_heads: int = 2
    head_width: int = 128
    rotations: tuple[tuple[int, bool], ...] = ((128, True), (128, False), (64, True))
    """How many channels of a head RoPE turns, and whether a QK-norm comes first."""
    attention: tuple[str, ...] = ("attention", "block_attention")
    gemma_heads: tuple[GemmaHeads, ...] = ()
    sandwich: bool = True
    """Whether the layers have Gemma's norms, and a router with a scale for each expert."""
    gelu: bool = False
    projections: tuple[Projection, ...] = (Projection(256, 512, True, 16, (160, 48, 48)),)
    mlp_widths: tuple[int, ...] = (256,)
    experts: int = 8
    """0 in a dense model."""
    top_k: int = 4
    expert_width: int = 256
    expert_rank: int = 16
    """The rank of the experts' adapter, or 0."""
    renormalize: bool = False
    groupings: tuple[tuple[int, int] | None, ...] = (None, (4, 2))
    """A router's groups of experts and how many of them it keeps; None is a softmax router."""
    tokens: int = 137
    """The tokens of the larger projection that is checked."""
    queries: int = 1_057
    """Enough for block attention to take its large tile."""


Case = tuple[str, Callable[..., Any], tuple]


class Comparison(NamedTuple):
    name: str
    error: float
    """The worst row's distance from the reference, relative to that row's length plus a typical row's."""
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def check_kernels(
    device: torch.device, dtype: torch.dtype, widths: Widths | None = None, quantize: str | None = None
) -> None:
    """Raise RunError unless every kernel that serves `device` agrees with its reference."""
    for result in compare_kernels(device, dtype, widths, quantize):
        if not result.passed:
            raise RunError(
                f"the {backend_for(device)} kernel for {result.name} is wrong on {device} in {dtype}: "
                f"its error is {result.error:.2g}, over {result.tolerance:.2g}. "
                "Set CANVASANNEAL_BACKEND=reference to run without kernels"
            )


def compare_kernels(
    device: torch.device, dtype: torch.dtype, widths: Widths | None = None, quantize: str | None = None
) -> Iterator[Comparison]:
    """One comparison for each output and gradient of each op, and with `quantize` of the int8 ops too."""
    widths, make, int8 = widths or Widths(), _Inputs(device, dtype), quantize is not None
    layers = _row_cases, _projection_cases, _expert_cases, _attention_cases, _gemma_cases
    for cases in *layers, _vocabulary_cases:
        for case in cases(make, widths, int8):
            yield from _compare(case, device, dtype)


def _compare(case: Case, device: torch.device, dtype: torch.dtype) -> Iterator[Comparison]:
    name, op, args = case
    with use_backend("reference"):
        expected = _differentiate(op, [_moved(x, device, upcast=True) for x in args])
    for part, got in _differentiate(op, [_moved(x, device, upcast=False) for x in args]).items():
        precision = dtype if name.startswith(_ROUNDED_MIDWAY + _QUANTIZED_MIDWAY) else got.dtype
        tolerance = max(_TOLERANCES.get(precision, 0), _ONE_LEVEL * name.startswith(_QUANTIZED_MIDWAY))
        yield Comparison(f"{name} ({part})", _error(got, expected[part]), tolerance)


class _Inputs:
    """Seeded arguments, drawn on the host so that every device is checked on the same ones."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        """An argument whose gradient is checked."""
        return self.constant(*shape, scale=scale, dtype=dtype).requires_grad_()

    def constant(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        size = math.prod(shape)
        draws = torch.randn(min(size, _FRESH_DRAWS), generator=self.generator).mul_(scale)
        return draws.to(self.device, dtype or self.dtype).repeat(-(-size // _FRESH_DRAWS))[:size].view(shape)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator).to(self.device)


def _row_cases(make: _Inputs, widths: Widths, int8: bool) -> Iterator[Case]:
    normal, hidden, head = make.normal, widths.hidden, widths.head_width
    yield "rms_norm", ops.rms_norm, (normal(37, hidden), normal(hidden), 1e-5)
    yield "add_rms_norm", ops.add_rms_norm, (normal(37, hidden), normal(37, hidden), normal(hidden), 1e-5)
    for (rotated, normed), heads in product(widths.rotations, {widths.heads, widths.key_heads}):
        angles = make.constant(50, rotated // 2, dtype=torch.float32)
        rope = make.integers(50, 37), angles.cos(), angles.sin(), 1e-5
        yield (
            "qk_norm_rope",
            ops.qk_norm_rope,
            (normal(37, heads, head), normal(head) if normed else None, *rope),
        )
        if heads == widths.heads:
            qkv = make.constant(37, heads + 2 * widths.key_heads, head)
            norms = make.constant(2, head) if normed else (None, None)
            yield "rope_into_cache", _rope_into_cache, (qkv, widths.key_heads, *norms, *rope)
    for width in widths.mlp_widths:
        yield "swiglu", partial(ops.swiglu, gelu=widths.gelu), (normal(37, width), normal(37, width))
        if int8:
            halves = make.constant(37, width), make.constant(37, width)
            yield "quantized swiglu", _quantized_swiglu, (*halves, widths.gelu)
    if int8:
        yield "quantize", _requantized, (make.constant(137, hidden),)
        yield "quantized norm", _norm, (*make.constant(2, 37, hidden), make.constant(hidden), True)


def _projection_cases(make: _Inputs, widths: Widths, int8: bool) -> Iterator[Case]:
    normal = make.normal
    for outputs, inputs, biased, rank, parts in widths.projections:
        weight, bias = normal(outputs, inputs, scale=inputs**-0.5), normal(outputs) if biased else None
        for suffix, tokens in (", few tokens", 37), ("", widths.tokens):
            x = normal(tokens, inputs)
            lows = rank * (len(parts) or 1)
            update = (normal(tokens, lows), normal(outputs, rank, scale=rank**-0.5), parts) if rank else ()
            if int8:
                yield f"int8_linear{suffix}", _int8_linear, (x, weight.detach(), bias, *update)
        yield "linear", _linear, (x, weight, bias, *update)


def _expert_cases(make: _Inputs, widths: Widths, int8: bool) -> Iterator[Case]:
    normal, hidden, inner = make.normal, widths.hidden, widths.expert_width
    experts, top_k, rank = widths.experts, widths.top_k, widths.expert_rank
    if not experts:
        return
    renormalize = widths.renormalize and top_k > 1  # a lone weight would be 1, with only noise for a gradient
    for grouping in widths.groupings:
        if grouping is None:
            yield "route", ops.route, (normal(37, experts), top_k, renormalize)
        else:
            yield "router's fp32_linear", fp32_linear, (normal(37, hidden), normal(experts, hidden))
            logits = normal(37, experts, dtype=torch.float32)
            bias = make.constant(experts, scale=0.1, dtype=torch.float32)
            yield "group_route", ops.group_route, (logits, bias, top_k, *grouping, renormalize, 2.5)

    stacks = normal(experts, 2 * inner, hidden, scale=hidden**-0.5), normal(experts, hidden, inner, scale=0.1)
    frozen = [stack.detach() for stack in stacks]
    for suffix, rows_each in (", few tokens", 20), ("", 140):  # either side of the choice of tile
        tokens = rows_each * experts // top_k + 1
        chosen = make.integers(max(experts - 1, 1), tokens, top_k)  # the last expert stays idle
        x, weights = normal(tokens, hidden), normal(tokens, top_k, dtype=torch.float32)
        yield f"moe{suffix}", partial(ops.moe, gelu=widths.gelu), (x, *stacks, weights, chosen)
        if rank:
            shapes = (2 * rank, hidden), (2 * inner, rank), (rank, inner), (hidden, rank)
            factors = (normal(experts, *shape, scale=shape[1] ** -0.5) for shape in shapes)
            layer = x, *frozen, weights, chosen, *factors, int8, widths.gelu
            yield f"{'int8_' * int8}moe with an adapter{suffix}", _adapted_moe, layer
        if int8:
            yield f"int8_moe{suffix}", _int8_moe, (x, *frozen, weights, chosen, widths.gelu)

    few = x[:37].detach(), *frozen, weights[:37].detach(), chosen[:37]
    shared, residual = make.constant(2, *few[0].shape)
    for beside in shared, None:  # the output of a shared expert, if there is one
        rollout = *few, beside, residual, make.constant(hidden), widths.gelu
        yield "moe and norm", _moe_and_norm, (*rollout, False)
        if int8:
            yield "int8_moe and norm", _moe_and_norm, (*rollout, True)


def _attention_cases(make: _Inputs, widths: Widths, int8: bool, scale: float | None = None) -> Iterator[Case]:
    heads = widths.heads, widths.head_width
    k, v = (make.normal(307, widths.key_heads, widths.head_width) for _ in range(2))
    if "attention" in widths.attention:
        bounds = torch.tensor([[0, 32, 32, 32, 33, 173], [0, 150, 160, 160, 167, 307]], dtype=torch.int32)
        yield "attention", ops.attention, (make.normal(173, *heads), k, v, *bounds, 140, 150)
    if "block_attention" not in widths.attention:
        return
    # A shared prompt, then after a gap a region of 20 keys for each 4 queries. The last query is padding.
    for suffix, queries in (", few queries", 37), ("", widths.queries):
        own = 80 + torch.arange(queries) // 4 % 9 * 25
        spans = torch.stack([own * 0, own * 0 + 70, own, own + 17 + torch.arange(queries) % 4], 1)
        spans = spans.index_fill_(0, torch.tensor(queries - 1), 0).view(-1, 2, 2).int()
        q = make.normal(queries, *heads, scale=1 if scale is None else widths.head_width**-0.5 / scale)
        yield f"block_attention{suffix}", ops.block_attention, (q, k, v, spans, scale)


def _gemma_cases(make: _Inputs, widths: Widths, int8: bool) -> Iterator[Case]:
    normal, hidden, top_k = make.normal, widths.hidden, widths.top_k
    cell = max((kind.key_heads * kind.width for kind in widths.gemma_heads), default=0)
    for key_heads, width, values_from_keys in widths.gemma_heads:
        angles = make.constant(50, width // 2, dtype=torch.float32)
        rope = make.integers(50, 37), angles.cos(), angles.sin(), 1e-5
        for heads in {widths.heads, key_heads}:
            yield "qk_norm_rope", ops.qk_norm_rope, (normal(37, heads, width), normal(width), *rope)
        yield "rms_norm of values", ops.rms_norm, (normal(37, width), make.constant(width), 1e-5)
        qkv = make.constant(37, widths.heads + key_heads * (2 - values_from_keys), width)
        stored = partial(
            _rope_into_cache, cell=cell, values_from_keys=values_from_keys, normalizes_values=True
        )
        yield "rope_into_cache, normed values", stored, (qkv, key_heads, *make.constant(2, width), *rope)
        own = replace(widths, key_heads=key_heads, head_width=width, attention=("block_attention",))
        yield from _attention_cases(make, own, int8, scale=1.0)
    if not widths.sandwich:
        return
    scaled = normal(37, widths.experts), top_k, top_k > 1, normal(widths.experts)
    yield "route with scales", ops.route, scaled
    stream, gain = normal(37, hidden), make.constant(37, dtype=torch.float32)
    slots = make.constant(37, top_k, hidden), make.constant(37, top_k, dtype=torch.float32)
    for quantizes in {False, int8}:
        name, norms = f"{'quantized ' * quantizes}sandwich_norm", [normal(hidden) for _ in range(4)]
        yield name, _after_attention, (normal(37, hidden), stream, *norms, quantizes)
        yield (
            f"{name} of two branches",
            _after_mlps,
            (*slots, normal(37, hidden), stream, gain, *norms, quantizes),
        )


def _vocabulary_cases(make: _Inputs, widths: Widths, int8: bool) -> Iterator[Case]:
    normal, constant, integers, vocabulary = make.normal, make.constant, make.integers, widths.vocabulary
    targets = integers(vocabulary, 12, 3)
    targets[5] = IGNORED
    yield "token_logprobs", ops.token_logprobs, (normal(12, vocabulary, scale=3), targets[:, 0])
    head_inputs = normal(12, 64), normal(vocabulary, 64, scale=0.1), targets, normal(vocabulary)
    yield "linear_logprobs", partial(ops.linear_logprobs, temperature=1.3), head_inputs
    # With few likely tokens, rounding cannot move a draw to its neighbour.
    logits = constant(12, vocabulary).scatter_(1, integers(vocabulary, 12, 8), constant(12, 8) + 40)
    keys, mask_id = integers(2**62, 12), vocabulary - 1
    if widths.softcap is not None:
        yield "linear_logprobs with a cap", partial(ops.linear_logprobs, softcap=widths.softcap), head_inputs
        picks = torch.eye(12, dtype=logits.dtype, device=logits.device)  # so the product rounds nothing
        sample = partial(ops.linear_draw, temperature=0.7, softcap=widths.softcap)
        yield "linear_draw", sample, (picks, logits.T.contiguous(), keys)
    logits[0, mask_id] = 50  # the best token, which must not be drawn
    for name, temperature in ("greedy draw", 0.0), ("draw", 0.7):
        yield name, partial(draw, mask_id=mask_id, temperature=temperature), (logits, keys)
    truncated = partial(draw, mask_id=mask_id, temperature=0.7, top_p=0.8, top_k=5)
    yield "truncated draw", truncated, (logits, keys)
    canvas = integers(2, 6, 32), integers(100, 6, 32) + 2, -constant(6, 32).abs(), torch.arange(6)
    for name, threshold in ("commit", None), ("commit by threshold", 0.6):
        yield name, partial(commit, mask_id=0, threshold=threshold), canvas
    yield "commit with edits", partial(commit, mask_id=0, threshold=0.6, editing_threshold=0.4), canvas


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *update: Any) -> Tensor:
    return ops.linear(x, weight, bias, _update(*update) if update else None)


def _int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *update: Any) -> Tensor:
    return ops.int8_linear(x, ops.quantize(weight), bias, _update(*update) if update else None)


def _update(low: Tensor, b: Tensor, parts: tuple[int, ...]) -> ops.Update:
    return ops.Update(low, b, 0.5, parts)


def _requantized(x: Tensor) -> Tensor:
    return ops.dequantize(ops.quantize(x), x.shape[1])


def _rope_into_cache(
    qkv: Tensor, key_heads: int, *norms_and_angles: Any, cell: int = 0, **form: bool
) -> tuple[Tensor, ...]:
    (tokens, _, width), filled = qkv.shape, key_heads * qkv.shape[2]
    keys, values = qkv.new_zeros(2, 2 * tokens, cell or filled)[..., :filled].unflatten(2, (key_heads, width))
    q_weight, k_weight, positions, cos, sin, eps = norms_and_angles
    cells = 2 * torch.arange(tokens, device=qkv.device).flip(0)
    return (
        rope_into_cache(qkv, q_weight, k_weight, positions, cos, sin, eps, cells, keys, values, **form),
        keys,
        values,
    )


def _adapted_moe(*arguments: Any) -> Tensor:
    x, gate_up, down, weights, experts, *factors, int8, gelu = arguments
    if int8:
        gate_up, down = ops.quantize(gate_up), ops.quantize(down)
    y = adapted_moe_before_norm(
        x, Adapted(gate_up, *factors[:2]), Adapted(down, *factors[2:]), 0.5, weights, experts, gelu=gelu
    )
    return sum_slots(y.y_TSD, weights) if isinstance(y, Slots) else y


def _int8_moe(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, experts: Tensor, gelu: bool
) -> Tensor:
    return ops.int8_moe(x, ops.quantize(gate_up), ops.quantize(down), weights, experts, gelu=gelu)


def _moe_and_norm(*arguments: Any) -> tuple[Tensor, ...]:
    x, gate_up, down, weights, experts, shared, residual, norm, gelu, int8 = arguments
    if int8:
        y = int8_moe_before_norm(x, ops.quantize(gate_up), ops.quantize(down), weights, experts, None, gelu)
    else:
        y = moe_before_norm(x, gate_up, down, weights, experts, gelu)
    if shared is not None:
        y = y._replace(shared_TD=shared) if isinstance(y, Slots) else y + shared
    return _norm(y, residual, norm, int8)


def _norm(y: Tensor | Slots, residual: Tensor, weight: Tensor, int8: bool) -> tuple[Tensor, ...]:
    out, quantized, total = fused_rms_norm(y, residual, weight, 1e-5, int8)
    return (out, total) if quantized is None else (out, total, ops.dequantize(quantized, len(weight)))


def _after_attention(y: Tensor, stream: Tensor, post: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *readers, int8 = rest
    return _sandwich(y, post, stream, None, readers, 1e-5, 2 * int8)


def _after_mlps(
    slots: Tensor, weights: Tensor, dense: Tensor, stream: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    gain, routed_norm, dense_norm, post, reader, int8 = rest
    routed = sum_slots(slots, weights) if torch.is_grad_enabled() else Slots(slots, weights)
    branches = Branches(routed, routed_norm, dense, dense_norm)
    return _sandwich(branches, post, stream, gain, [reader], 1e-5, int(int8))


def _sandwich(*arguments: Any) -> tuple[Tensor, ...]:
    stream, outs, quantized = sandwich_norm(*arguments)
    return stream, *outs, *(ops.dequantize(rows, stream.shape[1]) for rows in quantized)


def _quantized_swiglu(gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    out, quantized = fused_swiglu(gate, up, True, gelu)
    assert quantized is not None
    return out, ops.dequantize(quantized, gate.shape[1])


def _moved(x: Any, device: torch.device, upcast: bool) -> Any:
    if not isinstance(x, Tensor):
        return x
    dtype = torch.float32 if upcast and x.is_floating_point() else x.dtype
    return x.detach().to(device, dtype).requires_grad_(x.requires_grad)


def _differentiate(op: Callable[..., Any], args: list) -> dict[str, Tensor]:
    def run() -> tuple[Tensor, ...]:
        result = op(*args)
        return result if isinstance(result, tuple) else (result,)

    with torch.no_grad():  # rollouts may run other kernels than the learner does
        results = {f"output {i}": y for i, y in enumerate(run())}
    inputs = {f"gradient {i}": x for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
    if inputs:
        with torch.enable_grad():
            outputs = [y for y in run() if y.requires_grad]
        results |= {f"training output {i}": y.detach() for i, y in enumerate(outputs)}
        make = _Inputs(outputs[0].device, torch.bfloat16, seed=1)
        upstream = [make.constant(*y.shape).to(y.dtype) for y in outputs]
        results |= zip(inputs, torch.autograd.grad(outputs, list(inputs.values()), upstream), strict=True)
    return results


def _error(got: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return (got != expected).float().mean().item()
    lengths = expected.norm(dim=-1)
    error = ((got - expected).norm(dim=-1) / (lengths + lengths.square().mean().sqrt())).max().item()
    return math.inf if math.isnan(error) else error
