"""Where the tensors of a published checkpoint lie within a policy's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from canvasanneal.models.layers import Experts, GroupRouter, LowRank
from canvasanneal.models.policy import Policy


@dataclass(frozen=True)
class Place:
    """Views of one published tensor, and of the LoRA factors on it."""

    weight: Tensor
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 0.0
    keeps_dtype: bool = False
    """Saved as it is, whatever the precision of the rest."""

    def merged(self) -> Tensor:
        if self.a is None or self.b is None:
            return self.weight
        device = self.weight.device
        return self.weight.float().addmm(
            self.b.to(device).float(), self.a.to(device).float(), alpha=self.scale
        )


def places(policy: Policy, weights: Mapping[str, Tensor] | None = None) -> dict[str, Place]:
    """By published name, a tied tensor once. `weights` stand in for the parameters that they name."""
    values = {
        name: value.detach() for name, value in {**dict(policy.named_parameters()), **(weights or {})}.items()
    }
    modules = dict(policy.named_modules())

    def place(weight: Tensor, lora: str, expert: int | slice = slice(None)) -> Place:
        if not isinstance(update := modules.get(lora), LowRank):
            return Place(weight[expert])
        a, b = values[f"{lora}.a"], values[f"{lora}.b"]
        return Place(weight[expert], a[expert], b[expert], update.alpha / update.rank)

    found = {}
    for name, _ in policy.named_parameters():
        owner, _, leaf = name.rpartition(".")
        module = modules[owner]
        if isinstance(module, Experts) and leaf == "down":
            for projection, stack in Experts.split(values[f"{owner}.gate_up"], values[name]).items():
                for expert in range(module.count):
                    published = policy.published_name(f"{owner}.{expert}.{projection}.weight")
                    found[published] = place(stack, f"{owner}.lora.{projection}", expert)
        elif not isinstance(module, Experts | LowRank):
            adapted = leaf == "weight"
            found[policy.published_name(name)] = (
                place(values[name], f"{owner}.lora") if adapted else Place(values[name])
            )
    for name, module in modules.items():
        if isinstance(module, GroupRouter):
            found[policy.published_name(f"{name}.expert_bias")] = Place(module.expert_bias, keeps_dtype=True)
    return found
