"""Where the tensors of a published checkpoint lie within a policy's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from canvasanneal import ops
from canvasanneal.errors import require
from canvasanneal.models.joints import StoredTensors, stored_views
from canvasanneal.models.layers import Experts, GroupRouter, Linear, LowRank, Scalar
from canvasanneal.models.policy import Policy
from canvasanneal.models.transformer import Transformer


@dataclass(frozen=True)
class Place:
    """Views of one published tensor, and of the LoRA factors on it."""

    weight: Tensor
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 0.0
    keeps_dtype: bool = False
    """Saved as it is, whatever the precision of the rest."""
    scales: Tensor | None = None
    """The scales of an int8 weight's rows."""

    def fill(self, published: Tensor) -> None:
        if self.scales is None:
            self.weight.copy_(published)
        else:
            values, scales = self._quantized(published)
            self.weight.copy_(values)
            self.scales.copy_(scales)

    def was_quantized_from(self, published: Tensor) -> bool:
        values, scales = self._quantized(published)
        return self.scales is not None and values.equal(self.weight) and scales.equal(self.scales)

    def _quantized(self, published: Tensor) -> ops.Quantized:
        """Quantises from the stored precision, so that the model's dtype does not change the result."""
        return ops.quantize(published.to(self.weight.device).float())

    def merged(self) -> Tensor:
        if self.a is None or self.b is None:
            return self.weight
        device = self.weight.device
        return self.weight.float().addmm(
            self.b.to(device).float(), self.a.to(device).float(), alpha=self.scale
        )


class Stack(Place):
    """A product of all of a layer's experts, [E, O, I], with its factors as `LowRank` holds them."""

    def merged(self) -> Tensor:
        if self.a is None or self.b is None:
            return self.weight
        merged, parts = self.weight.to(torch.float32, copy=True), self.a.shape[1] // self.b.shape[2]
        for rows, a, b in zip(*(x.chunk(parts, 1) for x in (merged, self.a, self.b)), strict=True):
            rows.baddbmm_(b.to(merged), a.to(merged), alpha=self.scale)
        return merged


def places(policy: Policy, weights: Mapping[str, Tensor] | None = None) -> dict[str, Place]:
    """By published name, a tied tensor once. `weights` stand in for the parameters that they name."""
    unknown = sorted(set(weights or ()) - dict(policy.named_parameters()).keys())
    require(not unknown, f"weights name no parameter of the model: {', '.join(unknown[:3])}")
    values, pieces = stored_views(policy, weights), StoredTensors(policy).pieces
    modules = dict(policy.named_modules())
    owners = {name: modules[piece.parameter.rpartition(".")[0]] for name, piece in pieces.items()}

    def place(weight: Tensor, scales: Tensor | None, lora: str, expert: int | slice = slice(None)) -> Place:
        scales = None if scales is None else scales[expert]
        if not isinstance(update := owners.get(f"{lora}.a"), LowRank):
            return Place(weight[expert], scales=scales)
        a, b = values[f"{lora}.a"], values[f"{lora}.b"]
        return Place(weight[expert], a[expert], b[expert], update.scale, scales=scales)

    found: dict[str, Place] = {}
    for name, module in owners.items():
        owner, _, leaf = name.rpartition(".")
        if isinstance(module, Experts) and isinstance(policy, Transformer) and policy.family.stacks_experts:
            found[policy.published_name(f"{name}_proj")] = _stack(module, owner, leaf, weights or {})
        elif isinstance(module, Experts) and leaf == "down":
            scales = (
                Experts.split(*(module.quantized(m).scales for m in module.MATRICES)) if module.int8 else {}
            )
            for projection, stack in Experts.split(values[f"{owner}.gate_up"], values[name]).items():
                for expert in range(module.count):
                    published = policy.published_name(f"{owner}.{expert}.{projection}.weight")
                    found[published] = place(
                        stack, scales.get(projection), f"{owner}.lora.{projection}", expert
                    )
        elif leaf == "weight":
            scales_O = None
            if isinstance(module, Linear) and module.int8:
                scales_O = pieces[name].of(module.quantized(leaf).scales)
            found[policy.published_name(name)] = place(values[name], scales_O, f"{owner}.lora")
        elif not isinstance(module, Experts | LowRank):
            found[policy.published_name(name)] = Place(values[name])
    for name, module in modules.items():
        if isinstance(module, GroupRouter):
            found[policy.published_name(f"{name}.expert_bias")] = Place(module.expert_bias, keeps_dtype=True)
        elif isinstance(module, Scalar):
            found[policy.published_name(name)] = Place(module.value)
    return found


def _stack(experts: Experts, prefix: str, matrix: str, weights: Mapping[str, Tensor]) -> Stack:
    def value(name: str) -> Tensor:
        return weights.get(f"{prefix}.{name}", experts.get_parameter(name)).detach()

    scales, product = experts.quantized(matrix).scales if experts.int8 else None, f"{matrix}_proj"
    if product not in experts.lora:
        return Stack(value(matrix), scales=scales)
    a, b, update = value(f"lora.{product}.a"), value(f"lora.{product}.b"), experts.lora[product]
    return Stack(value(matrix), a, b, cast(LowRank, update).scale, scales=scales)
