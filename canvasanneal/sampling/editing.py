"""The records of a sampler that edits the open block, as LLaDA2.1's does (token-to-token editing).

A block stays open after its last mask is filled, and none of its draws is final until it closes.
Shapes as in records.py, with K steps of a row.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from canvasanneal.models.policy import Policy
from canvasanneal.ops.logprobs import IGNORED
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.records import Launched, Records
from canvasanneal.sampling.schedule import Ints
from canvasanneal.writes import Writes, stack_steps


class _Step(NamedTuple):
    number: int
    start: int
    before_L: Ints
    tokens_L: Ints
    logprobs_L: NDArray[np.float32]


class EditingRecords(Records):
    """Records that also keep every write, and that say when a block closes. They must not lag the device."""

    def __init__(self, model: Policy, slots: int, width: int, config: SamplingConfig) -> None:
        super().__init__(model, slots, width)
        self._column_L, self._max_post_steps = np.arange(config.block_tokens), config.max_post_steps
        self._steps: list[list[_Step]] = [[] for _ in range(slots)]
        self._full_for_S = np.zeros(slots, np.int64)  # how many steps have left the open block without masks
        self._end_S = np.zeros(slots, np.int64)

    def seat(self, slots: Ints, tokens_BW: Ints, start_B: Ints, end_B: Ints, finished_B: Ints) -> None:
        super().seat(slots, tokens_BW, start_B, end_B, finished_B)
        self._full_for_S[slots], self._end_S[slots] = 0, end_B
        for slot in slots.tolist():
            self._steps[slot] = []
            self._find_stop(slot)

    def closes(self, slots: Ints, block_B: Ints, after_BL: Ints, masks_B: Ints) -> NDArray[np.bool_]:
        """Count a step that is yet to be written, and return which of these rows' blocks it closes.

        A full block closes with the first step that edits nothing, or once it has had all its further steps.
        """
        self._full_for_S[slots] += masks_B == 0
        is_same_B = (after_BL == self._blocks(block_B)).all(1)
        closes_B = (masks_B == 0) & (is_same_B | (self._full_for_S[slots] > self._max_post_steps))
        self._full_for_S[slots[closes_B]] = 0
        return closes_B

    def write(self, slots: Ints, step: Launched) -> None:
        (block_SL, draws_SL3), before_BL = step.fetch(), self._blocks(step.block_S[slots])
        wrote_BL = block_SL[slots] != before_BL
        tokens_BL = np.where(wrote_BL, block_SL[slots], IGNORED)
        logprobs_BL = np.where(wrote_BL, draws_SL3[slots, :, 1], 0)
        first_B = step.block_S[slots] % self.tokens_SW.shape[1]
        for row in wrote_BL.any(1).nonzero()[0]:
            slot, arrays = slots[row], (before_BL[row], tokens_BL[row], logprobs_BL[row])
            self._steps[slot].append(_Step(step.step_S[slot], first_B[row] - self._start_S[slot], *arrays))
        super().write(slots, step)
        for slot in slots[step.is_last_S[slots] | (step.finished_S[slots] > first_B)]:
            self._find_stop(slot)

    def writes(self, slot: int, temperature: float) -> Writes:
        steps, size = self._steps[slot], len(self._column_L)
        return Writes(
            **stack_steps(steps, size),
            temperature_K=torch.full((len(steps),), temperature or 1.0, dtype=torch.float32),
        )

    def _blocks(self, block_B: Ints) -> Ints:
        return self.tokens_SW.take(block_B[:, None] + self._column_L)

    def _note_stops(self, slot_C: Ints, cell_C: Ints, token_C: Ints) -> None:
        """An end token may yet be edited away, so it counts only when its block closes."""

    def _find_stop(self, slot: int) -> None:
        """Note the first end token that no mask precedes. Between blocks, that text is final."""
        start = self._start_S[slot]
        tokens_N = self.tokens_SW[slot, start : self._end_S[slot]]
        is_final_N = (tokens_N == self._mask_id).cumsum() == 0
        stops = (self._is_stop_V[tokens_N] & is_final_N).nonzero()[0]
        self._stop_S[slot] = start + stops[0] if len(stops) else self.tokens_SW.shape[1]
