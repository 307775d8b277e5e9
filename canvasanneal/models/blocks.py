"""A block model's pass: one clean copy of the text, and beside it each state of a block that is asked about.

A state has its block's positions, and sees itself and the clean blocks before it. Texts that begin alike
share that beginning, so a group's prompt and teacher prefix run once, and so does a state that rows share.
In a shifted model, which was autoregressive, clean text is causal and only a state looks both ways.

Shapes: T tokens, R tokens whose outputs are read, U distinct reads, S ranges of keys a token, L positions of
a text, G targets a read, K distinct targets of a distinct read.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Span = tuple[int, int]


class Layout(NamedTuple):
    ids_T: np.ndarray
    positions_T: np.ndarray
    spans_TS2: np.ndarray
    read_R: np.ndarray


class _Piece(NamedTuple):
    """Tokens that lie together in the pass."""

    start: int
    ids: np.ndarray
    position: int
    context: list[Span]
    """The keys before it that it sees."""
    is_clean: bool


class _Tree:
    def __init__(self, size: int, shift: int) -> None:
        self.size, self.shift = size, shift
        self.pieces: list[_Piece] = []
        self._length = 0
        self._blocks: dict[
            tuple[int, bytes], int
        ] = {}  # each one's start, by the token before it and its ids

    def add(self, before_L: np.ndarray, ids: np.ndarray, is_clean: bool) -> int:
        """The place in the pass of the first of `ids`, which follow the tokens that lie at `before_L`."""
        start, self._length = self._length, self._length + len(ids)
        self.pieces.append(_Piece(start, ids, len(before_L), _ranges(before_L), is_clean))
        return start

    def add_texts(self, texts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The place in the pass of each token of each text."""
        keys, places = [text.tobytes() for text in texts], {}
        last = place_L = np.empty(0, np.int64)
        # In sorted order, no earlier text shares more of a text's beginning than the one just before it.
        for key, text in sorted(dict(zip(keys, texts, strict=True)).items()):
            both = min(len(last), len(text))
            common = int(np.append(last[:both] != text[:both], True).argmax())
            common -= 0 if self.shift else common % self.size
            place_L, last = place_L[:common], text
            if len(new := text[common:]):
                place_L = np.append(place_L, self.add(place_L, new, is_clean=True) + np.arange(len(new)))
            # Unless the model is shifted, a state that holds a clean block's tokens is that block.
            for first in () if self.shift else range(common, len(text), self.size):
                self._blocks[self._key(place_L, text, first)] = int(place_L[first])
            places[key] = place_L
        return [places[key] for key in keys]

    def add_states(self, ids: np.ndarray, place_L: np.ndarray, wanted_R: np.ndarray) -> np.ndarray:
        """The tokens whose outputs predict the positions `wanted_R`."""
        source_R = np.maximum(wanted_R - self.shift, 0)
        block_R, column_R = np.divmod(source_R, self.size)
        in_state_R = block_R == wanted_R // self.size  # else the clean token before the block predicts it
        read_R, starts = np.empty_like(wanted_R), np.zeros(len(place_L) // self.size + 1, np.int64)
        for block in np.unique(block_R[in_state_R]).tolist():
            first = block * self.size
            if (key := self._key(place_L, ids, first)) not in self._blocks:
                self._blocks[key] = self.add(place_L[:first], ids[first : first + self.size], is_clean=False)
            starts[block] = self._blocks[key]
        read_R[in_state_R] = (starts[block_R] + column_R)[in_state_R]
        read_R[~in_state_R] = place_L[source_R[~in_state_R]]
        return read_R

    def _key(self, place_L: np.ndarray, ids: np.ndarray, first: int) -> tuple[int, bytes]:
        return int(place_L[first - 1]) if first else -1, ids[first : first + self.size].tobytes()

    def layout(self, read_R: np.ndarray) -> Layout:
        """A piece's own range comes last, so that neighbours' other ranges line up."""
        pieces, depth = self.pieces, max(len(piece.context) for piece in self.pieces)
        rows = [
            [
                *piece.context,
                *[(0, 0)] * (depth - len(piece.context)),
                (piece.start, piece.start + len(piece.ids)),
            ]
            for piece in pieces
        ]
        lengths, token_T = [len(piece.ids) for piece in pieces], np.arange(self._length)
        spans_TS2 = np.array(rows, np.int32).repeat(lengths, axis=0)
        positions_T = token_T + np.repeat([piece.position - piece.start for piece in pieces], lengths)
        clean_T = np.repeat([piece.is_clean for piece in pieces], lengths)
        end_T = token_T + (1 if self.shift else self.size - positions_T % self.size)
        spans_TS2[clean_T, -1, 1] = end_T[clean_T]
        return Layout(np.concatenate([piece.ids for piece in pieces]), positions_T, spans_TS2, read_R)


def _ranges(place_L: np.ndarray) -> list[Span]:
    """The fewest ranges that hold these places."""
    if not len(place_L):
        return []
    last = np.append(np.flatnonzero(np.diff(place_L) != 1), len(place_L) - 1)
    return list(zip(place_L[np.append(0, last[:-1] + 1)].tolist(), (place_L[last] + 1).tolist(), strict=True))


def lay_out_blocks(
    states: Sequence[np.ndarray],
    texts: Sequence[np.ndarray],
    positions: Sequence[np.ndarray],
    size: int,
    shift: int,
    causal: Sequence[bool],
) -> Layout:
    """Predicts `positions[i]` from their own blocks of `states[i]` and the earlier blocks of `texts[i]`.

    Where `causal[i]`, each is instead predicted from all the text before it.
    """
    tree, needed = _Tree(size, shift), []
    for text, wanted_R, is_causal in zip(texts, positions, causal, strict=True):
        last = int(wanted_R.max(initial=0))
        needed.append(text[: last if is_causal else last - last % size])
    reads = []
    for ids, place_L, wanted_R, is_causal in zip(
        states, tree.add_texts(needed), positions, causal, strict=True
    ):
        if not is_causal:
            reads.append(tree.add_states(ids, place_L, wanted_R))
            continue
        # The first position has no text before it, and is read from its own mask.
        first = [tree.add(place_L[:0], ids[:1], is_clean=False) if 0 in wanted_R else 0]
        reads.append(np.append(first, place_L)[wanted_R])
    if not tree.pieces:  # with nothing to read, the kernels still get a token
        tree.add(np.empty(0, np.int64), states[0][:1], is_clean=False)
    return tree.layout(np.concatenate(reads))


def share_reads(
    read_R: np.ndarray, temperature_R: np.ndarray, targets_RG: np.ndarray, ignored: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reads of one token at one temperature, which need only one row of logits.

    Returns the first read of each such set [U], its targets [U, K], and each given target's place in those.
    """
    keys_R = read_R << 32 | temperature_R.astype(np.float32).view(np.uint32)
    _, first_U, set_R = np.unique(keys_R, return_index=True, return_inverse=True)
    pairs, pair_RG = np.unique(set_R[:, None] << 32 | targets_RG - ignored, return_inverse=True)
    set_P = pairs >> 32
    column_P = np.arange(len(pairs)) - np.searchsorted(set_P, set_P)
    width = 1 << int(column_P.max(initial=0)).bit_length()  # a GPU compiles its kernels for each width
    targets_UK = np.full((len(first_U), width), ignored)
    targets_UK[set_P, column_P] = (pairs & 0xFFFFFFFF) + ignored
    return first_U, targets_UK, (set_P * width + column_P)[pair_RG]


def whole_blocks(length: int, size: int | None) -> int:
    """`length`, rounded up to a block model's next boundary."""
    return length + -length % (size or 1)
