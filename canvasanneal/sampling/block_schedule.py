"""Steps of a block model, whose cache is exact because a finished block's keys never change.

The cache is one pool of cells. A group keeps what precedes its first open block there once, and each row
keeps the rest. A step runs whatever a row has not stored yet, with its open block: the whole prompt at first,
and later the block that it has just finished. Causal sampling is the case of blocks of one.
Shapes as in step.py.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.pool import Pool
from canvasanneal.sampling.schedule import Ints, Schedule
from canvasanneal.sampling.step import Longest, Plan


@dataclass
class _Shared:
    cells: range
    rows: int = 0
    is_stored: bool = False


class BlockSchedule(Schedule):
    def __init__(self, slots: int, width: int, config: SamplingConfig, shift: int, budget: int) -> None:
        super().__init__(slots, width, config, shift, budget)
        self.pool = Pool(max(budget, width))
        self._groups: dict[Hashable, _Shared] = {}
        self._seats: dict[int, tuple[Hashable, range]] = {}
        self.shared_S = self._zeros()  # how many leading positions the group holds
        self.shared_at_S, self.own_at_S = self._zeros(), self._zeros()
        self.stored_S = self._zeros()  # how many leading positions have their final keys
        self.passes_S = self._zeros()

    def _has_cache(self) -> bool:
        return True

    def reserve(self, slot: int, group: Hashable, first_mask: int, length: int) -> bool:
        common = self._settled(first_mask - first_mask % self.block_length)
        shared = self._groups.get(group)
        if (taken := self.pool.take(length - common, 0 if shared else common)) is None:
            return False
        shared = self._groups.setdefault(group, _Shared(taken[1]))
        shared.rows += 1
        self._seats[slot] = group, taken[0]
        self.shared_S[slot], self.stored_S[slot] = common, common * shared.is_stored
        self.shared_at_S[slot], self.own_at_S[slot] = shared.cells.start, taken[0].start
        self.end_S[slot], self.passes_S[slot] = length, 0
        return True

    def free(self, slots: Ints) -> None:
        super().free(slots)
        for group, own in map(self._seats.pop, slots.tolist()):
            self.pool.give_back(own)
            self._groups[group].rows -= 1
            if not self._groups[group].rows:
                self.pool.give_back(self._groups.pop(group).cells)

    def step_number(self) -> Ints:
        return self.passes_S.copy()

    def advance(self, left_S: Ints) -> Ints:
        block_S = self.block_start()
        self.stored_S = np.where(left_S > 0, self._settled(block_S), block_S)
        self.passes_S += 1
        for shared in self._groups.values():
            shared.is_stored = True
        return super().advance(left_S)

    def _own_cells(self) -> tuple[Ints, Ints]:
        return self.own_at_S, np.maximum(self.stored_S - self.shared_S, 0)

    def _first_block(self, start: Ints) -> Ints:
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
        shared_T, shared_at_T, own_at_T = (
            x[slot_T] for x in (self.shared_S, self.shared_at_S, self.own_at_S)
        )
        edges = (
            shared_at_T,
            shared_at_T + np.minimum(end_T, shared_T),
            own_at_T,
            own_at_T + np.maximum(end_T - shared_T, 0),
        )
        store_T = position_T + np.where(position_T < shared_T, shared_at_T, own_at_T - shared_T)
        plan = plan._replace(store_T=store_T, key_bounds=np.stack(edges, 1).flatten())
        return plan, Longest(0, 0, self.width if padded else int(end_T.max()))
