"""An autoregressive checkpoint as a block model: it gains a mask token, and SFT teaches it the rest.

Nothing here is random, since a resumed run converts its base again.
"""

from dataclasses import replace

import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.chat_template import BARE_TEMPLATE
from canvasanneal.models.family import BLOCK_VERSION, BLOCK_VERSION_KEY, Family
from canvasanneal.models.files import Settings, block_size_in_name
from canvasanneal.models.policy import Origin, Policy
from canvasanneal.models.tokenizer_files import TEMPLATE, with_mask_token, with_template
from canvasanneal.models.transformer import Transformer

_ROWS = 64  # a vocabulary grows to a multiple of this, which keeps the head's matrix products aligned
_SUMMED_ROWS = 4096
_SAME_ROW_GAP = 0.02  # of a row's length


def with_block_size(
    path: str,
    config: Settings,
    family: Family | None,
    block_size: int | None,
    adapters: int | None,
    convert: bool,
) -> tuple[Settings, str]:
    """A block model's config, stating the block in use, and where that size came from."""
    if family is None or family.blocks.size is None:
        require(
            block_size is None,
            f"block_size is {block_size}, but {path} is bidirectional and has no blocks: leave it unset",
        )
        return config, ""
    if family.needs_conversion(config):
        require(
            convert or block_size == 1,
            f"{path} is an autoregressive model: run `canvasanneal sft` on it first, and use the result",
        )
        config = config.updated(block_size=None)
    version = config.get(BLOCK_VERSION_KEY, BLOCK_VERSION)
    require(
        version == BLOCK_VERSION,
        f"{config.source}: {BLOCK_VERSION_KEY} is {version!r}: upgrade canvasanneal to read it",
    )
    sizes = {
        "model.block_size": block_size,
        "the adapter": adapters,
        "config.json": None if config.get(family.block_key) is None else config.count(family.block_key),
        "the model's name": block_size_in_name(path) if family.names_its_block else None,
        "the family's default": family.blocks.size,
    }
    source = next(source for source, size in sizes.items() if size)
    return config.updated(**{family.block_key: sizes[source]}), source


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
        companions = with_mask_token(companions, origin.tokenizer.added_tokens, mask_id)
    return replace(origin, config=config, companions=companions, converted=True)


def with_bare_template(origin: Origin) -> Origin:
    """The origin of a model whose chat template was replaced. Its tokenizer is saved with the new one."""
    if origin.companions.get(TEMPLATE) == BARE_TEMPLATE.encode():
        return origin
    companions = with_template(origin.companions, BARE_TEMPLATE)
    return replace(origin, companions=companions, converted=True, bare_prompts=True)


def vocabulary_tables(policy: Transformer) -> dict[str, Tensor]:
    """The embedding and the head by published name, a tied one once."""
    names = ("embed_tokens.weight", "lm_head.weight")[: 1 if policy.shape.tied_head else 2]
    return {policy.published_name(name): policy.get_parameter(name).detach() for name in names}


def fill_new_rows(policy: Transformer, stored_rows: int) -> None:
    """Set the mask's rows, and any after the stored ones, to the mean row, whose logit never leads."""
    for table in vocabulary_tables(policy).values():
        # In fp64 on the CPU, so that neither the device nor the number of threads changes the result.
        sums = [rows.cpu().double().sum(0) for rows in table[:stored_rows].split(_SUMMED_ROWS)]
        mean = (torch.stack(sums).sum(0) / stored_rows).to(table)
        table[stored_rows:] = mean
        table[policy.mask_id] = mean


def has_untrained_row(policy: Policy, token: int) -> bool:
    """Whether the head gives a token nearly the row of one that ends no reply, as a base model's may."""
    if not isinstance(policy, Transformer):
        return False
    *_, head = vocabulary_tables(policy).values()
    row = head[token].float()
    gaps = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_SUMMED_ROWS)])
    gaps[[policy.mask_id, *policy.stop_ids]] = torch.inf
    return bool(gaps.min() <= _SAME_ROW_GAP * row.norm())
