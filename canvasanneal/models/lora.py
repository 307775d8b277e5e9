"""Low-rank adapters on a policy's projections and experts."""

import re
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Literal

import torch
from torch import nn

from canvasanneal.errors import require
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.joints import stored_factors
from canvasanneal.models.layers import Experts, Linear, LowRank, SoftmaxRouter
from canvasanneal.models.policy import Policy

_BEYOND_DENSE = re.compile(r"\.(experts|self_conditioning)\.")  # in published names


def add_lora(
    model: Policy,
    rank: int = LoraConfig.rank,
    alpha: float = LoraConfig.alpha,
    targets: Literal["attention", "dense", "all"] = LoraConfig.targets,
    *,
    seed: int = 0,
) -> Policy:
    """Add a LoRA adapter in place, as the only part that trains, and return the model.

    The settings are those of `LoraConfig`. The adapter is fp32 in a model of any dtype, since in bf16 an
    optimiser's small steps would be rounded away.
    """
    check_policy(model)
    require(isinstance(rank, Integral), f"rank is {rank!r}: it must be an integer")
    init_adapter(model, LoraConfig(int(rank), float(alpha), targets), seed, torch.float32)
    return model


def check_policy(model: object) -> None:
    """A wrapper, such as DistributedDataParallel or torch.compile's, would rename every parameter."""
    require(
        isinstance(model, Policy),
        f"give the model that load_model returned, without any wrapper, not a {type(model).__name__}",
    )


def init_adapter(policy: Policy, config: LoraConfig, seed: int, dtype: torch.dtype | None = None) -> None:
    """Add an adapter that changes nothing yet, by default in the model's dtype, and train only that."""
    routers = {
        policy.published_name(n) for n, part in policy.named_modules() if isinstance(part, SoftmaxRouter)
    }

    def chosen(name: str, attention: bool) -> bool:
        if attention or name in routers:
            return attention
        return config.targets == "all" or (config.targets == "dense" and not _BEYOND_DENSE.search(name))

    attach(policy, config.rank, config.alpha, chosen, dtype)
    policy.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, factor in stored_factors(policy).items():
        if name.endswith(".a") and not factor.is_meta:
            bound = factor.shape[-1] ** -0.5  # as PEFT starts A
            factor.copy_(torch.empty(factor.shape).uniform_(-bound, bound, generator=generator))
    for factor in lora_parameters(policy).values():
        factor.requires_grad_()


def lora_parameters(policy: Policy) -> dict[str, nn.Parameter]:
    return {
        name: factor
        for prefix, module in policy.named_modules()
        if isinstance(module, LowRank)
        for name, factor in module.named_parameters(prefix)
    }


def attach(
    policy: Policy,
    rank: int,
    alpha: float,
    chosen: Callable[[str, bool], bool],
    dtype: torch.dtype | None = None,
) -> None:
    """Put zero factors on each projection for which `chosen(published name, is attention)` holds."""
    require(
        not lora_parameters(policy), "the model already has an adapter: train that one, or merge it first"
    )

    def update(name: str, shape: torch.Size, parts: dict[str, int], attention: bool) -> LowRank | None:
        (*stack, outputs, inputs), (parent, _, own) = shape, name.rpartition(".")
        names = list(parts) or [own]
        targets = [part for part in names if chosen(policy.published_name(f"{parent}.{part}"), attention)]
        if not targets:
            return None
        zeros = partial(torch.zeros, dtype=dtype or policy.dtype, device=policy.device)
        a, b = zeros(*stack, len(names) * rank, inputs), zeros(*stack, outputs, rank)
        return LowRank(a, b, alpha, parts, targets)

    for name, attention in policy.projections().items():
        module = policy.get_submodule(name)
        if isinstance(module, Experts):
            for product, layout in module.products.items():
                if lora := update(f"{name}.0.{product}", *layout, attention):
                    module.lora[product] = lora
        elif isinstance(module, Linear):
            module.lora = update(name, module.shape, module.parts, attention)
        elif isinstance(module, SoftmaxRouter):
            module.lora = update(name, module.weight.shape, {}, attention)
        elif isinstance(module, nn.Linear) and (lora := update(name, module.weight.shape, {}, attention)):
            adapted = Linear(module.weight, module.bias)  # type: ignore[arg-type]
            adapted.lora = lora
            policy.set_submodule(name, adapted)
    require(lora_parameters(policy), "the adapter's targets match none of this model's projections")
