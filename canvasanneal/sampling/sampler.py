"""Completions for a list of prompts."""

import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import RunError, require
from canvasanneal.models.policy import Policy
from canvasanneal.ops import autocast
from canvasanneal.sampling.batcher import Batcher, Row, digest
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.writes import Writes, note_row


@dataclass(frozen=True)
class Samples:
    """[len(prompts) * group_size, length], on the CPU, with a group's rows adjacent."""

    tokens: Tensor
    commit_step: Tensor
    """block * steps per block + step, whether or not idle steps ran; -1 where the canvas was prefilled.
    For a block model, the number of the row's pass, from 0."""
    logprobs: Tensor
    """Each token's, in the pass that committed it, at the sampling temperature (untempered at 0). It is 0
    where nothing was drawn: in a prefilled position, or after an early stop. `top_p` and `top_k` do not
    renormalise it. Where tokens are rewritten, it is the sum over every draw that was written there."""
    entropy: Tensor
    """The untempered softmax's entropy at each position in that pass, in nats; 0 where nothing was drawn."""
    writes: list[Writes] | None = None
    """Each row's steps, if the sampler rewrites tokens. `commit_step` and `entropy` are the last write's.
    Under uniform noise `entropy` is tempered and summed like `logprobs`, and temperature 0 has no writes."""


def sample(
    model: Policy,
    prompts: Sequence[Tensor],
    config: SamplingConfig | None = None,
    *,
    canvases: Sequence[Tensor] | None = None,
    group_size: int = 1,
    seed: int = 0,
    keys: Sequence[int] | None = None,
    rows: Sequence[int] | None = None,
    hints: bool = False,
    **settings: Any,
) -> Samples:
    """Fill the masks of each prompt's canvas, which is blank by default, `group_size` times.

    `settings` are fields of `SamplingConfig`, such as `length`, and replace those of `config`. A row's noise
    follows from `seed`, its prompt's key, its place in the group, the step and the position. A key defaults
    to a hash of the prompt and of how many equal prompts precede it, so that a row's tokens do not depend on
    what else is sampled. `rows` picks some of the result's rows, in any order, and samples only those.

    A block model fills a mask without seeing the given tokens of later blocks, and a causal sampler without
    any later ones. That draws a warning, unless the given tokens are only `hints`, as in guided rollouts.
    """
    config = SamplingConfig() if config is None else config
    require(isinstance(config, SamplingConfig), "give sample() its settings by name, as in length=64")
    config = replace(config, **settings)
    require(group_size >= 1, f"group_size is {group_size}: it must be at least 1")
    for name, values in (("canvases", canvases), ("keys", keys)):
        if values is not None:
            require(len(values) == len(prompts), f"there are {len(values)} {name} for {len(prompts)} prompts")
    total = len(prompts) * group_size
    rows = range(total) if rows is None else [int(row) for row in rows]
    require(all(0 <= row < total for row in rows), f"rows must lie in [0, {total}), prompts times group_size")
    if not rows:
        empty = torch.empty(2, 0, config.length)
        return Samples(empty[0].long(), empty[1].long(), empty[0], empty[1])
    model.check_ids(prompts, "prompt")
    keys = _default_keys(prompts) if keys is None else keys
    members: dict[int, list[int]] = {}
    for row in sorted(set(rows)):
        members.setdefault(row // group_size, []).append(row % group_size)
    width = min(max(len(prompts[index]) for index in members) + config.length, model.max_length)
    # Autocast would copy every weight at every step, and the KV cache and CUDA graphs hold the model's dtype.
    with (
        autocast.disabled(next(model.parameters())),
        Batcher(model, config, len(rows), width, recorded_steps=sys.maxsize) as batcher,
    ):
        made: dict[int, Row] = {}
        for index, own in members.items():
            canvas = None if canvases is None else canvases[index]
            added = batcher.add(prompts[index], canvas=canvas, members=own, seed=seed, key=keys[index])
            if (
                canvas is not None
                and not hints
                and (why := unseen_suffix(model, config, prompts[index], canvas))
            ):
                warnings.warn(why, stacklevel=2)
            made.update(zip((index * group_size + member for member in own), added, strict=True))
        while batcher:
            for ended in batcher.step():
                if ended.error:
                    place = next(place for place in made if made[place] is ended)
                    raise RunError(f"{ended.error}, for prompt {place // group_size}")
    done = [made[row] for row in rows]
    names = "tokens", "commit_step", "logprobs", "entropy"
    stacked = {name: torch.stack([getattr(row, name) for row in done]) for name in names}
    for row, tokens_N, step_N in zip(rows, stacked["tokens"], stacked["commit_step"], strict=True):
        note_row(prompts[row // group_size], tokens_N, step_N, made[row].writes)
    return Samples(**stacked, writes=[row.writes for row in done if row.writes] or None)


def unseen_suffix(model: Policy, config: SamplingConfig, prompt: Tensor, canvas: Tensor) -> str | None:
    """A message, if the first mask is filled blind to given tokens after it. End tokens do not count."""
    tokens = canvas.tolist()
    if not model.block_size or model.mask_id not in tokens:
        return None
    first, blocks = tokens.index(model.mask_id), model.blocks
    # These models predict a block's first token from the text before the block.
    reach = first if model.shift or blocks.causal_first else first + 1
    horizon = first if config.causal else blocks.end(len(prompt), reach) - len(prompt)
    if set(tokens[horizon:]) <= {model.mask_id, *model.stop_ids}:
        return None
    blind = "causal decoding" if config.causal else f"a model with blocks of {model.block_size} tokens"
    return f"the canvas has text after a gap, which {blind} cannot see: end it with the gap"


def _default_keys(prompts: Sequence[Tensor]) -> list[int]:
    seen: Counter[bytes] = Counter()
    keys = []
    for prompt in prompts:
        content = prompt.to("cpu", torch.int64).numpy().tobytes()
        keys.append(digest(content) + seen[content])
        seen[content] += 1
    return keys
