"""Runs every kernel, forward and backward, against its PyTorch reference in fp32 on the CPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from canvasanneal import ops
from canvasanneal.errors import RunError
from canvasanneal.ops.backends import backend_for, use_backend
from canvasanneal.ops.fused import fused_rms_norm, fused_swiglu
from canvasanneal.ops.int8 import int8_moe_before_norm
from canvasanneal.ops.moe import Slots, moe_before_norm
from canvasanneal.ops.sampling import commit, draw

# A few roundings of the dtype. The fp32 limit admits cuBLAS in TF32 mode, which some containers turn on.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_ROUNDED_MIDWAY = ("moe", "linear_logprobs")  # even their fp32 results pass through the input's dtype
# These quantise values that they have computed, where the least difference can tip one to the next level.
_QUANTIZED_MIDWAY, _ONE_LEVEL = ("int8_moe", "quantized"), 1 / 127


@dataclass(frozen=True)
class Widths:
    """The model that is checked. The defaults are the least that fill every tile and pipeline."""

    hidden: int = 512
    experts: int = 8
    top_k: int = 4
    expert_width: int = 256
    head_width: int = 128
    vocabulary: int = 9_000
    queries: int = 1_057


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
    for name, op, args in _cases(dtype, widths or Widths(), quantize is not None):
        with use_backend("reference"):
            expected = _differentiate(op, [_moved(x, torch.device("cpu"), upcast=True) for x in args])
        for part, got in _differentiate(op, [_moved(x, device, upcast=False) for x in args]).items():
            precision = dtype if name.startswith(_ROUNDED_MIDWAY + _QUANTIZED_MIDWAY) else got.dtype
            tolerance = max(_TOLERANCES.get(precision, 0), _ONE_LEVEL * name.startswith(_QUANTIZED_MIDWAY))
            yield Comparison(f"{name} ({part})", _error(got.cpu(), expected[part]), tolerance)


def _cases(dtype: torch.dtype, widths: Widths, int8: bool) -> Iterator[tuple[str, Callable[..., Any], tuple]]:
    generator = torch.Generator().manual_seed(0)
    hidden, experts, inner, head = widths.hidden, widths.experts, widths.expert_width, widths.head_width

    def normal(*shape: int, scale: float = 1, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).mul_(scale).to(dtype).requires_grad_()

    def integers(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=generator)

    yield "rms_norm", ops.rms_norm, (normal(37, hidden), normal(hidden), 1e-5)
    yield "add_rms_norm", ops.add_rms_norm, (normal(37, hidden), normal(37, hidden), normal(hidden), 1e-5)
    angles = normal(50, head // 2, dtype=torch.float32).detach()
    for name, weight in ("qk_norm_rope", normal(head)), ("rope", None):
        yield (
            name,
            ops.qk_norm_rope,
            (normal(37, 4, head), weight, integers(50, 37), angles.cos(), angles.sin(), 1e-5),
        )
    yield "swiglu", ops.swiglu, (normal(37, inner), normal(37, inner))
    yield "route", ops.route, (normal(37, experts), widths.top_k)
    yield "linear", ops.linear, (normal(37, hidden), normal(inner, hidden), normal(inner))

    gate_up, down = (
        normal(experts, 2 * inner, hidden, scale=hidden**-0.5),
        normal(experts, hidden, inner, scale=0.1),
    )
    layers = {}
    for name, rows_each in ("moe, few tokens", 20), ("moe", 140):  # either side of the choice of tile
        tokens = rows_each * experts // widths.top_k + 1
        chosen = integers(max(experts - 1, 1), tokens, widths.top_k)  # the last expert stays idle
        weights = normal(tokens, widths.top_k, dtype=torch.float32)
        layers[name] = normal(tokens, hidden), gate_up, down, weights, chosen
        yield name, ops.moe, layers[name]
    yield "grouped_linear", ops.grouped_linear, (normal(tokens, hidden), normal(experts, 16, hidden), chosen)

    cu_q, cu_k = torch.tensor([[0, 32, 32, 32, 33, 173], [0, 150, 160, 160, 167, 307]], dtype=torch.int32)
    heads = normal(173, 4, head), normal(307, 2, head), normal(307, 2, head)
    yield "attention", ops.attention, (*heads, cu_q, cu_k, 140, 150)
    # A shared prompt, then after a gap a region of 20 keys for each 4 queries. The last query is padding.
    for name, queries, query_heads in (
        ("block_attention, few queries", 37, 4),
        ("block_attention", widths.queries, 32),
    ):
        own = 80 + torch.arange(queries) // 4 % 9 * 25
        spans = torch.stack([own * 0, own * 0 + 70, own, own + 17 + torch.arange(queries) % 4], 1)
        spans = spans.index_fill_(0, torch.tensor(queries - 1), 0).view(-1, 2, 2).int()
        yield name, ops.block_attention, (normal(queries, query_heads, head), *heads[1:], spans)

    vocabulary = widths.vocabulary
    targets = integers(vocabulary, 12, 3).index_fill_(0, torch.tensor(5), -100)
    yield "token_logprobs", ops.token_logprobs, (normal(12, vocabulary, scale=3), targets[:, 0])
    head_inputs = normal(12, 64), normal(vocabulary, 64, scale=0.1), targets, normal(vocabulary)
    yield "linear_logprobs", partial(ops.linear_logprobs, temperature=1.3), head_inputs
    # With few likely tokens, rounding cannot move a draw to its neighbour.
    logits = (
        normal(12, vocabulary).detach().scatter_(1, integers(vocabulary, 12, 8), normal(12, 8).detach() + 40)
    )
    keys, mask_id = integers(2**62, 12), int(logits[0].argmax())
    for name, temperature in ("greedy draw", 0.0), ("draw", 0.7):
        yield name, partial(draw, mask_id=mask_id, temperature=temperature), (logits, keys)
    truncated = partial(draw, mask_id=mask_id, temperature=0.7, top_p=0.8, top_k=5)
    yield "truncated draw", truncated, (logits, keys)
    canvas = integers(2, 6, 32), integers(100, 6, 32) + 2, -normal(6, 32).detach().abs(), torch.arange(6)
    for name, threshold in ("commit", None), ("commit by threshold", 0.6):
        yield name, partial(commit, mask_id=0, threshold=threshold), canvas

    # As LLaDA2 calls them: RoPE on half of a head, and fp32 logits for 8 of 256 experts in 4 of 8 groups.
    half = angles[:, : head // 4]
    rotated = normal(37, 4, head), normal(head), integers(50, 37), half.cos(), half.sin(), 1e-5
    yield "partial rope", ops.qk_norm_rope, rotated
    bias = normal(256, scale=0.1, dtype=torch.float32).detach()
    yield "group_route", ops.group_route, (normal(37, 256, dtype=torch.float32), bias, 8, 8, 4, True, 2.5)

    projection = normal(137, hidden), normal(inner, hidden, scale=hidden**-0.5), normal(inner)
    factors = normal(137, 16), normal(inner, 16, scale=0.25)
    yield "linear with an update", _updated_linear, projection + factors
    few = layers["moe, few tokens"]
    ending = [x.detach() for x in (*few, normal(*few[0].shape), normal(*few[0].shape), normal(hidden))]
    yield "moe and norm", _moe_and_norm, (*ending, False)
    if not int8:
        return

    yield "quantize", lambda x: ops.dequantize(ops.quantize(x), hidden), (projection[0].detach(),)
    for name, rows in ("int8_linear, few tokens", 37), ("int8_linear", 137):
        x, low = normal(rows, hidden), normal(rows, 16)
        yield name, _int8_linear, (x, projection[1].detach(), projection[2], low, factors[1])
    stacks = gate_up.detach(), down.detach()
    for name, (x, _, _, weights, chosen) in layers.items():
        yield f"int8_{name}", _int8_moe, (x, *stacks, weights, chosen)
    yield "int8_grouped_linear", _int8_grouped_linear, (few[0], stacks[0], few[4])
    yield "int8_moe and norm", _moe_and_norm, (*ending, True)
    yield "quantized swiglu", _quantized_swiglu, (normal(37, inner).detach(), normal(37, inner).detach())


def _updated_linear(x: Tensor, weight: Tensor, bias: Tensor, low: Tensor, b: Tensor) -> Tensor:
    return ops.linear(x, weight, bias, ops.Update(low, b, 0.5))


def _int8_linear(x: Tensor, weight: Tensor, bias: Tensor, low: Tensor, b: Tensor) -> Tensor:
    return ops.int8_linear(x, ops.quantize(weight), bias, ops.Update(low, b, 0.5))


def _int8_grouped_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    return ops.int8_grouped_linear(x, ops.quantize(weight), experts)


def _int8_moe(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    return ops.int8_moe(x, ops.quantize(gate_up), ops.quantize(down), weights, experts)


def _moe_and_norm(*arguments: Any) -> tuple[Tensor, ...]:
    x, gate_up, down, weights, experts, shared, residual, norm, int8 = arguments
    if int8:
        y = int8_moe_before_norm(x, ops.quantize(gate_up), ops.quantize(down), weights, experts, None)
    else:
        y = moe_before_norm(x, gate_up, down, weights, experts)
    y = y._replace(shared_TD=shared) if isinstance(y, Slots) else y + shared
    out, quantized, total = fused_rms_norm(y, residual, norm, 1e-5, int8)
    return (out, total) if quantized is None else (out, total, ops.dequantize(quantized, len(norm)))


def _quantized_swiglu(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    out, quantized = fused_swiglu(gate, up, True)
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
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
        results |= zip(inputs, torch.autograd.grad(outputs, list(inputs.values()), upstream), strict=True)
    return results


def _error(got: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return (got != expected).float().mean().item()
    lengths = expected.norm(dim=-1)
    error = ((got - expected).norm(dim=-1) / (lengths + lengths.square().mean().sqrt())).max().item()
    return math.inf if math.isnan(error) else error
