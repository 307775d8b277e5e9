"""An autoregressive checkpoint as a block model: it gains a mask token, and SFT teaches it the rest.

Nothing here is random, since a resumed run converts its base again.
"""

from dataclasses import replace

import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.chat_template import BARE_TEMPLATE
from canvasanneal.models.family import BLOCK_VERSION, BLOCK_VERSION_KEY, Family
from canvasanneal.models.files import Settings
from canvasanneal.models.policy import Origin
from canvasanneal.models.transformer import Transformer

_ROWS = 64  # a vocabulary grows to a multiple of this, which keeps the head's matrix products aligned
_SUMMED_ROWS = 4096
_TEMPLATE = "chat_template.jinja"
_SUPERSEDED = ("added_tokens.json", "special_tokens_map.json")  # they list the tokens without the mask


def with_block_size(
    path: str, config: Settings, family: Family | None, block_size: int | None, convert: bool
) -> Settings:
    """A block model's config, stating the block in use: as given, else its own, else its family's."""
    if family is None or family.block_size is None:
        require(
            block_size is None,
            f"block_size is {block_size}, but {path} is bidirectional and has no blocks: leave it unset",
        )
        return config
    if family.needs_conversion(config):
        require(
            convert or block_size == 1,
            f"{path} is an autoregressive model: run `canvasanneal sft` on it first, and use the result",
        )
        return config.updated(block_size=block_size or family.block_size)
    version = config.get(BLOCK_VERSION_KEY, BLOCK_VERSION)
    require(
        version == BLOCK_VERSION,
        f"{config.source}: {BLOCK_VERSION_KEY} is {version!r}: upgrade canvasanneal to read it",
    )
    return config.updated(block_size=block_size or config.count("block_size", family.block_size))


def convert_origin(origin: Origin) -> Origin:
    """The config and tokenizer files that the converted model is saved with."""
    mask_id, rows = origin.special.mask_id, origin.config["vocab_size"]
    config = origin.config | {
        "vocab_size": rows if mask_id < rows else (mask_id // _ROWS + 1) * _ROWS,
        "mask_token_id": mask_id,
        BLOCK_VERSION_KEY: BLOCK_VERSION,
    }
    companions = origin.companions
    if origin.tokenizer is not None:
        kept = {name: content for name, content in companions.items() if name not in _SUPERSEDED}
        companions = kept | origin.tokenizer.files()
    return replace(origin, config=config, companions=companions, converted=True)


def with_bare_template(origin: Origin) -> Origin:
    """The origin of a model whose chat template was replaced. Its tokenizer is saved with the new one."""
    assert origin.tokenizer is not None
    if origin.companions.get(_TEMPLATE) == BARE_TEMPLATE.encode():
        return origin
    return replace(origin, companions=origin.companions | origin.tokenizer.files(), converted=True)


def vocabulary_tables(policy: Transformer) -> dict[str, Tensor]:
    """The embedding and the head by published name, a tied one once."""
    names = ("embed_tokens.weight", "lm_head.weight")[: 1 if policy.shape.tied_head else 2]
    return {policy.published_name(name): policy.get_parameter(name).detach() for name in names}


def fill_new_rows(policy: Transformer, stored_rows: int) -> None:
    """The mask's rows, and any after the stored ones, start at the mean, whose logit never leads."""
    for table in vocabulary_tables(policy).values():
        # In fp64 on the CPU, so that neither the device nor the number of threads changes the result.
        sums = [rows.cpu().double().sum(0) for rows in table[:stored_rows].split(_SUMMED_ROWS)]
        mean = (torch.stack(sums).sum(0) / stored_rows).to(table)
        table[stored_rows:] = mean
        table[policy.mask_id] = mean
