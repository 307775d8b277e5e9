"""The host's copy of what every row has drawn, so that reading a row never waits for the device.

Shapes as in step.py, with B rows, V vocabulary and C tokens that a step committed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from canvasanneal.models.policy import Policy
from canvasanneal.sampling.schedule import Ints


class Launched(NamedTuple):
    """A step that the device has been given, and that the records do not hold yet."""

    fetch: Callable[[], list[NDArray]]
    """Waits for the step, and returns the state's `block_SL` and `draws_SL3` as it left them."""
    running_S: NDArray[np.bool_]
    block_S: Ints
    step_S: Ints
    """These two are the plan's."""
    finished_S: Ints
    """How many leading cells are in finished blocks after the step."""
    is_last_S: NDArray[np.bool_]


class Records:
    """The fields of `Samples` for every slot, prompt included."""

    def __init__(self, model: Policy, slots: int, width: int) -> None:
        self._mask_id, self._eos_id = model.mask_id, model.eos_id
        self._is_stop_V = np.isin(np.arange(model.vocab_size), model.stop_ids)
        self.tokens_SW, self._commit_step_SW = np.zeros((2, slots, width), np.int64)
        self._logprobs_SW, self._entropy_SW = np.zeros((2, slots, width), np.float32)
        self.finished_S = np.zeros(slots, np.int64)
        self._failed_at_S = np.full(slots, -1)  # the first step at which a row's logits were not finite
        self._start_S, self._stop_S = np.zeros((2, slots), np.int64)  # of the canvas; its first end token

    def seat(self, slots: Ints, tokens_BW: Ints, start_B: Ints, end_B: Ints, finished_B: Ints) -> None:
        cell_W, cells = np.arange(tokens_BW.shape[1]), np.s_[slots, : tokens_BW.shape[1]]
        self.tokens_SW[cells], self._start_S[slots], self.finished_S[slots] = tokens_BW, start_B, finished_B
        self._commit_step_SW[cells] = self._failed_at_S[slots] = -1
        self._logprobs_SW[cells] = self._entropy_SW[cells] = 0
        stop_BW = self._is_stop_V[tokens_BW] & (cell_W >= start_B[:, None]) & (cell_W < end_B[:, None])
        self._stop_S[slots] = np.where(stop_BW, cell_W, self.tokens_SW.shape[1]).min(1)

    def write(self, slots: Ints, step: Launched) -> None:
        """Record what the step committed in these slots."""
        block_SL, draws_SL3 = step.fetch()
        block_BL, tokens = block_SL[slots], self.tokens_SW.ravel()
        cells_BL = step.block_S[slots, None] + np.arange(block_BL.shape[1])
        row_C, column_C = (block_BL != tokens[cells_BL]).nonzero()
        slot_C, cell_C, token_C = slots[row_C], cells_BL[row_C, column_C], block_BL[row_C, column_C]
        _, logprob_C, entropy_C = draws_SL3[slot_C, column_C].T
        tokens[cell_C] = token_C
        self._commit_step_SW.put(cell_C, step.step_S[slot_C])
        self._logprobs_SW.put(cell_C, logprob_C)
        self._entropy_SW.put(cell_C, entropy_C)
        self.finished_S[slots] = step.finished_S[slots]
        self._note_stops(slot_C, cell_C, token_C)
        if (is_failing_B := np.isnan(draws_SL3[slots, :, 0]).any(1)).any():
            failing = slots[is_failing_B & (self._failed_at_S[slots] < 0)]
            self._failed_at_S[failing] = step.step_S[failing]

    def _note_stops(self, slot_C: Ints, cell_C: Ints, token_C: Ints) -> None:
        if (is_stop_C := self._is_stop_V[token_C]).any():
            np.minimum.at(self._stop_S, slot_C[is_stop_C], cell_C[is_stop_C] % self.tokens_SW.shape[1])

    def text_is_complete(self, slots: Ints) -> NDArray[np.bool_]:
        """Which of these rows have an end token with no mask before it."""
        is_complete_B = self._stop_S[slots] < self.tokens_SW.shape[1]
        for row in is_complete_B.nonzero()[0]:  # few: such a row ends within its block
            slot = slots[row]
            is_complete_B[row] = (
                self._mask_id not in self.tokens_SW[slot, self._start_S[slot] : self._stop_S[slot]]
            )
        return is_complete_B

    def canvases(self, slots: Ints, end_B: Ints) -> Ints:
        """These rows' tokens from the canvas's start to `end_B`. A shorter row repeats its last."""
        start_B = self._start_S[slots]
        cell_BN = start_B[:, None] + np.arange((end_B - start_B).max(initial=0))
        return self.tokens_SW[slots[:, None], np.minimum(cell_BN, end_B[:, None] - 1)]

    def text(self, slot: int) -> Ints:
        """A view of a row's tokens, prompt included, which stops after its first end token if it has one."""
        return self.tokens_SW[slot, : self._stop_S[slot] + 1]

    def results(self, slot: int, canvas: slice, step: int) -> list[NDArray]:
        """Copies of a row's four fields, with any masks that an early stop at `step` left filled with EOS."""
        fields = self.tokens_SW, self._commit_step_SW, self._logprobs_SW, self._entropy_SW
        tokens_N, commit_step_N, *rest = (x_SW[slot, canvas].copy() for x_SW in fields)
        unfilled_N = tokens_N == self._mask_id
        tokens_N[unfilled_N], commit_step_N[unfilled_N] = self._eos_id, step
        return [tokens_N, commit_step_N, *rest]

    def error(self, slot: int) -> str | None:
        step = self._failed_at_S[slot]
        return (
            None if step < 0 else f"the model's logits were not finite (NaN or inf) at denoising step {step}"
        )
