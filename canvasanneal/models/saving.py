"""Results that other libraries load.

`weights` maps names of `named_parameters()` to tensors, such as fp32 masters, that are saved in their stead.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.files import write_json
from canvasanneal.models.layout import Place, places
from canvasanneal.models.masked_lm import MaskedLM
from canvasanneal.models.peft_format import write_adapter
from canvasanneal.models.policy import Policy
from canvasanneal.models.shards import read_tensor, write_shards


def save_adapter(policy: Policy, folder: str | Path, weights: Mapping[str, Tensor] | None = None) -> None:
    """Write the adapter in PEFT's format, in fp32."""
    _check_names(policy, weights)
    write_adapter(policy, Path(folder), weights)


def save_model(
    policy: Policy,
    folder: str | Path,
    weights: Mapping[str, Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Write the model in its published layout, with its tokenizer and with any adapter merged.

    `dtype` defaults to the model's own. Merging is done in fp32 and rounded once. A quantised model is
    saved unquantised: its int8 weights are read from its checkpoint again, a tensor at a time.
    """
    _check_names(policy, weights)
    folder, dtype, found = Path(folder), dtype or policy.dtype, places(policy, weights)
    stored = policy.origin.stored
    if policy.quantize:
        require(stored, "this model was quantised in memory, so its unrounded weights cannot be saved")
        require(
            folder.resolve() not in {file.parent.resolve() for file in {x.file for x in stored.values()}},
            f"{folder} holds the unrounded weights of this quantised model: save it elsewhere",
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").unlink(missing_ok=True)  # written last, so that half a model does not load
    layout = {
        name: torch.empty(
            place.weight.shape if place.scales is None else stored[name].shape,
            dtype=place.weight.dtype if place.keeps_dtype else dtype,
            device="meta",
        )
        for name, place in found.items()
    }
    write_shards(folder, layout, (_unrounded(policy, name, place).merged() for name, place in found.items()))
    for name, content in policy.origin.companions.items():
        (folder / name).write_bytes(content)
    config = dict(policy.origin.config)
    for key in [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]:
        config[key] = str(dtype).removeprefix("torch.")
    if isinstance(policy, MaskedLM):  # it may have been loaded from a checkpoint with further heads
        config["architectures"] = [type(policy.model).__name__]
    write_json(folder / "config.json", config)


def _unrounded(policy: Policy, name: str, place: Place) -> Place:
    if place.scales is None:
        return place
    published = read_tensor(policy.origin.stored, name).to(policy.device)
    require(
        place.was_quantized_from(published),
        f"{name} in {policy.origin.path} has changed since this quantised model was loaded from it",
    )
    return replace(place, weight=published, scales=None)


def _check_names(policy: Policy, weights: Mapping[str, Tensor] | None) -> None:
    unknown = sorted(set(weights or ()) - dict(policy.named_parameters()).keys())
    require(not unknown, f"weights name no parameter of the model: {', '.join(unknown[:3])}")
