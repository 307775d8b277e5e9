"""Sequences laid end to end, without padding.

Shapes: T tokens, R rows that the head reads, C cells of a cache, H heads, G key-value heads, K head size,
S ranges of keys a token, D hidden size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from canvasanneal import ops


@dataclass(frozen=True)
class Ranges:
    """Consecutive ranges of rows, any of which may be empty."""

    bounds: Tensor
    """int32 cumulative lengths, from 0: flash attention's cu_seqlens."""
    longest: int
    """An upper bound on a range's length."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Ranges":
        return cls(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device), max(lengths))


@dataclass(frozen=True)
class Packed:
    """One forward pass. Range i of `tokens`, and of `reads`, attends to range i of `keys`."""

    ids_T: Tensor
    positions_T: Tensor
    tokens: Ranges
    read_R: Tensor
    """The tokens whose outputs are wanted, in sequence order."""
    reads: Ranges
    keys: Ranges
    """Ranges of the tokens themselves, or of cache cells. `longest` exceeds every position."""
    cache: Tensor | None = None
    """[layers, 2, C, G, K]: keys and values that outlive the pass."""
    cells_T: Tensor | None = None
    """The cell of the KV cache for each token's key and value."""

    @property
    def extent(self) -> int:
        return self.keys.longest

    def attend(self, q_THK: Tensor, k_CGK: Tensor, v_CGK: Tensor, only_reads: bool) -> Tensor:
        queries, keys = self.reads if only_reads else self.tokens, self.keys
        return ops.attention(q_THK, k_CGK, v_CGK, queries.bounds, keys.bounds, queries.longest, keys.longest)


@dataclass(frozen=True)
class Spanned:
    """One forward pass of a block model, in which each token names the keys that it sees."""

    ids_T: Tensor
    positions_T: Tensor
    spans_TS2: Tensor
    """Ranges of the tokens themselves, or of cache cells."""
    read_R: Tensor
    extent: int
    """Exceeds every position."""
    cache: Tensor | None = None
    cells_T: Tensor | None = None
    canvas_from_T: Tensor | None = None
    """The position at which a token's open block begins, or -1 in finished text. DiffusionGemma needs it, and
    needs a token's ranges to hold its text in order, from the first position."""
    signal_TD: Tensor | None = None
    """The self-conditioning signal: the last step's probabilities times the embedding matrix, or zeros."""

    def attend(self, q_THK: Tensor, k_CGK: Tensor, v_CGK: Tensor, only_reads: bool) -> Tensor:
        spans = self.spans_TS2.index_select(0, self.read_R) if only_reads else self.spans_TS2
        return ops.block_attention(q_THK, k_CGK, v_CGK, spans)


Batch = Packed | Spanned
Ids = Tensor | np.ndarray


def pack(
    sequences: list[np.ndarray], positions: list[np.ndarray], shift: int, device: torch.device
) -> Packed:
    """A pass over whole sequences that reads the outputs which predict `positions` of each."""
    lengths, counts = list(map(len, sequences)), list(map(len, positions))
    start_B, tokens = np.cumsum(lengths) - lengths, Ranges.of(lengths, device)
    read_R = (np.concatenate(positions) - shift).clip(min=0) + start_B.repeat(counts)
    return Packed(
        ids_T=torch.as_tensor(np.concatenate(sequences), device=device),
        positions_T=torch.as_tensor(np.arange(sum(lengths)) - start_B.repeat(lengths), device=device),
        tokens=tokens,
        read_R=torch.as_tensor(read_R, device=device),
        reads=Ranges.of(counts, device),
        keys=tokens,
    )
