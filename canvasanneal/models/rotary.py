"""A checkpoint's RoPE: how its config states it, and the angles that follow.

Shapes: P positions, J pairs of channels that are rotated.
"""

import json
import math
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
class Rotary:
    theta: float
    size: int
    """The channels that are rotated, at the start of each head."""
    scaling: Llama3Scaling | None = None

    def tables(self, length: int, device: torch.device) -> Rope:
        count = partial(torch.arange, dtype=torch.float32, device=device)
        frequency_J = (self.theta ** (count(0, self.size, 2) / self.size)).reciprocal()
        if self.scaling is not None:
            frequency_J = self.scaling.apply(frequency_J)
        angle_PJ = torch.outer(count(length), frequency_J)
        return angle_PJ.cos(), angle_PJ.sin()


def read_rotary(
    config: Settings,
    head_dim: int,
    *,
    theta: float | None = None,
    fraction: float | None = None,
    llama3: bool = False,
) -> Rotary:
    """`theta` and `fraction` are the family's defaults. One with no `fraction` always rotates whole heads."""
    # transformers 5 gathers under rope_parameters what 4 kept in rope_scaling and at the top level.
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    stated = config.get(key, {})
    kinds = ("default", "llama3") if llama3 else ("default",)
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
    return Rotary(rope.number("rope_theta", theta), size, _read_llama3(rope) if kind == "llama3" else None)


def _read_llama3(rope: Settings) -> Llama3Scaling:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    require(low < high, f"{rope.source}: high_freq_factor is {high}: it must exceed low_freq_factor, {low}")
    return Llama3Scaling(rope.number("factor"), low, high, rope.count("original_max_position_embeddings"))
