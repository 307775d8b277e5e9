"""Load a policy from a folder or a hub id. No code of the checkpoint is ever run."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from canvasanneal.errors import require
from canvasanneal.models import conversion, shards
from canvasanneal.models.config import ModelConfig, check_block_size, check_quantize
from canvasanneal.models.family import Family, find_family, known_families
from canvasanneal.models.files import COMPANIONS, INDEX, Settings, find_folder, find_weights, read_companions
from canvasanneal.models.gpus import check_gpu, has_gpu
from canvasanneal.models.layout import Place, places
from canvasanneal.models.masked_lm import is_masked_lm, load_masked_lm
from canvasanneal.models.peft_format import TrainedAs, read_adapter, trained_as
from canvasanneal.models.policy import Origin, Policy
from canvasanneal.models.quantization import quantize_policy
from canvasanneal.models.tokenizer import read_vocabulary
from canvasanneal.models.transformer import Transformer
from canvasanneal.ops.backends import backend_for
from canvasanneal.ops.native.library import use_huge_pages

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def load_model(
    path: str | Path,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    adapter: str | Path | None = None,
    block_size: int | None = None,
    quantize: str | None = None,
    *,
    convert: bool = False,
    bare_prompts: bool = False,
) -> Policy:
    """Load a diffusion LM or a transformers masked LM, and a PEFT adapter if given, all frozen.

    `block_size` replaces a block model's own. `quantize="int8"` rounds the experts, MLPs and projections as
    they are read. With `convert`, an autoregressive checkpoint is given a mask token and loads as a block
    model, which then needs SFT; at `block_size=1` it is the model that it was. `bare_prompts` replaces the
    chat template with one that has no roles. An adapter that this package saved brings all three as it was
    trained.
    """
    if adapter is not None and torch.device(device).type != "meta":
        # A wrong adapter is refused before the weights are read.
        load_skeleton(path, dtype, adapter, block_size, quantize, convert=convert)
    return _load(
        path, torch.device(device), dtype, adapter, block_size, quantize, convert, bare_prompts, True
    )


def load_skeleton(
    path: str | Path,
    dtype: torch.dtype = torch.float32,
    adapter: str | Path | None = None,
    block_size: int | None = None,
    quantize: str | None = None,
    *,
    convert: bool = False,
    bare_prompts: bool = False,
    weights: bool = True,
) -> Policy:
    """The policy on the meta device, checked without reading or downloading any of the model's weights.

    With `weights=False` its shards are not checked, and need not exist.
    """
    return _load(
        path, torch.device("meta"), dtype, adapter, block_size, quantize, convert, bare_prompts, weights
    )


def load_configured(
    model: ModelConfig, device: str | torch.device, dtype: torch.dtype, **options: Any
) -> Policy:
    """The policy that a command's settings name; on the meta device, its skeleton."""
    assert model.path
    load = load_skeleton if device == "meta" else partial(load_model, device=device)
    named = {name: getattr(model, name) for name in ("adapter", "block_size", "quantize", "bare_prompts")}
    return load(model.path, dtype=dtype, **named, **options)


def _load(
    path: str | Path,
    device: torch.device,
    dtype: torch.dtype,
    adapter: str | Path | None,
    block_size: int | None,
    quantize: str | None,
    convert: bool,
    bare_prompts: bool,
    weights: bool,
) -> Policy:
    require(dtype in _DTYPES, f"dtype is {dtype!r}: use torch.float32, torch.bfloat16 or torch.float16")
    check_block_size(block_size, "block_size")
    check_quantize(quantize, "quantize")
    if device.type == "cuda":
        check_gpu(device)
    folder = find_folder(path, ("config.json",))
    require(
        (folder / "config.json").exists() or not (folder / "adapter_config.json").exists(),
        f"{path} holds an adapter: give it as the adapter, and its base model as the path",
    )
    config = Settings.read(folder / "config.json")
    family = _check_family(config)
    require(
        family is not None or quantize is None,
        f"quantize is {quantize}, but {path} is a masked LM, which transformers runs: leave it unset",
    )
    trained = TrainedAs() if adapter is None else trained_as(adapter)
    convert, bare_prompts = convert or trained.convert, bare_prompts or trained.bare_prompts
    config, block_source = conversion.with_block_size(
        str(path), config, family, block_size, trained.block_size, convert
    )
    if family is not None:
        family.architecture(config)  # refuses options that are not implemented, before any download
    is_skeleton = device.type == "meta"
    if not is_skeleton:
        find_weights(path)
    folder = find_folder(path, ("config.json", INDEX, *COMPANIONS))
    repository = None if folder == Path(path).expanduser() else str(path).partition("@")[0]
    stored = shards.read_headers(folder, repository if is_skeleton else None) if weights else None
    source = repository or str(folder.resolve())
    vocabulary = read_vocabulary(folder, config, family, bare_prompts)
    origin = Origin(source, config.values, *vocabulary, read_companions(folder), block_source=block_source)
    if bare_prompts:
        origin = conversion.with_bare_template(origin)
    if family is None:
        policy: Policy = load_masked_lm(folder, origin, device, dtype)
    else:
        policy = _load_transformer(folder, stored, config, family, origin, device, dtype, quantize)
    for token in (policy.mask_id, *policy.stop_ids):
        require(
            token < policy.vocab_size, f"{config.source}: special token {token} is outside the vocabulary"
        )
    if adapter is not None:
        read_adapter(policy, adapter)
    return policy.requires_grad_(False).eval()


def _load_transformer(
    folder: Path,
    stored: dict[str, shards.Stored] | None,
    config: Settings,
    family: Family,
    origin: Origin,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None,
) -> Transformer:
    rows = family.architecture(config).vocab_size
    if family.needs_conversion(config):
        origin = conversion.convert_origin(origin)
        config = config.updated(**origin.config)
    if stored is None:
        return build_transformer(config, family, origin, device, dtype, quantize)
    policy = build_transformer(config, family, origin, "meta", dtype)
    embedding, head = (policy.published_name(f"{name}.weight") for name in ("embed_tokens", "lm_head"))
    # Some checkpoints also store what follows from the rest: a tied head, or RoPE's frequencies.
    copies = {head} & stored.keys() if policy.shape.tied_head else set()
    carried = [name for name in stored if name.startswith(family.carried)]
    unused = {*copies, *carried, *(name for name in stored if name.endswith(".inv_freq"))}
    needed = {name: entry for name, entry in stored.items() if name not in unused}
    shards.check_tensors(
        needed, {name: place.weight for name, place in _places(policy, rows).items()}, folder
    )
    if device.type == "meta":
        return quantize_policy(policy) if quantize else policy
    require(
        not copies or shards.read_tensor(stored, embedding).equal(shards.read_tensor(stored, head)),
        f"{config.source} ties {head} to the embedding, but the stored tensors differ: untie them there",
    )
    origin = replace(origin, stored=needed, carried={n: shards.read_tensor(stored, n) for n in carried})
    policy = build_transformer(config, family, origin, device, dtype, quantize)
    found = _places(policy, rows)
    for name, tensor in shards.read_tensors(needed):
        found[name].fill(tensor)
    if origin.converted:
        conversion.fill_new_rows(policy, rows)
    return policy


def build_transformer(
    config: Settings,
    family: Family,
    origin: Origin,
    device: str | torch.device,
    dtype: torch.dtype,
    quantize: str | None = None,
) -> Transformer:
    """Frozen and uninitialised. Each parameter is allocated once, where and as it will stay."""
    with torch.device("meta"):
        policy = (family.model or Transformer)(family.architecture(config), family, origin)
    if quantize:
        quantize_policy(policy)
    allocated = {
        id(old): nn.Parameter(
            torch.empty(old.shape, dtype=dtype if old.is_floating_point() else old.dtype, device=device),
            requires_grad=False,
        )
        for old in policy.parameters()
    }
    if torch.device(device).type == "cpu" and backend_for(torch.device(device)) == "native":
        for weight in allocated.values():
            use_huge_pages(weight)
    for name, old in list(policy.named_parameters(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        setattr(policy.get_submodule(owner), leaf, allocated[id(old)])
    for module in policy.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device))
    return policy


def resolve_device(config: ModelConfig) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not has_gpu()):
        return torch.device("cpu")
    own = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = torch.device(config.device if ":" in config.device else own)
    check_gpu(device)
    return device


def resolve_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    if config.dtype == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return getattr(torch, config.dtype)


def _check_family(config: Settings) -> Family | None:
    """The family, or None for a masked LM."""
    config.implements(quantization_config=None)
    family = find_family(config)
    require(
        family is not None or is_masked_lm(config),
        f"{config.source}: unknown model family {config.get('architectures')}; "
        f"architectures must name {', '.join(known_families())} or a transformers masked LM",
    )
    return family


def _places(policy: Transformer, rows: int) -> dict[str, Place]:
    """The place of each stored tensor. A converted model may have more than the stored `rows` of tokens."""
    tables = {name: Place(table[:rows]) for name, table in conversion.vocabulary_tables(policy).items()}
    return places(policy) | tables
