"""The log-likelihood of a continuation, as LLaDA evaluates it (Nie et al., 2025, Eq. 6 and Algorithm 3).

Mask l of the L tokens, with l uniform from 1 to L, and weigh their log-probabilities by L / l. The mean is a
lower bound (ELBO) on the log-likelihood. A block model sums it over blocks, each given the earlier ones.

Shapes: P context tokens, L continuation tokens, S maskings, R positions that are read, G targets for each.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.rl.likelihood import IGNORED, as_sampled
from canvasanneal.sampling.batcher import digest
from canvasanneal.sampling.budget import default_batch_tokens


class _State(NamedTuple):
    """One input of the model, and what each continuation that leads to it wants scored."""

    sequence: np.ndarray
    clean: np.ndarray
    start: int
    positions_R: np.ndarray
    readers: list[tuple[int, np.ndarray, np.ndarray]]
    """A pair's index, its targets and their weights."""


@torch.no_grad()
def log_likelihoods(
    model: Policy,
    pairs: Sequence[tuple[Tensor, Tensor]],
    samples: int = 128,
    seed: int = 0,
    max_batch_tokens: int | None = None,
) -> list[float]:
    """The ELBO of each (context, continuation): exact if it has at most `samples` maskings, else estimated.

    The maskings follow from `seed`, the context and the continuation's length, so batching changes no draw,
    and options of one length are compared under the same masks.
    """
    budget = max_batch_tokens or default_batch_tokens(model, cached=False)
    totals = np.zeros(len(pairs))
    batch: dict[tuple[bytes, tuple[int, bytes], int], _State] = {}
    tokens = 0
    for index, (context, continuation) in enumerate(pairs):
        context_P, continuation_L = context.numpy(force=True), continuation.numpy(force=True)
        clean = as_sampled(model, context_P, continuation_L)
        # Options that differ only where they are masked, as single letters do, share one forward.
        seen = len(context_P), _finished(model, clean, len(context_P) + len(continuation_L)).tobytes()
        for weights_L in _weights(model, context_P, len(continuation_L), samples, seed):
            sequence = as_sampled(model, context_P, np.where(weights_L > 0, model.mask_id, continuation_L))
            # The length counts too, since the masks that fill a last block look like a longer option's.
            if (key := (sequence.tobytes(), seen, len(context_P) + len(weights_L))) not in batch:
                if batch and tokens + len(sequence) > budget:
                    _score(model, list(batch.values()), totals)
                    batch, tokens = {}, 0
                positions_R = len(context_P) + np.arange(len(continuation_L))
                is_masked_L = sequence[positions_R] == model.mask_id
                batch[key] = _State(sequence, clean, len(context_P), positions_R[is_masked_L], [])
                tokens += len(sequence)
            read_R = batch[key].positions_R - len(context_P)
            batch[key].readers.append((index, continuation_L[read_R], weights_L[read_R]))
    if batch:
        _score(model, list(batch.values()), totals)
    return totals.tolist()


def _finished(model: Policy, clean: np.ndarray, end: int) -> np.ndarray:
    """The clean tokens that the model reads to score a text that ends at `end`."""
    last_block = len(clean) - (model.block_size or len(clean))
    return clean[: last_block + (model.blocks.causal_first and end > last_block + 1)]


def _weights(
    model: Policy, context_P: np.ndarray, length: int, samples: int, seed: int
) -> Iterator[np.ndarray]:
    """Each masking's weights, which are 0 where a token is shown. One masking serves all blocks at once."""
    if not length:
        return
    rng = np.random.default_rng(digest(f"{seed} {length} ".encode() + context_P.tobytes()) % 2**64)
    block_L = model.blocks.numbers(len(context_P), length)
    blocks = [_block_weights(int(size), samples, rng) for size in np.unique(block_L, return_counts=True)[1]]
    most = max(map(len, blocks))
    yield from np.hstack([np.pad(weights, ((0, most - len(weights)), (0, 0))) for weights in blocks])


def _block_weights(size: int, samples: int, rng: np.random.Generator) -> np.ndarray:
    if 2**size - 1 <= samples:
        masked_SL = (np.arange(1, 2**size)[:, None] >> np.arange(size)) & 1
        return masked_SL / np.array([[count * math.comb(size, count)] for count in masked_SL.sum(axis=1)])
    # Evenly spaced from a random start, which keeps each count as likely and lowers the variance.
    count_S = 1 + (rng.integers(size) + np.arange(samples) * size) // samples
    drawn_SL = rng.random((samples, size)).argsort(axis=1) < count_S[:, None]
    return drawn_SL * size / (count_S[:, None] * samples)


def _score(model: Policy, states: list[_State], totals: np.ndarray) -> None:
    ends = np.cumsum([len(state.positions_R) for state in states])
    rows = [slice(end - len(state.positions_R), end) for state, end in zip(states, ends, strict=True)]
    targets_RG = np.full((ends[-1], max(len(state.readers) for state in states)), IGNORED)
    for state, row in zip(states, rows, strict=True):
        for column, (_, targets_R, _) in enumerate(state.readers):
            targets_RG[row, column] = targets_R
    logprobs_RG = model(
        [state.sequence for state in states],
        [state.positions_R for state in states],
        targets_RG,
        [state.clean for state in states] if model.block_size else None,
        starts=[state.start for state in states],
    ).numpy(force=True)
    for state, row in zip(states, rows, strict=True):
        for column, (index, _, weights_R) in enumerate(state.readers):
            totals[index] += logprobs_RG[row, column] @ weights_R
