"""Adapters as PEFT stores them, under the module names of the published models."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models import shards
from canvasanneal.models.files import Settings, find_folder, write_json
from canvasanneal.models.layers import LowRank
from canvasanneal.models.layout import Stack, places
from canvasanneal.models.lora import attach
from canvasanneal.models.peft_stacks import StackedFactor, stack_options, stacked_factors
from canvasanneal.models.policy import Policy
from canvasanneal.models.transformer import Transformer

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Kept in the weights' metadata, since PEFT warns of keys in its config that it does not know.
VERSION_KEY, VERSION = "canvasanneal_adapter_version", "1"
_BLOCK_SIZE_KEY, _CHANGES_KEY = "canvasanneal_block_size", "canvasanneal_base_changes"
_ONE_ADAPTER = "the encoder and the decoder share their weights here, and must share one adapter too"


class TrainedAs(NamedTuple):
    """How an adapter's base model was loaded, as far as the adapter says."""

    block_size: int | None = None
    convert: bool = False
    bare_prompts: bool = False


def trained_as(path: str | Path) -> TrainedAs:
    folder = find_folder(path, (CONFIG, WEIGHTS))
    Settings.read(folder / CONFIG)  # whose absence says most about a wrong folder
    shards.read_header(folder / WEIGHTS)
    with safe_open(folder / WEIGHTS, "pt") as opened:
        metadata = opened.metadata() or {}
    version, size = metadata.get(VERSION_KEY, VERSION), metadata.get(_BLOCK_SIZE_KEY, "0")
    require(
        version == VERSION, f"{folder} is an adapter of format {version}: upgrade canvasanneal to read it"
    )
    require(size.isdecimal(), f"{folder / WEIGHTS}: {_BLOCK_SIZE_KEY} is {size!r}, not a whole number")
    changes = metadata.get(_CHANGES_KEY, "").split()
    return TrainedAs(int(size) or None, "convert" in changes, "bare_prompts" in changes)


def read_adapter(policy: Policy, path: str | Path) -> None:
    """Attach a stored adapter. On the meta device, check it and read no weights."""
    folder = find_folder(path, (CONFIG, WEIGHTS))
    config = Settings.read(folder / CONFIG)
    config.implements(
        peft_type="LORA",
        alora_invocation_tokens=None,
        bias="none",
        # The other ways to start an adapter also change the base weights.
        init_lora_weights=(True, False, "gaussian", "eva", "orthogonal"),
        layer_replication=None,
        lora_bias=False,
        modules_to_save=(None, []),
        use_dora=False,
    )
    stored = shards.read_header(folder / WEIGHTS)
    rank, alpha = rank_and_alpha(config)
    stacks = [name for name, place in places(policy).items() if isinstance(place, Stack)]
    adapts_stacks = bool(stacks and config.get("target_parameters"))
    config.implements(**stack_options(rank, alpha, adapts_stacks))

    def chosen(name: str, _: bool) -> bool:
        roles = {
            adapts_stacks if name in stacks else _targeted(config, each) for each in _roles(policy, name)
        }
        require(len(roles) == 1, f"{config.source} targets {name} or its twin alone: {_ONE_ADAPTER}")
        return roles.pop()

    attach(policy, rank, alpha, chosen)
    factors = _factors(policy)
    shards.check_tensors(stored, {name: _as_stored(x) for name, x in factors.items()}, folder / WEIGHTS)
    if policy.device.type == "meta":
        return
    for name, tensor in shards.read_tensors(stored):
        factors[name].copy_(tensor)
    # A later tensor has overwritten its twin, and a stack keeps only the blocks that ours has.
    for name, tensor in shards.read_tensors(stored) if _twins(policy) else ():
        held = _as_stored(factors[name])
        require(held.equal(tensor.to(held)), f"{folder / WEIGHTS}: {name} cannot be loaded: {_ONE_ADAPTER}")


def rank_and_alpha(config: Settings) -> tuple[int, float]:
    """An adapter's rank, and the alpha that scales its updates by alpha / rank, under rsLoRA too."""
    rank, alpha = config.count("r"), config.number("lora_alpha")
    return rank, alpha * rank**0.5 if config.get("use_rslora") else alpha


def write_adapter(policy: Policy, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
    """Write the adapter in fp32. `weights`, such as masters, stand in for the parameters that they name."""
    update = next(module for module in policy.modules() if isinstance(module, LowRank))
    folder.mkdir(parents=True, exist_ok=True)
    found = _factors(policy, weights)
    factors = {name: _as_stored(x).to("cpu", torch.float32, copy=True) for name, x in found.items()}
    changes = ["convert"] * policy.origin.converted + ["bare_prompts"] * policy.origin.bare_prompts
    facts = {VERSION_KEY: VERSION, _BLOCK_SIZE_KEY: policy.block_size, _CHANGES_KEY: " ".join(changes)}
    shards.write_file(folder / WEIGHTS, factors, **{key: str(value) for key, value in facts.items() if value})
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": policy.origin.path,
        "r": update.rank,
        "lora_alpha": update.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules(policy, weights),
        "task_type": None,
        "inference_mode": True,
    }
    if any(isinstance(factor, StackedFactor) for factor in found.values()):
        config |= stack_options(update.rank, update.alpha, True)
    write_json(folder / CONFIG, config)


def _factors(
    policy: Policy, weights: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor | StackedFactor]:
    found: dict[str, Tensor | StackedFactor] = {}
    for name, place in places(policy, weights).items():
        if place.a is None or place.b is None:
            continue
        pair: Sequence[Tensor | StackedFactor] = place.a, place.b
        module = name.removesuffix(".weight")
        if isinstance(place, Stack):
            module, pair = stacked_factors(module, place.a, place.b)
        for role, (letter, factor) in product(_roles(policy, module), zip("AB", pair, strict=True)):
            found[f"base_model.model.{role}.lora_{letter}.weight"] = factor
    return found


def _as_stored(factor: Tensor | StackedFactor) -> Tensor:
    return factor if isinstance(factor, Tensor) else factor.stored()


def _twins(policy: Policy) -> tuple[str, str] | None:
    return policy.family.twins if isinstance(policy, Transformer) else None


def _roles(policy: Policy, module: str) -> list[str]:
    """The names under which transformers holds a module. PEFT adapts each by itself."""
    twins = _twins(policy)
    return [module, module.replace(*twins, 1)] if twins and module.startswith(twins[0]) else [module]


def _targeted(config: Settings, module: str) -> bool:
    """PEFT's rule: a string is a pattern for the whole name, and a list holds names or their endings."""

    def matches(choice: str | list[str]) -> bool:
        if isinstance(choice, str) and choice.lower() == "all-linear":  # every one but the head
            return True
        if isinstance(choice, str):
            return re.fullmatch(choice, module) is not None
        return any(f".{module}".endswith(f".{ending}") for ending in choice)

    layers, layer = config.get("layers_to_transform", []), re.search(r"\.(\d+)\.", module)
    if layers != [] and (
        layer is None or int(layer[1]) not in (layers if isinstance(layers, list) else [layers])
    ):
        return False
    return matches(config.get("target_modules", [])) and not matches(config.get("exclude_modules", []))


def _target_modules(policy: Policy, weights: Mapping[str, Tensor] | None) -> list[str]:
    """Last names where they are enough. LLaDA's `ff_out`, which is also its head, needs full ones."""
    adapted = {
        name.removesuffix(".weight"): place.a is not None
        for name, place in places(policy, weights).items()
        if not isinstance(place, Stack)
    }
    if _twins(policy):  # a vision tower has the same last names
        return sorted(role for name in filter(adapted.get, adapted) for role in _roles(policy, name))
    others = {name.rpartition(".")[2] for name, has_update in adapted.items() if not has_update}
    names = (name for name, has_update in adapted.items() if has_update)
    return sorted({name if (last := name.rpartition(".")[2]) in others else last for name in names})
