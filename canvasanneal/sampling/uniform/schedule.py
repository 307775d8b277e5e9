"""The host's side of a step: each canvas's noise and temperature, the draws that it keeps, and when it stops.

A step keeps the draws of least entropy, up to the entropy bound (Ben-Hamu et al., 2025), and every other
position gets a fresh random token. Nothing is settled until the canvas stops. Whether a draw is kept, and
whether the canvas stops, depend on the probabilities and not on that step's draws.
Shapes as in step.py, with B running rows and W cells of a slot.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from canvasanneal.models.blocks import Blocks
from canvasanneal.models.tokenizer import NO_MASK
from canvasanneal.sampling.block_schedule import BlockSchedule
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.schedule import Ints, mix
from canvasanneal.sampling.step import Longest
from canvasanneal.sampling.uniform.step import CanvasPlan

Flags = NDArray[np.bool_]
_NOISE_STREAM, _LOT_STREAM = np.array([[-2], [-3]])  # counters that no draw has
_TEMPERATURE_RANGE = 1e-20, 1e20  # within what the head takes, so that one row's extreme fails no other


class Redrawn(NamedTuple):
    """What a step did to each running row's canvas."""

    slot_B: Ints
    step_B: Ints
    first_B: Ints
    """The cell of its slot at which the canvas begins."""
    temperature_B: NDArray
    lot_B: Ints
    """A keyed random number by which steps are sampled, but -1 for the last, which draws the reply."""
    before_BL: Ints
    is_open_BL: Flags
    """The positions that the row has to fill."""
    tokens_BL: Ints
    """The reply's tokens if the canvas has stopped, and until then the argmax, as a draft."""
    drawn_BL: Ints
    is_kept_BL: Flags
    logprobs_BL: NDArray
    entropy_BL: NDArray
    stops_B: Flags


class UniformSchedule(BlockSchedule):
    """A canvas is a block, all of whose positions count as left until it stops."""

    def __init__(
        self,
        slots: int,
        width: int,
        config: SamplingConfig,
        shift: int,
        budget: int,
        blocks: Blocks,
        vocab_size: int,
    ) -> None:
        super().__init__(slots, width, config, shift, budget, blocks)
        self.read_bits = self.token_bits  # every token of a canvas is read, and the head is a third of a step
        self._vocab_size, self._column_L = vocab_size, np.arange(self.block_length)
        self._temperature_S = np.zeros(slots + 1)  # each row's setting
        self._is_given_SW = np.zeros((slots + 1, width), bool)
        self._canvas_SL, self._argmax_SL = np.zeros((2, slots + 1, self.block_length), np.int64)
        self._is_kept_SL = np.zeros_like(self._canvas_SL, bool)

    def admit(
        self, slots: Ints, start: Ints, steps_per_block: Ints, key: Ints, masked: NDArray, leader: Ints
    ) -> None:
        """Rows differ in their noise from the first step, so none follows another."""
        super().admit(slots, start, steps_per_block, key, masked, slots)

    def seat(self, slots: Ints, tokens_BW: Ints, temperatures: Sequence[float]) -> None:
        """Note the given tokens and the temperature of rows that have been admitted."""
        self._is_given_SW[slots, : tokens_BW.shape[1]] = tokens_BW != NO_MASK
        self._temperature_S[slots] = temperatures

    def plan_canvases(self, padded: bool, text_SW: Ints) -> tuple[CanvasPlan[Ints], Longest]:
        """The next step, given each row's text so far. It also draws the step's noise."""
        plan, longest = self.plan(padded)
        slots, size, spare = self.left_S.nonzero()[0], self.block_length, len(self.slot_S) - 1
        cells, _, is_given_BL = self._positions(slots)
        noise_BL = uniform_tokens(self._step_keys()[slots], size, self._vocab_size)
        drawn_BL = np.where(self._is_kept_SL[slots], self._canvas_SL[slots], noise_BL)
        self._canvas_SL[slots] = np.where(is_given_BL, text_SW[cells], drawn_BL)
        is_given_SL = np.zeros_like(self._is_kept_SL)
        is_given_SL[slots] = is_given_BL

        slot_T, first_S = plan.cells_T // self.width, self.block_start()
        column_T = plan.positions_T - first_S[slot_T]
        on_canvas_T, place_T = (column_T >= 0) & (slot_T != spare), slot_T * size + column_T.clip(min=0)
        text_T = text_SW.take(plan.cells_T, mode="clip") * (slot_T != spare)
        slot_R, column_R = np.divmod(plan.rank_R, size)
        goes_on = (self.step_S + 1 < self.steps_per_block_S)[slots].any()
        canvases = CanvasPlan(
            ids_T=np.where(on_canvas_T, self._canvas_SL.take(place_T), text_T),
            positions_T=plan.positions_T,
            store_T=plan.store_T,
            key_bounds=plan.key_bounds,
            canvas_from_T=np.where(on_canvas_T, first_S[slot_T], -1),
            signal_T=np.where(on_canvas_T & (self.step_S[slot_T] > 0), place_T, self._canvas_SL.size),
            read_R=plan.base_R + column_R,
            place_R=plan.rank_R,
            key_R=plan.key_N + column_R,
            temperature_R=self._temperatures()[slot_R].view(np.int64),
            is_given_R=is_given_SL.take(plan.rank_R if goes_on else plan.rank_R[:0]).astype(np.int64),
        )
        return canvases, longest

    def settle(self, tokens_SL2: Ints, figures_SL2: NDArray) -> Redrawn:
        """Take in the planned step's predictions, and go on to the next step or canvas."""
        slots, config = self.left_S.nonzero()[0], self.config
        drawn_BL, argmax_BL = tokens_SL2[slots].transpose(2, 0, 1)
        logprobs_BL, entropy_BL = figures_SL2[slots].transpose(2, 0, 1)
        _, is_open_BL, is_given_BL = self._positions(slots)
        entropy_BL, step_B = np.where(is_open_BL, entropy_BL, 0), self.step_S[slots]
        is_stable_B = (step_B > 0) & ((argmax_BL == self._argmax_SL[slots]) | ~is_open_BL).all(1)
        is_sure_B = entropy_BL.sum(1) < config.stop_entropy * (is_open_BL | is_given_BL).sum(1)
        stops_B = (is_stable_B & is_sure_B) | (step_B + 1 == self.steps_per_block_S[slots])
        ends_drawn_B1 = (stops_B & (self._temperature_S[slots] > 0))[:, None]
        goes_on_BL = is_open_BL & within_bound(entropy_BL, config.entropy_bound) & ~stops_B[:, None]
        redrawn = Redrawn(
            slot_B=slots,
            step_B=self.step_number()[slots],
            first_B=self.block_start()[slots],
            temperature_B=self._temperatures()[slots],
            lot_B=np.where(stops_B, -1, mix(self._step_keys()[slots], _LOT_STREAM)),
            before_BL=self._canvas_SL[slots],
            is_open_BL=is_open_BL,
            tokens_BL=np.where(ends_drawn_B1, drawn_BL, argmax_BL),
            drawn_BL=drawn_BL,
            is_kept_BL=goes_on_BL | (ends_drawn_B1 & is_open_BL),
            logprobs_BL=logprobs_BL,
            entropy_BL=entropy_BL,
            stops_B=stops_B,
        )
        self._canvas_SL[slots], self._argmax_SL[slots] = drawn_BL, argmax_BL
        self._is_kept_SL[slots] = goes_on_BL
        left_S = self.left_S.copy()
        left_S[slots[stops_B]] = 0
        self.advance(left_S)
        return redrawn

    def _open_next_block(self, slots: Ints) -> None:
        super()._open_next_block(slots)
        self._is_kept_SL[slots] = False

    def _draws(self) -> tuple[Ints, Ints | int]:
        return self.block_length * (self.left_S > 0), 0

    def _positions(self, slots: Ints) -> tuple[tuple[Ints, Ints], Flags, Flags]:
        """The cells of these rows' canvases, which of them are open, and which are given.

        Any others lie past the reply's length. They stay noise, since a draw there could not be scored.
        """
        cells = slots[:, None], self.block_start()[slots, None] + self._column_L
        return cells, self._was_mask_SW[cells], self._is_given_SW[cells]

    def _step_keys(self) -> Ints:
        return mix(self.key_S, self.step_number())

    def _temperatures(self) -> NDArray:
        """Each slot's temperature in this step. The last step stops one short of the schedule's end."""
        first, last = self.config.temperature_schedule
        scheduled_S = first + (last - first) * self.step_S * (self.left_S > 0) / self.steps_per_block_S
        scaled_S = scheduled_S * np.where(self._temperature_S > 0, self._temperature_S, 1)
        return scaled_S.clip(*_TEMPERATURE_RANGE)


def uniform_tokens(key_B: Ints, length: int, vocab_size: int) -> Ints:
    """Random tokens [B, L], which are independent of the draws that have the same keys."""
    return mix(mix(key_B, _NOISE_STREAM)[:, None], np.arange(length)) % vocab_size


def within_bound(entropy_BL: NDArray, bound: float) -> Flags:
    """The positions at which the entropies below theirs sum to at most `bound`. Ties go to the left."""
    order_BL = entropy_BL.argsort(axis=1, kind="stable")
    sorted_BL, is_within_BL = np.take_along_axis(entropy_BL, order_BL, 1), np.empty_like(order_BL, bool)
    np.put_along_axis(is_within_BL, order_BL, sorted_BL.cumsum(1) - sorted_BL <= bound, 1)
    return is_within_BL
