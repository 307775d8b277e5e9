"""The likelihood of what the sampler did: each token in the state that committed it.

It leaves out the chance that a step's other draws were less confident, as the published objectives do.
Shapes: G completions a group, N canvas positions, P prompt tokens, S steps.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.policy import Policy
from canvasanneal.rl.likelihood import IGNORED, View, as_arrays, live_positions, view_logprobs
from canvasanneal.rl.replay import replay
from canvasanneal.writes import Writes, was_rewritten


def trajectory_logprobs(
    model: Policy,
    prompt: Tensor,
    tokens: Tensor,
    commit_step: Tensor,
    segments: int | None = None,
    temperature: float = 1.0,
    *,
    causal: bool = False,
    writes: Sequence[Writes] | None = None,
) -> Tensor:
    """Differentiable log-probabilities [G, N] of the `tokens` and `commit_step` that `sample` gave.

    Prefilled tokens are visible and score 0. `segments` merges neighbouring steps into that many states of a
    row, or of each block of a block model; from a blank canvas, 1 is Eq. 3. Temperature 0 is untempered.
    Give `temperature` and `causal` as they were given to `sample`.

    Always give the rows' `writes` if `sample` returned any: it has then rewritten tokens, and the final ones
    do not tell its states. A position scores the sum over its draws, each at its recorded temperature.
    Without them, a row that this process has lately sampled and edited is refused.
    """
    contexts, tokens_GN = as_arrays(model, prompt, tokens)
    require(
        commit_step.shape == tokens.shape and not commit_step.is_floating_point(),
        f"commit_step must hold integers in the shape of tokens, {list(tokens.shape)}",
    )
    require(segments is None or segments >= 1, f"segments is {segments}: use a positive integer, or None")
    require(0 <= temperature < math.inf, f"temperature is {temperature}: use a finite number from 0")
    if writes is not None:
        require(len(writes) == len(tokens), f"there are {len(writes)} writes for {len(tokens)} completions")
        require(segments is None, "segments merges steps, which cannot be done with writes: leave it None")
        wanted_GN = tokens_GN != IGNORED
        clean_GN = np.where(wanted_GN, tokens_GN, model.eos_id)
        return view_logprobs(model, [replay(contexts, clean_GN, wanted_GN, dict(enumerate(writes)))])[0]
    model.require_mask(
        "a trajectory without its writes", "sample above temperature 0, and give samples.writes"
    )
    require(
        not any(was_rewritten(prompt, *row) for row in zip(tokens, commit_step, strict=True)),
        "these samples were edited, so their tokens do not tell their states: give writes=samples.writes",
    )
    block_N = model.blocks.numbers(len(prompt), tokens.shape[1])
    step_GN = number_steps(commit_step.to("cpu", torch.int64).numpy(), block_N)
    drawn_GN = step_GN >= 0
    end = len(prompt) + tokens.shape[1]
    if not temperature and not causal and (cut := end - model.blocks.start(len(prompt), end)):
        require(
            not (drawn_GN & live_positions(tokens.cpu(), model.stop_ids).numpy())[:, -cut:].any(),
            "greedy decoding also fills the last block beyond the canvas, and those tokens are not returned: "
            f"sample above temperature 0, or make the canvas end after whole blocks of {model.block_size}",
        )
    view = View(
        contexts,
        np.where(drawn_GN, model.mask_id, tokens_GN),
        np.where(drawn_GN, tokens_GN, IGNORED),
        np.where(tokens_GN == IGNORED, model.mask_id, tokens_GN),
        order_GN=merge_steps(step_GN, drawn_GN, segments) if segments else step_GN,
        temperature=temperature or 1.0,
        causal=causal,
    )
    return view_logprobs(model, [view])[0]


def number_steps(commit_step_GN: np.ndarray, part_GN: np.ndarray) -> np.ndarray:
    """Each row's steps, numbered from 0 without gaps; -1 where prefilled.

    They start again in each part, whose numbers rise along a row: in each turn, or each of a block model's
    blocks. No part's state affects another's, so they can share a pass.
    """
    part_GN = np.broadcast_to(part_GN, commit_step_GN.shape)
    order_GN = np.lexsort((commit_step_GN, part_GN))
    sorted_GN, opens_GN = np.take_along_axis(commit_step_GN, order_GN, 1), np.diff(part_GN, prepend=-1) != 0
    is_new_GN = ((np.diff(sorted_GN, prepend=-1) != 0) | opens_GN) & (sorted_GN >= 0)
    count_GN, step_GN = is_new_GN.cumsum(axis=1), np.empty_like(commit_step_GN)
    earlier_GN = np.maximum.accumulate((count_GN - is_new_GN) * opens_GN, axis=1)
    np.put_along_axis(step_GN, order_GN, count_GN - earlier_GN - 1, 1)
    return step_GN


def steps_of(step_GN: np.ndarray, marked_GN: np.ndarray) -> np.ndarray:
    """[G, S]: which steps commit a marked token."""
    found_GS = np.zeros((len(step_GN), step_GN.max(initial=0) + 1), dtype=bool)
    found_GS[marked_GN.nonzero()[0], step_GN[marked_GN]] = True
    return found_GS


def merge_steps(step_GN: np.ndarray, scored_GN: np.ndarray, segments: int) -> np.ndarray:
    """Each position's segment. The steps that commit a scored token are shared out evenly, in order."""
    scored_GS = steps_of(step_GN, scored_GN)
    count_G1 = scored_GS.sum(axis=1, keepdims=True)
    segment_GS = (scored_GS.cumsum(axis=1) - scored_GS) * segments // count_G1.clip(min=1)
    merged_GN = np.take_along_axis(segment_GS, step_GN.clip(min=0), 1)
    return np.where((count_G1 > segments) & (step_GN >= 0), merged_GN, step_GN)


def in_own_state(step_GN: np.ndarray, order_GN: np.ndarray) -> np.ndarray:
    """The tokens scored in the very state that committed them: no earlier step is merged with theirs."""
    rows_G1, drawn_GN = np.arange(len(step_GN))[:, None], step_GN >= 0
    first_GS = np.full((len(step_GN), order_GN.max(initial=0) + 1), step_GN.shape[1])
    np.minimum.at(first_GS, (drawn_GN.nonzero()[0], order_GN[drawn_GN]), step_GN[drawn_GN])
    return drawn_GN & (step_GN == first_GS[rows_G1, order_GN])
