"""The host's copy of every row's text, and of the steps that wrote it. Shapes as in schedule.py."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.ops.logprobs import IGNORED
from canvasanneal.sampling.records import Records
from canvasanneal.sampling.runner import upload
from canvasanneal.sampling.schedule import Ints
from canvasanneal.sampling.uniform.schedule import Redrawn
from canvasanneal.writes import Writes, stack_steps


class _Step(NamedTuple):
    number: int
    start: int
    before_L: Ints
    tokens_L: Ints
    logprobs_L: NDArray
    temperature: float
    lot: int
    signal_LD: Tensor


class UniformRecords(Records):
    """A position's log-probability and entropy are sums over the steps that kept a draw there."""

    def __init__(self, model: Policy, slots: int, width: int, recorded_steps: int) -> None:
        super().__init__(model, slots, width)
        assert model.block_size
        self._recorded_steps = recorded_steps
        self._no_signal_LD = torch.zeros(model.block_size, model.hidden_size, dtype=model.dtype)
        self._steps: list[list[_Step]] = [[] for _ in range(slots)]
        self._signals = [self._no_signal_LD] * slots  # what each slot's next step is given

    def seat(self, slots: Ints, tokens_BW: Ints, start_B: Ints, end_B: Ints, finished_B: Ints) -> None:
        super().seat(slots, tokens_BW, start_B, end_B, finished_B)
        self._stop_S[slots] = self.tokens_SW.shape[1]  # an end token counts only once its canvas has stopped
        for slot in slots.tolist():
            self._steps[slot], self._signals[slot] = [], self._no_signal_LD

    def write_canvases(self, step: Redrawn, finished_S: Ints, signal_SLD: Tensor) -> None:
        """Record a step, given how many cells are finished after it, and the signal that it left."""
        slots, size = step.slot_B, step.tokens_BL.shape[1]
        cells = slots[:, None], step.first_B[:, None] + np.arange(size)
        is_new_BL = step.is_open_BL & (step.tokens_BL != self.tokens_SW[cells])
        self.tokens_SW[cells] = np.where(is_new_BL, step.tokens_BL, self.tokens_SW[cells])
        self._commit_step_SW[cells] = np.where(is_new_BL, step.step_B[:, None], self._commit_step_SW[cells])
        logprobs_BL = np.where(step.is_kept_BL, step.logprobs_BL, 0)
        self._logprobs_SW[cells] += logprobs_BL
        self._entropy_SW[cells] += np.where(step.is_kept_BL, step.entropy_BL, 0)
        self.finished_S[slots] = finished_S[slots]
        fails_B = np.isnan(step.entropy_BL).any(1) & (self._failed_at_S[slots] < 0)
        self._failed_at_S[slots[fails_B]] = step.step_B[fails_B]
        for slot, end in zip(slots[step.stops_B], step.first_B[step.stops_B] + size, strict=True):
            self._find_stop(slot, end)
        if self._recorded_steps:
            self._record(
                step, logprobs_BL, signal_SLD.index_select(0, upload(slots, signal_SLD.device)).cpu()
            )

    def writes(self, slot: int) -> Writes | None:
        """A row's steps, which are then forgotten here."""
        if not self._recorded_steps:
            return None
        steps, (size, hidden) = self._steps[slot], self._no_signal_LD.shape
        self._steps[slot] = []
        signals = [self._no_signal_LD[:0], *(step.signal_LD for step in steps)]
        return Writes(
            **stack_steps(steps, size),
            temperature_K=torch.tensor([step.temperature for step in steps], dtype=torch.float32),
            signal_KLD=torch.cat(signals).view(-1, size, hidden),
        )

    def _find_stop(self, slot: int, end: int) -> None:
        text_N = self.tokens_SW[slot, self._start_S[slot] : end]
        if len(stops := np.flatnonzero(self._is_stop_V[text_N] & (text_N != self._mask_id))):
            self._stop_S[slot] = self._start_S[slot] + stops[0]

    def _record(self, step: Redrawn, logprobs_BL: NDArray, signal_BLD: Tensor) -> None:
        """Add a step to the records. A canvas's steps with the lowest lots stay (reservoir sampling)."""
        kept_BL = np.where(step.is_kept_BL, step.drawn_BL, IGNORED)
        start_B = step.first_B - self._start_S[step.slot_B]
        columns = step.step_B, start_B, step.before_BL, kept_BL, logprobs_BL, step.temperature_B, step.lot_B
        for row, slot in enumerate(step.slot_B.tolist()):
            steps = self._steps[slot]
            steps.append(_Step._make([*(column[row] for column in columns), self._signals[slot]]))
            own = [index for index, each in enumerate(steps) if each.start == start_B[row]]
            if len(own) > self._recorded_steps:
                del steps[own[np.argmax([steps[index].lot for index in own])]]
            self._signals[slot] = self._no_signal_LD if step.stops_B[row] else signal_BLD[row].clone()
