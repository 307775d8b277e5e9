"""Steps of a block model, whose cache is exact because a finished block's keys never change.

The cache is one pool of cells. What precedes a row's first open block is in the prefix cache, which all rows
share, and the row keeps the rest. A step runs whatever a row has not stored yet, with its open block: at
first the part of its prompt that is new, and later the block that it has just finished. Causal sampling is
the case of blocks of one. Shapes as in step.py, with K ranges of cells a row.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.prefix_cache import PrefixCache
from canvasanneal.sampling.schedule import Ints, Schedule
from canvasanneal.sampling.step import Longest, Plan

_PADDED_RANGES = 8  # rows very seldom have more, so their ranges add no graphs


class BlockSchedule(Schedule):
    def __init__(self, slots: int, width: int, config: SamplingConfig, shift: int, budget: int) -> None:
        super().__init__(slots, width, config, shift, budget)
        self.prefixes = PrefixCache(max(budget, width), unit=1 if shift else self.block_length)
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
        shared = int(self._settled(first_mask - (first_mask - self._first_block(start)) % self.block_length))
        if (own := self.prefixes.seat(slot, ids[:shared], len(ids) - shared, group)) is None:
            self._refused = group
            return False
        self.shared_S[slot] = self.stored_S[slot] = shared
        self.own_at_S[slot], self.end_S[slot], self.passes_S[slot] = own.start, len(ids), 0
        return True

    def keep(self, slot: int, text: Ints) -> None:
        """Keep for later rows as much of a leaving row's text as has final keys. A follower has none."""
        if self.leader_S[slot] == slot:
            self.prefixes.keep(slot, text[: self.stored_S[slot]])

    def free(self, slots: Ints) -> None:
        super().free(slots)
        self._refused, self._range_count_S[slots] = None, 0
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

    def advance(self, left_S: Ints) -> Ints:
        block_S = self.block_start()
        stored_S = np.where(left_S > 0, self._settled(block_S), block_S)
        self.stored_S = np.where(self.left_S > 0, stored_S, self.stored_S)
        self.passes_S += 1
        self.prefixes.mark_written()
        return super().advance(left_S)

    def _own_cells(self) -> tuple[Ints, Ints]:
        return self.own_at_S, np.maximum(self.stored_S - self.shared_S, 0)

    def _first_block(self, start: Any) -> Any:
        return start - start % self.block_length

    def _settled(self, block_start: Any) -> Any:
        """A shifted model runs the token before the open block again, since that predicts its first one."""
        return np.maximum(block_start - self.shift, 0)

    def _window(self, block_S: Ints) -> tuple[Ints, Ints]:
        # Nothing reads the lone mask of a shifted model's block of one, unless no token precedes it.
        is_causal = self.shift and self.block_length == 1
        last_S = np.maximum(block_S, 1) if is_causal else block_S + self.block_length
        return self.stored_S * (self.left_S > 0), last_S

    def _with_keys(
        self, plan: Plan[Ints], slot_T: Ints, runs_S: Ints, padded: bool
    ) -> tuple[Plan[Ints], Longest]:
        position_T, size = plan.positions_T, self.block_length
        end_T = position_T - position_T % size + size
        if self.shift:
            end_T = np.where(position_T < self.block_start()[slot_T], position_T + 1, end_T)
        end_T *= runs_S[slot_T]  # filler sees nothing
        count = int(self._range_count_S.max())
        count = max(_PADDED_RANGES, 1 << (count - 1).bit_length()) if padded else count
        cell_TK, first_TK, length_TK = self._ranges_3SK[:, :, :count].take(slot_T, 1)
        seen_TK = np.minimum(np.maximum(end_T[:, None] - first_TK, 0), length_TK)
        offset_TK = position_T[:, None] - first_TK
        store_T = ((cell_TK + offset_TK) * ((offset_TK >= 0) & (offset_TK < length_TK))).sum(1)
        plan = plan._replace(store_T=store_T, key_bounds=np.stack([cell_TK, cell_TK + seen_TK], 2).ravel())
        return plan, Longest(0, 0, self.width if padded else int(end_T.max()))
