"""LoRA factors on stacked experts, as PEFT stores those of its `target_parameters`.

PEFT has one update for `gate_up_proj`. Ours of gate and of up are one of twice the rank, whose B is block
diagonal. Shapes: E experts, O outputs, I inputs, K an adapter's rank, L = K for each part of the outputs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_GATE_UP, _DOWN = "experts.gate_up_proj", "experts.down_proj"


class StackedFactor(NamedTuple):
    """A, [E, L, I], which PEFT stores as [E·L, I]; or B, [E, O, K], which it stores as [O, L·E]."""

    factor: Tensor
    parts: int
    is_a: bool

    def stored(self) -> Tensor:
        if self.is_a:
            return self.factor.flatten(0, 1)
        return torch.block_diag(
            *(rows.permute(1, 2, 0).flatten(1) for rows in self.factor.chunk(self.parts, 1))
        )

    def copy_(self, stored: Tensor) -> None:
        if self.is_a:
            self.factor.copy_(stored.view(self.factor.shape))
            return
        for part, (rows, band) in enumerate(
            zip(self.factor.chunk(self.parts, 1), stored.chunk(self.parts), strict=True)
        ):
            rows.copy_(band.chunk(self.parts, 1)[part].unflatten(1, (-1, len(rows))).permute(2, 0, 1))


def stacked_factors(
    name: str, a_ELI: Tensor, b_EOK: Tensor
) -> tuple[str, tuple[StackedFactor, StackedFactor]]:
    """PEFT's module for a stack's update, and the factors. It wraps the experts once for each stack."""
    module, parts = name.rpartition(".")[0], a_ELI.shape[1] // b_EOK.shape[2]
    factors = StackedFactor(a_ELI, parts, is_a=True), StackedFactor(b_EOK, parts, is_a=False)
    return f"{module}.base_layer" if name.endswith(_GATE_UP) else module, factors


def stack_options(rank: int, alpha: float, adapts_stacks: bool) -> dict[str, Any]:
    """The entries of an adapter's config that concern stacks."""
    if not adapts_stacks:
        return {"target_parameters": [], "rank_pattern": {}, "alpha_pattern": {}}
    patterns = {"rank_pattern": {_GATE_UP: 2 * rank}, "alpha_pattern": {_GATE_UP: 2 * alpha}}
    return {"target_parameters": [_GATE_UP, _DOWN], **patterns}
