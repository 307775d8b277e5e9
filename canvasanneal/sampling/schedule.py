"""The host's record of where every row stands, from which it plans steps without reading the device.

A block that opens with n masks commits n // s of them in each of its s steps, and one more in the first
n % s, unless `tokens_per_step` fixes the number. Steps that would commit nothing, and blocks without masks,
are never run. Rows of a group that are in the same state follow one leader, and draw from its forward pass.
With editing, a block's masks all count as left until it closes, since every step draws for each of them.
Shapes as in step.py. Nothing here loops over rows.
"""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.step import Longest, Plan

Ints = NDArray[np.int64]

# A larger step takes a GPU longer than it takes the host to launch, so it gets no filler and no graph.
MOST_PADDED_TOKENS = 8192
# Significant bits of a padded size. One more halves the filler, and about doubles the graphs. Whole rows keep
# their number of tokens for many steps; with a KV cache it changes whenever a row opens a block.
_TOKEN_BITS, _CACHED_TOKEN_BITS, _READ_BITS = 6, 4, 1
_LEAST_ROWS = 64  # of a product: fewer take a GPU as long, since reading the weights is all that it waits for
_QUERY_TILE = 128  # flash attention runs a block for each so many queries of the longest sequence


class Schedule:
    """The steps of a bidirectional model, whose rows run whole unless they use an approximate KV cache."""

    def __init__(self, slots: int, width: int, config: SamplingConfig, shift: int, budget: int) -> None:
        self.width, self.block_length, self.cache, self.shift = (
            width,
            config.block_tokens,
            config.cache,
            shift,
        )
        self.config, self.budget = config, budget
        self.token_bits = _CACHED_TOKEN_BITS if self._has_cache() else _TOKEN_BITS
        self.read_bits = _READ_BITS
        self.slot_S, zeros = np.arange(slots + 1), self._zeros
        self.start_S, self.end_S = zeros(), zeros()  # of the canvas, within the slot
        self.limit_S = zeros()  # no cell from this one on is filled
        self.group_S = zeros()  # equal for the rows of a group that were seated together
        self.steps_per_block_S, self.key_S = zeros() + 1, zeros()
        self.block_S, self.step_S = zeros(), zeros()  # the current block, and the step within it
        self.opened_S, self.left_S = zeros(), zeros()  # its masks when it opened, and now; 0 in a free slot
        self.leader_S = self.slot_S.copy()  # the slot whose forward pass this one uses
        self._hash_W = mix(np.zeros(width, np.int64), np.arange(width))
        self.masks = np.zeros((slots + 1, 1), np.int64)  # in each block of the canvas not yet opened

    def _has_cache(self) -> bool:
        return self.cache is not None

    def _zeros(self) -> Ints:
        return np.zeros_like(self.slot_S)

    def reserve(self, slot: int, group: Hashable, ids: Ints, start: int, first_mask: int) -> bool:
        """Claim room for a row of these ids, whose canvas is at `start`. A lone row always gets it."""
        held = self.end_S.sum()
        if held and held + len(ids) > self.budget:
            return False
        self.end_S[slot] = len(ids)
        return True

    def admit(
        self, slots: Ints, start: Ints, steps_per_block: Ints, key: Ints, masked: NDArray, leader: Ints
    ) -> None:
        """Seat rows that have their room, given which of their leading cells are masks to fill.

        Rows with the same `leader` are of one group, and so equal until their first draw.
        """
        self.start_S[slots], self.limit_S[slots] = start, masked.shape[1] - masked[:, ::-1].argmax(1)
        self.steps_per_block_S[slots], self.key_S[slots] = steps_per_block, key
        self.leader_S[slots], self.group_S[slots] = leader, self.group_S.max() + 1 + leader
        row, cell = masked.nonzero()
        block = (cell - self._first_block(start)[row]) // self.block_length
        if (more := block.max(initial=0) + 1 - self.masks.shape[1]) > 0:
            self.masks = np.pad(self.masks, ((0, 0), (0, more)))
        blocks = self.masks.shape[1]
        self.masks[slots] = np.bincount(row * blocks + block, minlength=len(slots) * blocks).reshape(
            -1, blocks
        )
        self._open_next_block(slots)

    def free(self, slots: Ints) -> None:
        for record in (self.start_S, self.end_S, self.block_S, self.opened_S, self.left_S):
            record[slots] = 0
        self.leader_S[slots] = slots

    @property
    def has_followers(self) -> bool:
        return bool((self.leader_S != self.slot_S).any())

    def regroup(self, slots: Ints, tokens_BN: Ints) -> tuple[Ints, Ints]:
        """Let the first of each set of these running rows whose canvases are equal lead the others.

        Returns cells of the cache, and where each is to be copied: a follower stores no keys of its own, so
        it takes its leader's when they part.
        """
        # An approximate cache depends on the way to a state too, so there rows that have parted stay apart.
        kind_B = (self.leader_S if self.cache else self.group_S)[slots]
        if self.config.edits:  # of two rows with the same tokens, one may have closed its block
            kind_B = kind_B * self.width + self.block_S[slots]
        hash_B = mix(tokens_BN @ self._hash_W[: tokens_BN.shape[1]], kind_B)
        _, first_U, distinct_B = np.unique(hash_B, return_index=True, return_inverse=True)
        first_B = first_U[distinct_B]
        is_equal_B = (tokens_BN == tokens_BN[first_B]).all(1) & (kind_B == kind_B[first_B])
        return self._lead(slots, np.where(is_equal_B, slots[first_B], slots))

    def part(self, slots: Ints) -> tuple[Ints, Ints]:
        """Give each of these rows a forward pass of its own. Returns the cells to copy, as `regroup` does."""
        return self._lead(slots, slots)

    def hand_over(self, slot: int) -> tuple[Ints, Ints]:
        """Give the followers of a row that is leaving another leader. Returns the cells to copy."""
        followers = np.flatnonzero((self.leader_S == slot) & (self.slot_S != slot))
        return self._lead(followers, followers[:1].repeat(len(followers)))

    def _lead(self, slots: Ints, leaders: Ints) -> tuple[Ints, Ints]:
        parting = slots[(leaders == slots) & (self.leader_S[slots] != slots)]
        sources, (first_S, count_S) = self.leader_S[parting], self._own_cells()
        self.leader_S[slots] = leaders
        return _runs(first_S[sources], count_S[parting]), _runs(first_S[parting], count_S[parting])

    def _own_cells(self) -> tuple[Ints, Ints]:
        """Where each row's own cells of the cache begin, and how many of them its next step reads."""
        return self.slot_S * self.width, self.end_S * bool(self.cache)

    def step_number(self) -> Ints:
        """What `commit_step` records, and what keys a step's noise."""
        return self.block_S * self.steps_per_block_S + self.step_S

    def block_start(self) -> Ints:
        return self._first_block(self.start_S) + self.block_S * self.block_length

    def _first_block(self, start: Ints) -> Ints:
        return start

    def quota(self) -> Ints:
        """How many positions each row commits in this step; with a threshold, at most."""
        if self.config.threshold is not None:
            return self.left_S
        if self.config.tokens_per_step:
            return np.minimum(self.left_S, self.config.tokens_per_step)
        each_S, extra_S = np.divmod(self.opened_S, self.steps_per_block_S)
        return np.where(self.left_S > 0, each_S + (self.step_S < extra_S), 0)

    def advance(self, left_S: Ints) -> Ints:
        """Record a step that left so many masks in each current block. Returns the slots that are done."""
        closed = np.flatnonzero((self.left_S > 0) & (left_S == 0))
        self.left_S = left_S
        self.step_S += 1
        self._open_next_block(closed)
        return closed[self.left_S[closed] == 0]

    def _open_next_block(self, slots: Ints) -> None:
        block = (self.masks[slots] > 0).argmax(1)
        self.block_S[slots], self.step_S[slots] = block, 0
        self.opened_S[slots] = self.left_S[slots] = self.masks[slots, block]
        self.masks[slots, block] = 0

    def plan(self, padded: bool) -> tuple[Plan[Ints], Longest]:
        """The next step. `padded` rounds a small one's sizes up to buckets, with filler in the spare slot."""
        block_S, step_S = self.block_start(), self.step_number()
        runs_S = (self.left_S > 0) & (self.leader_S == self.slot_S)
        first_S, last_S = self._window(block_S)
        draws_S, shift_S = self._draws()
        tokens_S, reads_S = (last_S - first_S) * runs_S, draws_S * runs_S
        padded = padded and tokens_S.sum() <= MOST_PADDED_TOKENS
        if padded:
            tokens_S[-1] = _bucket(tokens_S.sum(), self.token_bits, _LEAST_ROWS) - tokens_S.sum()
            for count_S in reads_S, draws_S:
                count_S[-1] = _bucket(count_S.sum(), self.read_bits, _LEAST_ROWS) - count_S.sum()
        token_bounds, token_slot_T, offset_T = self._spread(tokens_S)
        read_bounds, read_slot_R, rank_R = self._spread(reads_S)
        _, slot_N, rank_N = self._spread(draws_S)
        positions_T = first_S[token_slot_T] + offset_T
        floor_S = np.minimum(token_bounds[:-1], len(offset_T) - 1)  # filler reads need no filler token
        origin_S = self.slot_S * self.width
        base_S = floor_S + block_S - shift_S - first_S
        cells_T = origin_S[token_slot_T] + positions_T
        plan = Plan(
            positions_T=positions_T,
            cells_T=cells_T,
            store_T=cells_T,
            token_bounds=token_bounds,
            read_bounds=read_bounds,
            key_bounds=token_bounds,
            rank_R=read_slot_R * self.block_length + rank_R,
            base_R=base_S[read_slot_R],
            floor_R=floor_S[read_slot_R],
            # Filler draws take a real read when the reads need no filler of their own.
            pick_N=np.minimum(read_bounds[self.leader_S[slot_N]] + rank_N, len(rank_R) - 1),
            slot_N=slot_N,
            key_N=mix(self.key_S, step_S)[slot_N],
            block_S=origin_S + block_S,
            k_S=self.quota(),
        )
        return self._with_keys(plan, token_slot_T, runs_S, padded)

    def _with_keys(
        self, plan: Plan[Ints], slot_T: Ints, runs_S: Ints, padded: bool
    ) -> tuple[Plan[Ints], Longest]:
        """The plan, completed with where its keys go and which of them each token sees."""
        slots, tokens_S = runs_S.nonzero()[0], plan.token_bounds[1:] - plan.token_bounds[:-1]
        reads = self.block_length + (_unit(len(plan.rank_R), _READ_BITS, _LEAST_ROWS) if padded else 0)
        plan.read_bounds[slots[-1] + 1 :] = len(plan.rank_R)  # filler reads see the last row's keys
        if not self.cache:
            tokens = int(tokens_S[:-1].max())
            tokens = _bucket(tokens, 8, least=_QUERY_TILE) if padded else tokens
            return _only_running(plan, slots, tokens, padded), Longest(tokens, reads, tokens)
        tokens = int(tokens_S.max())
        tokens = _bucket(tokens, 1, least=_QUERY_TILE) if padded else tokens
        # A slot is two ranges of keys: its row, and the cells after it, which no query reads.
        origin_S, used_S = self.slot_S * self.width, self.end_S * runs_S
        used_S[-1] = padded
        plan = plan._replace(
            key_bounds=np.append(np.stack([origin_S, origin_S + used_S], 1), origin_S[-1] + self.width),
            token_bounds=plan.token_bounds.repeat(2)[1:],
            read_bounds=plan.read_bounds.repeat(2)[1:],
        )
        return plan, Longest(tokens, reads, self.width)

    def _draws(self) -> tuple[Ints, Ints | int]:
        """A new array of how many leading masks each row draws for, and how far before each it reads."""
        return self.left_S.copy(), self.shift

    def _window(self, block_S: Ints) -> tuple[Ints, Ints]:
        """The positions that run. With a cache, only the step that opens a block runs them all."""
        if not self.cache:
            return np.zeros_like(block_S), self.end_S
        within_S = self.step_S > 0
        first_S = np.maximum(block_S - self.shift, 0) * within_S
        return first_S, np.where(within_S & (self.cache == "dual"), block_S + self.block_length, self.end_S)

    def _spread(self, count_S: Ints) -> tuple[Ints, Ints, Ints]:
        """Lay out so many items for each slot: the slots' bounds, and each item's slot and rank in it."""
        bounds = np.zeros(len(count_S) + 1, np.int64)
        count_S.cumsum(out=bounds[1:])
        slot = self.slot_S.repeat(count_S)
        rank = np.arange(len(slot)) - bounds[slot]
        rank[bounds[-2] :] = 0  # every filler is the spare slot's first cell
        return bounds, slot, rank


def _only_running(plan: Plan[Ints], slots: Ints, longest: int, padded: bool) -> Plan[Ints]:
    """A plan whose sequences are the slots that run, then any filler in pieces no longer than those.

    Attention's grid covers every sequence at the longest's length, however many slots lie idle.
    """
    (filler, tokens), pieces = plan.token_bounds[-2:], 0
    if padded:
        most_pieces = -(-_unit(tokens, _TOKEN_BITS, _LEAST_ROWS) // longest)
        pieces = _bucket(len(slots) + most_pieces, 2, least=8) - len(slots)
    bounds_P = np.minimum(filler + np.arange(pieces + 1) * longest, tokens)
    token_bounds = np.concatenate([plan.token_bounds[slots], bounds_P])
    read_bounds = np.concatenate([plan.read_bounds[slots], plan.read_bounds[-1:].repeat(pieces + 1)])
    return plan._replace(token_bounds=token_bounds, read_bounds=read_bounds, key_bounds=token_bounds)


def _runs(starts: Ints, lengths: Ints) -> Ints:
    """Runs of consecutive numbers, end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


def mix(key: Ints, counter: Ints) -> Ints:
    """SplitMix64's output for a counter, kept to 62 bits so that a position can be added to it."""
    z = key.astype(np.uint64) + (counter + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(2)).astype(np.int64)


def _unit(size: int, bits: int, least: int) -> int:
    return max(least, 1 << max(int(size).bit_length() - bits, 0))


def _bucket(size: int, bits: int, least: int) -> int:
    """Round up to so many significant bits, and to a multiple of `least`."""
    unit = _unit(size, bits, least)
    return -(-size // unit) * unit
