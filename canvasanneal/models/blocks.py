"""A block model's pass: one clean copy of the text, and beside it each state of a block that is asked about.

A state has its block's positions, and sees itself and the clean blocks before it. Texts that begin alike
share those blocks, so a group's prompt and teacher prefix run once, and so does a state that rows share.
In a shifted model, which was autoregressive, clean text is causal and only a state looks both ways.

Shapes: T tokens, R tokens whose outputs are read, S ranges of keys a token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from canvasanneal.models.packing import Spanned

Span = tuple[int, int]


class _Block(NamedTuple):
    start: int
    """Its first token's place in the pass."""
    ids: np.ndarray
    position: int
    context: tuple[Span, ...]
    """The keys that it sees. A clean block is itself the end of the last of these."""
    is_clean: bool

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


_NOTHING = _Block(0, np.empty(0, np.int64), 0, (), True)


class _Tree:
    """Distinct blocks, each known by the block before it and by its own tokens."""

    def __init__(self, size: int, shift: int) -> None:
        self.size, self.shift = size, shift
        self.blocks: list[_Block] = []
        self._known: dict[tuple[int, bytes, bool], _Block] = {}

    def after(self, parent: _Block, ids: np.ndarray, is_clean: bool) -> _Block:
        # Unless the model is shifted, a state that holds a clean block's tokens is that block.
        key = parent.end, ids.tobytes(), is_clean or not self.shift
        if key not in self._known:
            start, context = self.blocks[-1].end if self.blocks else 0, parent.context
            if is_clean:
                adjoins = bool(context) and context[-1][1] == start
                first = context[-1][0] if adjoins else start
                context = (*context[: len(context) - adjoins], (first, start + len(ids)))
            self._known[key] = _Block(start, ids, parent.position + len(parent.ids), context, is_clean)
            self.blocks.append(self._known[key])
        return self._known[key]

    def add_text(self, ids: np.ndarray, count: int) -> list[_Block]:
        """The block that precedes each of the text's first `count` + 1."""
        path = [_NOTHING]
        for first in range(0, count * self.size, self.size):
            path.append(self.after(path[-1], ids[first : first + self.size], is_clean=True))
        return path

    def add_states(self, ids: np.ndarray, path: list[_Block], wanted_R: np.ndarray) -> np.ndarray:
        """The tokens whose outputs predict the positions `wanted_R`."""
        block_R, column_R = np.divmod(np.maximum(wanted_R - self.shift, 0), self.size)
        in_state_R = block_R == wanted_R // self.size  # else the clean token before the block predicts it
        state_starts = np.zeros(len(path), np.int64)
        for block in np.unique(block_R[in_state_R]).tolist():
            state = ids[block * self.size : (block + 1) * self.size]
            state_starts[block] = self.after(path[block], state, is_clean=False).start
        clean_ends = np.array([block.end for block in path])
        return np.where(in_state_R, state_starts[block_R] + column_R, clean_ends[wanted_R // self.size] - 1)

    def spans(self) -> np.ndarray:
        """[T, S, 2]. A state's own block comes last, so that neighbours' other ranges line up."""
        depth = max(len(block.context) for block in self.blocks)
        rows = [
            (
                *block.context,
                *[(0, 0)] * (depth - len(block.context)),
                (0, 0) if block.is_clean else (block.start, block.end),
            )
            for block in self.blocks
        ]
        lengths = [len(block.ids) for block in self.blocks]
        spans_TS2 = np.array(rows, np.int32).repeat(lengths, axis=0)
        if self.shift:
            clean_T = np.repeat([block.is_clean for block in self.blocks], lengths)
            own_T = np.repeat([len(block.context) - 1 for block in self.blocks], lengths)
            spans_TS2[clean_T, own_T[clean_T], 1] = np.flatnonzero(clean_T) + 1
        return spans_TS2


def pack_blocks(
    states: Sequence[np.ndarray],
    texts: Sequence[np.ndarray],
    positions: Sequence[np.ndarray],
    size: int,
    shift: int,
    device: torch.device,
) -> Spanned:
    """Predicts `positions[i]` from their own blocks of `states[i]` and the earlier blocks of `texts[i]`."""
    tree = _Tree(size, shift)
    paths = [
        tree.add_text(text, int(wanted.max(initial=0)) // size)
        for text, wanted in zip(texts, positions, strict=True)
    ]
    read_R = np.concatenate([tree.add_states(*row) for row in zip(states, paths, positions, strict=True)])
    if not tree.blocks:  # with nothing to read, the kernels still get a token
        tree.after(_NOTHING, states[0][:1], is_clean=True)
    lengths = [len(block.ids) for block in tree.blocks]
    positions_T = np.repeat([block.position - block.start for block in tree.blocks], lengths)
    positions_T += np.arange(len(positions_T))
    arrays = np.concatenate([block.ids for block in tree.blocks]), positions_T, tree.spans(), read_R
    ids, places, spans, reads = (torch.from_numpy(array).to(device) for array in arrays)
    return Spanned(ids, places, spans, reads, extent=int(positions_T.max()) + 1)


def whole_blocks(length: int, size: int | None) -> int:
    """`length`, rounded up to a block model's next boundary."""
    return length + -length % (size or 1)
