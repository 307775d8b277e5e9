"""Steps of a block model, whose cache is exact because a finished block's keys never change.

The cache is one pool of cells. What precedes a row's first open block is in the prefix cache, which all rows
share, and the row keeps the rest. A step runs whatever a row has not stored yet, with its open block: at
first the part of its prompt that is new, and later the block that it has just finished. Causal sampling is
the case of blocks of one. Where a block's first token is drawn causally, that takes a step of its own, which
runs the finished text and no open block. Shapes as in step.py, with K ranges of cells a row.
"""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from canvasanneal.models.blocks import Blocks
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.prefix_cache import PrefixCache
from canvasanneal.sampling.schedule import Ints, Schedule
from canvasanneal.sampling.step import Longest, Plan

_PADDED_RANGES = 8  # rows very seldom have more, so their ranges add no graphs


class BlockSchedule(Schedule):
    def __init__(
        self, slots: int, width: int, config: SamplingConfig, shift: int, budget: int, blocks: Blocks
    ) -> None:
        super().__init__(slots, width, config, shift, budget)
        # Nothing reads the lone mask of a shifted model's block of one.
        self.blocks = blocks._replace(causal_first=True) if shift and blocks.size == 1 else blocks
        self.prefixes = PrefixCache(max(budget, width), unit=1 if blocks.causal_text else self.block_length)
        self._was_mask_SW = np.zeros((slots + 1, width), bool)  # when the row was seated
        self._is_causal_S = np.zeros(slots + 1, bool)  # whether the next step draws a block's first token
        self._refused: Hashable = None  # the group that found no room, until a row leaves
        self.shared_S = self._zeros()  # how many leading positions are in the prefix cache
        self.own_at_S = self._zeros()
        self.stored_S = self._zeros()  # how many leading positions have their final keys
        self.passes_S = self._zeros()
        # Each range's first cell, first position and length, in the order of the text.
        self._ranges_3SK = np.zeros((3, slots + 1, _PADDED_RANGES), np.int64)
        self._range_count_S = self._zeros()

    def _has_cache(self) -> bool:
        return True

    def reserve(self, slot: int, group: Hashable, ids: Ints, start: int, first_mask: int) -> bool:
        if group == self._refused:
            return False
        # The token before the block is run again if its output is read.
        shared = max(self.blocks.start(start, first_mask) - (self.shift or self.blocks.causal_first), 0)
        if (own := self.prefixes.seat(slot, ids[:shared], len(ids) - shared, group)) is None:
            self._refused = group
            return False
        self.shared_S[slot] = self.stored_S[slot] = shared
        self.own_at_S[slot], self.end_S[slot], self.passes_S[slot] = own.start, len(ids), 0
        return True

    def admit(
        self, slots: Ints, start: Ints, steps_per_block: Ints, key: Ints, masked: NDArray, leader: Ints
    ) -> None:
        self._was_mask_SW[slots, : masked.shape[1]] = masked
        super().admit(slots, start, steps_per_block, key, masked, leader)

    def keep(self, slot: int, text: Ints) -> None:
        """Keep for later rows as much of a leaving row's text as has final keys. A follower has none."""
        if self.leader_S[slot] == slot:
            self.prefixes.keep(slot, text[: self.stored_S[slot]])

    def free(self, slots: Ints) -> None:
        super().free(slots)
        self._refused, self._range_count_S[slots], self._is_causal_S[slots] = None, 0, False
        for slot in slots.tolist():
            self.prefixes.leave(slot)

    def plan(self, padded: bool) -> tuple[Plan[Ints], Longest]:
        for slot, ranges in self.prefixes.changed_ranges().items():
            self._set_ranges(slot, ranges)
        new = ((self.passes_S == 0) & (self.left_S > 0) & (self.leader_S == self.slot_S)).nonzero()[0]
        if len(new):
            self.stored_S[new] = self.prefixes.share_out(new.tolist())
        return super().plan(padded)

    def _set_ranges(self, slot: int, ranges: list[range]) -> None:
        while len(ranges) > self._ranges_3SK.shape[2]:
            self._ranges_3SK = np.concatenate([self._ranges_3SK, np.zeros_like(self._ranges_3SK)], 2)
        cell_K, length_K = np.array([(cells.start, len(cells)) for cells in ranges]).T
        self._ranges_3SK[:, slot], self._range_count_S[slot] = 0, len(ranges)
        self._ranges_3SK[:, slot, : len(ranges)] = cell_K, length_K.cumsum() - length_K, length_K

    def step_number(self) -> Ints:
        return self.passes_S.copy()

    def quota(self) -> Ints:
        return np.where(self._is_causal_S, 1, super().quota())

    def advance(self, left_S: Ints) -> Ints:
        block_S = self.block_start()
        # In every step, a shifted model runs the token before the open block, which predicts its first one.
        stored_S = np.where(left_S > 0, np.maximum(block_S - self.shift, 0), block_S)
        self.stored_S = np.where(self.left_S > 0, stored_S, self.stored_S)
        self.passes_S += 1
        self._is_causal_S[:] = False
        self.prefixes.mark_written()
        return super().advance(left_S)

    def _own_cells(self) -> tuple[Ints, Ints]:
        return self.own_at_S, np.maximum(self.stored_S - self.shared_S, 0)

    def _first_block(self, start: Ints) -> Ints:
        return self.blocks.first(start)

    def _open_next_block(self, slots: Ints) -> None:
        super()._open_next_block(slots)
        if self.blocks.causal_first:  # the text's very first token has none before it to be drawn from
            block_B = self.block_start()[slots]
            self._is_causal_S[slots] = self._was_mask_SW[slots, block_B] & (block_B * self.left_S[slots] > 0)

    def _draws(self) -> tuple[Ints, Ints | int]:
        return np.where(self._is_causal_S, 1, self.left_S), np.where(self._is_causal_S, 1, self.shift)

    def _window(self, block_S: Ints) -> tuple[Ints, Ints]:
        return self.stored_S * (self.left_S > 0), block_S + self.block_length * ~self._is_causal_S

    def _with_keys(
        self, plan: Plan[Ints], slot_T: Ints, runs_S: Ints, padded: bool
    ) -> tuple[Plan[Ints], Longest]:
        position_T, size = plan.positions_T, self.block_length
        if self.blocks.causal_text:
            block_T = self.block_start()[slot_T]
            end_T = np.where(position_T < block_T, position_T + 1, block_T + size)
        else:
            end_T = position_T - position_T % size + size
        end_T *= runs_S[slot_T]  # filler sees nothing
        count = int(self._range_count_S.max())
        count = max(_PADDED_RANGES, 1 << (count - 1).bit_length()) if padded else count
        cell_TK, first_TK, length_TK = self._ranges_3SK[:, :, :count].take(slot_T, 1)
        seen_TK = np.minimum(np.maximum(end_T[:, None] - first_TK, 0), length_TK)
        offset_TK = position_T[:, None] - first_TK
        store_T = ((cell_TK + offset_TK) * ((offset_TK >= 0) & (offset_TK < length_TK))).sum(1)
        plan = plan._replace(store_T=store_T, key_bounds=np.stack([cell_TK, cell_TK + seen_TK], 2).ravel())
        return plan, Longest(0, 0, self.width if padded else int(end_T.max()))
