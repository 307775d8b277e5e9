"""A block model's pass: one clean copy of the text, and beside it each state of a block that is asked about.

A state has its block's positions, and sees itself and the clean blocks before it. Texts that begin alike
share that beginning, so a group's prompt and teacher prefix run once, and so does a state that rows share.
Where clean text is causal, only a state looks both ways.

Shapes: T tokens, R tokens whose outputs are read, U distinct reads, S ranges of keys a token, L positions of
a text, G targets a read, K distinct targets of a distinct read.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Span = tuple[int, int]
Count = TypeVar("Count", int, np.ndarray)


class Blocks(NamedTuple):
    """How a model divides a text into blocks, each of which sees itself and the text before it."""

    size: int | None = None
    """None for a bidirectional model, in which every position sees every other."""
    causal_text: bool = False
    """Finished text attends only backwards and predicts the next token, so it can also be written so."""
    from_reply: bool = False
    """Blocks are counted from the prompt's end, and not from its start. This needs `causal_text`."""
    causal_first: bool = False
    """A block's first token is drawn before its others, from the finished text's next-token prediction."""

    def first(self, prompt: Count) -> Count:
        """The position at which the block of a reply's first token begins, after a prompt of that length."""
        return prompt if self.from_reply else prompt - prompt % (self.size or 1)

    def start(self, prompt: int, position: Count) -> Count:
        """The position at which the block that holds `position` begins."""
        return position - (position - self.first(prompt)) % (self.size or 1)

    def end(self, prompt: int, reply: int) -> int:
        """The length of a prompt and its reply, rounded up to the end of a block."""
        return prompt + reply + (self.first(prompt) - prompt - reply) % (self.size or 1)

    def numbers(self, prompt: int, reply: int) -> np.ndarray:
        """The block of each position of a reply, counted from 0. A bidirectional model has only that one."""
        position_L = prompt - self.first(prompt) + np.arange(reply)
        return position_L // self.size if self.size else np.zeros_like(position_L)


NO_BLOCKS = Blocks()


class Layout(NamedTuple):
    ids_T: np.ndarray
    positions_T: np.ndarray
    spans_TS2: np.ndarray
    read_R: np.ndarray
    canvas_from_T: np.ndarray


class _Piece(NamedTuple):
    """Tokens that lie together in the pass."""

    start: int
    ids: np.ndarray
    position: int
    context: list[Span]
    """The keys before it that it sees."""
    is_clean: bool


class _Tree:
    def __init__(self, blocks: Blocks, shift: int, shares_states: bool = True) -> None:
        assert blocks.size
        self.blocks, self.size, self.shift = blocks, blocks.size, shift
        self.shares_states = shares_states
        self.pieces: list[_Piece] = []
        self._length = 0
        # Each state's place in the pass, by the token before it and its ids.
        self._states: dict[tuple[int, bytes], int] = {}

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
            common -= 0 if self.blocks.causal_text else common % self.size
            place_L, last = place_L[:common], text
            if len(new := text[common:]):
                place_L = np.append(place_L, self.add(place_L, new, is_clean=True) + np.arange(len(new)))
            # Unless clean text is causal, a state that holds a clean block's tokens is that block.
            for first in () if self.blocks.causal_text else range(common, len(text), self.size):
                self._states[_key(place_L[:first], text[first : first + self.size])] = int(place_L[first])
            places[key] = place_L
        return [places[key] for key in keys]

    def add_states(
        self, ids: np.ndarray, text: np.ndarray, place_L: np.ndarray, wanted_R: np.ndarray, start: int
    ) -> np.ndarray:
        """The tokens whose outputs predict the positions `wanted_R`."""
        first_R, causal_first = self.blocks.start(start, wanted_R), self.blocks.causal_first
        source_R = np.maximum(wanted_R - self.shift - (causal_first & (wanted_R == first_R)), 0)
        in_state_R = source_R >= first_R  # else the clean token before the block predicts it
        read_R, offset_L = np.empty_like(wanted_R), np.zeros(len(place_L) + 1, np.int64)
        for first in np.unique(first_R[in_state_R]).tolist():
            state = ids[first : first + self.size]
            if causal_first and first:  # the sampler has that token before it runs the block
                state = np.append(text[first], state[1:])
            if (key := _key(place_L[:first], state)) not in self._states or not self.shares_states:
                self._states[key] = self.add(place_L[:first], state, is_clean=False)
            offset_L[first] = self._states[key] - first
        read_R[in_state_R] = (offset_L[first_R] + source_R)[in_state_R]
        read_R[~in_state_R] = place_L[source_R[~in_state_R]]
        return read_R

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
        end_T = token_T + (1 if self.blocks.causal_text else self.size - positions_T % self.size)
        spans_TS2[clean_T, -1, 1] = np.minimum(end_T, spans_TS2[:, -1, 1])[clean_T]
        canvas_from_T = np.repeat([-1 if piece.is_clean else piece.position for piece in pieces], lengths)
        ids_T = np.concatenate([piece.ids for piece in pieces])
        return Layout(ids_T, positions_T, spans_TS2, read_R, canvas_from_T)


def _key(before_L: np.ndarray, ids: np.ndarray) -> tuple[int, bytes]:
    return int(before_L[-1]) if len(before_L) else -1, ids.tobytes()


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
    starts: Sequence[int],
    blocks: Blocks,
    shift: int,
    causal: Sequence[bool],
    shares_states: bool = True,
) -> Layout:
    """Predicts `positions[i]` from their own blocks of `states[i]` and the earlier blocks of `texts[i]`.

    Its reply begins at `starts[i]`. Where `causal[i]`, each is instead predicted from all the text before it.
    """
    tree, needed = _Tree(blocks, shift, shares_states), []
    for text, wanted_R, start, is_causal in zip(texts, positions, starts, causal, strict=True):
        needed.append(text[: (wanted_R if is_causal else blocks.start(start, wanted_R)).max(initial=0)])
    reads = []
    for ids, text, place_L, wanted_R, start, is_causal in zip(
        states, texts, tree.add_texts(needed), positions, starts, causal, strict=True
    ):
        if not is_causal:
            reads.append(tree.add_states(ids, text, place_L, wanted_R, start))
            continue
        # The first position has no text before it, and is read from its own mask.
        first = [tree.add(place_L[:0], ids[:1], is_clean=False) if 0 in wanted_R else 0]
        reads.append(np.append(first, place_L)[wanted_R])
    if not tree.pieces:  # with nothing to read, the kernels still get a token
        tree.add(np.empty(0, np.int64), states[0][:1], is_clean=False)
    return tree.layout(np.concatenate(reads))


def lay_out_open_block(ids: np.ndarray, open_from: int, blocks: Blocks, shift: int) -> Layout:
    """Predicts every position of finished text that is followed, from `open_from`, by one open block."""
    tree, position_L = _Tree(blocks, shift), np.arange(len(ids))
    tree.add(position_L[:0], ids[:open_from], is_clean=True)
    tree.add(position_L[:open_from], ids[open_from:], is_clean=False)
    shift_L = np.where(position_L < open_from, int(blocks.causal_text), shift)
    return tree.layout(np.maximum(position_L - shift_L, 0))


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
