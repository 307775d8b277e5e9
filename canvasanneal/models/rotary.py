"""A checkpoint's RoPE: how its config states it, and the angles that follow.

Shapes: P positions, J pairs of channels that are rotated, T tokens, H heads, K head size.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.files import Settings

Rope = tuple[Tensor, Tensor]  # fp32 cosines and sines, [P, J]


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows a pair by `factor` if it turns under `low` times in `length` positions; over `high`, not."""

    factor: float
    low: float
    high: float
    length: int

    def apply(self, frequency_J: Tensor) -> Tensor:
        turns_J = frequency_J * (self.length / math.tau)
        kept_J = ((turns_J - self.low) / (self.high - self.low)).clamp(0, 1)
        return torch.lerp(frequency_J / self.factor, frequency_J, kept_J)


@dataclass(frozen=True)
class YarnScaling:
    """YaRN (Peng et al., 2023): slows the pairs from `last` on by `factor`, and those up to `first` not."""

    factor: float
    first: float
    last: float

    def apply(self, frequency_J: Tensor) -> Tensor:
        pair_J = torch.arange(len(frequency_J), dtype=torch.float32, device=frequency_J.device)
        slowed_J = ((pair_J - self.first) / (self.last - self.first or 0.001)).clamp(0, 1)
        return torch.lerp(frequency_J, frequency_J / self.factor, slowed_J)


@dataclass(frozen=True)
class Proportional:
    """Gemma 4's partial RoPE: only the first `pairs` turn, as fast as they would if all did."""

    pairs: int

    def apply(self, frequency_J: Tensor) -> Tensor:
        return frequency_J * (torch.arange(len(frequency_J), device=frequency_J.device) < self.pairs)


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's attention temperature: a query grows by 1 + beta * ln(1 + position // length)."""

    beta: float
    length: int

    def apply(self, q_THK: Tensor, positions_T: Tensor, extent: int) -> Tensor:
        """The scaled queries. `extent` exceeds every position."""
        if extent <= self.length:
            return q_THK
        scale_T = 1 + self.beta * (positions_T // self.length).log1p()
        return q_THK * scale_T.to(q_THK.dtype)[:, None, None]


@dataclass(frozen=True)
class Rotary:
    theta: float
    size: int
    """The channels that are rotated, at the start of each head."""
    scaling: Llama3Scaling | YarnScaling | Proportional | None = None
    gain: float = 1.0
    """YaRN's attention factor, which multiplies the rotated channels of queries and keys."""

    def tables(self, length: int, device: torch.device) -> Rope:
        count = partial(torch.arange, dtype=torch.float32, device=device)
        frequency_J = (self.theta ** (count(0, self.size, 2) / self.size)).reciprocal()
        if self.scaling is not None:
            frequency_J = self.scaling.apply(frequency_J)
        angle_PJ = torch.outer(count(length), frequency_J)
        cos_PJ, sin_PJ = angle_PJ.cos(), angle_PJ.sin()
        return (cos_PJ, sin_PJ) if self.gain == 1 else (cos_PJ * self.gain, sin_PJ * self.gain)


def read_rotary(
    config: Settings,
    head_dim: int,
    *,
    theta: float | None = None,
    fraction: float | None = None,
    kinds: Sequence[str] = ("default", "yarn"),
) -> Rotary:
    """`theta` and `fraction` are the family's defaults. One with no `fraction` always rotates whole heads."""
    key = _rope_key(config)
    stated = config.get(key, {})
    flat = isinstance(stated, dict) and not any(isinstance(value, dict) for value in stated.values())
    kind = (
        stated.get("rope_type", stated.get("type", None if "factor" in stated else "default"))
        if flat
        else None
    )
    require(
        kind in kinds,
        f"{config.source}: {key} is {json.dumps(stated)}; only {' or '.join(kinds)} RoPE is implemented",
    )
    rope = config.updated(**stated)
    if fraction is None:
        rope.implements(partial_rotary_factor=1)
    size = int(head_dim * rope.number("partial_rotary_factor", fraction or 1))
    require(
        0 < size <= head_dim and size % 2 == 0,
        f"{config.source}: RoPE needs an even head size, or even part of one, not {size} of {head_dim}",
    )
    theta = rope.number("rope_theta", theta)
    if kind == "yarn":
        return _read_yarn(Settings(f"{config.source}, {key}", stated), theta, size)
    return Rotary(theta, size, _read_llama3(rope) if kind == "llama3" else None)


def read_query_scaling(config: Settings) -> QueryScaling | None:
    """The scaling that Ministral 3 states among its RoPE's parameters."""
    stated = config.get(_rope_key(config))
    if not isinstance(stated, dict) or not stated.get("llama_4_scaling_beta"):
        return None
    rope = Settings(config.source, stated)
    return QueryScaling(rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings"))


def _rope_key(config: Settings) -> str:
    # transformers 5 gathers under rope_parameters what 4 kept in rope_scaling and at the top level.
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def _read_yarn(rope: Settings, theta: float, size: int) -> Rotary:
    factor, length = rope.number("factor"), rope.count("original_max_position_embeddings")
    require(factor >= 1, f"{rope.source}: factor is {factor}: YaRN needs at least 1")
    # The pairs that turn beta_fast and beta_slow times within the original length.
    first, last = (
        size / 2 * math.log(length / (math.tau * rope.number(name, turns)), theta)
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    growth = 0.1 * math.log(factor)
    gain = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    scaling = YarnScaling(factor, max(first, 0), min(last, size - 1))
    return Rotary(theta, size, scaling, rope.number("attention_factor", gain))


def _read_llama3(rope: Settings) -> Llama3Scaling:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    require(low < high, f"{rope.source}: high_freq_factor is {high}: it must exceed low_freq_factor, {low}")
    return Llama3Scaling(rope.number("factor"), low, high, rope.count("original_max_position_embeddings"))
