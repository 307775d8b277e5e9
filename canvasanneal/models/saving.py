"""Models and adapters in the forms that other libraries load."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models import peft_format
from canvasanneal.models.files import INDEX, SINGLE, read_companions, weight_files, write_json
from canvasanneal.models.layout import Place, places
from canvasanneal.models.lora import check_policy, lora_parameters
from canvasanneal.models.masked_lm import MaskedLM
from canvasanneal.models.policy import Policy
from canvasanneal.models.shards import read_tensor, write_shards
from canvasanneal.ops import autocast
from canvasanneal.ops.registry import check_float_dtype
from canvasanneal.storage import replacing

logger = logging.getLogger(__name__)
_own_files: WeakKeyDictionary[Policy, set[tuple[Path, int]]] = WeakKeyDictionary()


def save_adapter(model: Policy, folder: str | Path, *, overwrite: bool = False) -> None:
    """Write the adapter in PEFT's format, in fp32, for `load_model(path, adapter=folder)`.

    Only files that this same model saved earlier are replaced, unless `overwrite` is set.
    """
    check_policy(model)
    factors = lora_parameters(model)
    require(factors, "the model has no adapter to save: add one with add_lora, or use save_model")
    if others := [name for name, x in model.named_parameters() if x.requires_grad and name not in factors]:
        logger.warning("%s is trainable but no part of the adapter: only save_model keeps it", others[0])
    names = peft_format.CONFIG, peft_format.WEIGHTS
    with _adding_files(model, Path(folder).expanduser(), names, overwrite) as draft:
        peft_format.write_adapter(model, draft)


def save_model(
    model: Policy, folder: str | Path, *, dtype: torch.dtype | None = None, overwrite: bool = False
) -> None:
    """Write the model in its published layout, with its tokenizer and with any adapter merged.

    `dtype` defaults to the model's own. Merging is done in fp32 and rounded once, and leaves the live model
    as it is. Only files that this same model saved earlier are replaced, unless `overwrite` is set.
    """
    check_policy(model)
    check_float_dtype("save_model", dtype or model.dtype)
    folder = Path(folder).expanduser()
    sources = {file.parent.resolve() for file in {entry.file for entry in model.origin.stored.values()}}
    require(
        not model.quantize or folder.resolve() not in sources,
        f"{folder} holds the unrounded weights of this quantised model: save it elsewhere",
    )
    ours, theirs = model.origin.companions, read_companions(folder)
    changed = [name for name, content in ours.items() if theirs.get(name, content) != content]
    names = "config.json", INDEX, SINGLE, *weight_files(folder), *changed
    with _adding_files(model, folder, names, overwrite) as draft:
        write_model(model, draft, dtype=dtype)


@contextmanager
def _adding_files(model: Policy, folder: Path, old_names: Iterable[str], overwrite: bool) -> Iterator[Path]:
    """A draft folder, whose files take the place of `old_names` in `folder` once all are on disk.

    The first name is the config's. It goes first and comes last, so that a mix of two saves never loads.
    """
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file: name a folder")
    folder, own = folder.resolve(), _own_files.setdefault(model, set())
    config, *rest = (folder / name for name in old_names)
    for file in config, *rest:
        require(
            overwrite or not file.exists() or (file, file.stat().st_mtime_ns) in own,
            f"{file} already exists: name another folder, or pass overwrite=True",
        )
    staged = folder / ".saving"
    with replacing(staged, "What the folder held is intact") as draft:
        draft.mkdir(parents=True)
        yield draft
    for file in config, *rest:
        file.unlink(missing_ok=True)
    for new in sorted(staged.iterdir(), key=lambda file: file.name == config.name):
        file = new.replace(folder / new.name)
        own.add((file, file.stat().st_mtime_ns))
    staged.rmdir()


def write_model(
    policy: Policy,
    folder: Path,
    weights: Mapping[str, Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Fill a new folder. `weights`, such as fp32 masters, stand in for the parameters that they name.

    A quantised model is saved unquantised: its int8 weights are read from its checkpoint again, one by one.
    """
    dtype, found, stored = dtype or policy.dtype, places(policy, weights), policy.origin.stored
    require(
        stored or not policy.quantize,
        "this model was quantised in memory, so its unrounded weights cannot be saved",
    )
    folder.mkdir(parents=True, exist_ok=True)
    layout = {
        name: torch.empty(
            place.weight.shape if place.scales is None else stored[name].shape,
            dtype=place.weight.dtype if place.keeps_dtype else dtype,
            device="meta",
        )
        for name, place in found.items()
    }
    merged = (_unrounded(policy, name, place).merged() for name, place in found.items())
    with autocast.disabled(next(policy.parameters())):
        write_shards(folder, layout | policy.origin.carried, chain(merged, policy.origin.carried.values()))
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
