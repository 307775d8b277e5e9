"""Infilling: a text with gaps as a canvas, and the filled canvas as text again."""

import math
import re
from dataclasses import replace
from itertools import chain, groupby

import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.policy import Policy
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.sampling.config import SamplingConfig


def encode_gaps(model: Policy, text: str, is_reply: bool) -> Tensor:
    """The text's ids with masks in its gaps, and then the token that ends a reply or a document."""
    tokenizer = model.tokenizer
    assert tokenizer is not None
    [mask] = tokenizer.spell(torch.tensor([model.mask_id])) if model.has_mask else ["[MASK]"]
    require(
        not model.has_mask or tokenizer.encode_rendered([mask])[0].tolist() == [model.mask_id],
        "this model's tokenizer has no mask token, so it cannot mark the gaps of --canvas",
    )
    parts = re.split(rf"\[MASK(?::(\d+))?\]|{re.escape(mask)}", text)
    counts = [int(count or 1) for count in parts[1::2]]
    require(sum(counts), "--canvas has no gap: write [MASK] for one token, or [MASK:8] for eight")
    require(
        sum(counts) <= model.max_length,
        f"the gaps of --canvas hold {sum(counts)} tokens, which pass the model's {model.max_length}",
    )
    if model.has_mask:
        parts[::2], parts[1::2] = tokenizer.escaped(parts[::2]), [mask * count for count in counts]
        pieces = tokenizer.encode_rendered(["".join(parts)])
    else:
        gaps = [torch.full((count,), model.mask_id) for count in [*counts, 0]]
        pieces = list(chain(*zip(tokenizer.encode_batch(parts[::2]), gaps, strict=True)))
    return torch.cat([*pieces, torch.tensor([model.end_of_turn_id if is_reply else model.eos_id])])


def as_one_block(model: Policy, sampling: SamplingConfig, length: int) -> SamplingConfig:
    """Settings for a canvas of that length, which commit as many tokens a step as `sampling` does."""
    if not model.has_mask:
        return replace(fit_settings(model, sampling), length=length, stop_early=False)
    each = sampling.tokens_per_step or math.ceil(sampling.length / sampling.steps)
    return replace(sampling, length=length, block_length=length, tokens_per_step=each, stop_early=False)


def close_gaps(model: Policy, canvas: list[int], filled: list[int]) -> list[int]:
    """The filled tokens, with each gap cut at its first end token, so that the text after it is kept."""
    assert model.tokenizer is not None
    tokens: list[int] = []
    for is_gap, pairs in groupby(zip(canvas, filled, strict=True), lambda pair: pair[0] == model.mask_id):
        run = [token for _, token in pairs]
        tokens += run[: model.tokenizer.end(run)] if is_gap else run
    return tokens
