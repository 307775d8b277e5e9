"""The states of a sampler that rewrites tokens, from its record of them.

A position scores the sum of the log-probabilities of all the draws that were written there, each in the state
that it was drawn in. That leaves out the chance that the other draws were not kept, such as those that would
have edited a token.
Shapes as in likelihood.py, with K recorded steps of a turn, B block length and X positions of its blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from canvasanneal.rl.contexts import Contexts
from canvasanneal.rl.likelihood import IGNORED, States, View
from canvasanneal.writes import Writes


class _Turn(NamedTuple):
    """A turn's states. Each holds the same step of every block, since no block's state affects another's."""

    canvas_SX: np.ndarray
    targets_SL: np.ndarray
    logprobs_SL: np.ndarray
    temperature_SL: np.ndarray
    signals: list[dict[int, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Replay(View):
    """A view of recorded states. Its `targets_GN` only mark the positions whose draws are scored."""

    turns: Mapping[int, _Turn]

    @cached_property
    def states(self) -> States:
        scored_TL = self.contexts.by_turn(self.scored_GN)
        turn_S, canvases, targets, temperatures, signals = [], [], [], [], []
        for number, turn in self.turns.items():
            targets_SL = np.where(scored_TL[number], turn.targets_SL, IGNORED)
            for state in np.flatnonzero((targets_SL != IGNORED).any(axis=1)):
                turn_S.append(number)
                canvases.append(turn.canvas_SX[state])
                targets.append(targets_SL[state])
                temperatures.append(turn.temperature_SL[state])
                signals.append(turn.signals[state])
        shape = len(turn_S), scored_TL.shape[1]
        targets_SL, temperature_SL = np.array(targets, np.int64), np.array(temperatures, np.float32)
        return States(
            np.array(turn_S, np.int64),
            canvases,
            targets_SL.reshape(shape),
            temperature_SL.reshape(shape),
            signals,
        )

    def content(self) -> bytes:
        states = self.states
        signals = np.array([signal.data_ptr() for each in states.signals for signal in each.values()])
        arrays = states.turn_S, *states.canvas_SL, states.targets_SL, states.temperature_SL, signals
        return super().content() + b"".join(x.tobytes() for x in arrays)


def replay(
    contexts: Contexts,
    clean_GN: np.ndarray,
    wanted_GN: np.ndarray,
    writes: Mapping[int, Writes],
    steps_GS: np.ndarray | None = None,
) -> Replay:
    """The view of each turn's writes at the `wanted` positions: in all steps, or in these of each block."""
    clean_TL, turns = contexts.by_turn(clean_GN), {}
    steps_GS = recorded_steps(contexts, writes) if steps_GS is None else steps_GS
    for number, own in writes.items():
        if (chosen_K := steps_GS[number // contexts.length_GT.shape[1], _number_steps(own)]).any():
            turns[number] = _lay_out(own, chosen_K, len(contexts[number]), clean_TL[number])
    written_TL, sampled_TL = np.zeros(clean_TL.shape, bool), np.zeros(clean_TL.shape, np.float32)
    for number, turn in turns.items():
        written_TL[number], sampled_TL[number] = (
            (turn.targets_SL != IGNORED).any(axis=0),
            turn.logprobs_SL.sum(axis=0),
        )
    return Replay(
        contexts,
        clean_GN,
        np.where(written_TL.reshape(clean_GN.shape) & wanted_GN, clean_GN, IGNORED),
        clean_GN,
        in_own_state_GN=True,
        sampled_GN=sampled_TL.reshape(clean_GN.shape),
        turns=turns,
    )


def recorded_steps(contexts: Contexts, writes: Mapping[int, Writes]) -> np.ndarray:
    """Which steps [G, S] any block of each row has on record, given the records by turn."""
    count_GT = np.zeros_like(contexts.length_GT)
    for number, own in writes.items():
        count_GT.flat[number] = _number_steps(own).max(initial=-1) + 1
    return np.arange(count_GT.max()) < count_GT.max(axis=1, keepdims=True)


def _number_steps(writes: Writes) -> np.ndarray:
    """The number [K] of each recorded step within its block, from 0."""
    start_K = writes.start_K.numpy()
    return np.arange(len(start_K)) - np.searchsorted(start_K, start_K)


def _lay_out(writes: Writes, chosen_K: np.ndarray, context: int, clean_L: np.ndarray) -> _Turn:
    position_KB, length = writes.positions_KL.numpy()[chosen_K], len(clean_L)
    _, state_K = np.unique(_number_steps(writes)[chosen_K], return_inverse=True)
    # The first block may begin in the context, and the last may end beyond the canvas.
    before, beyond = max(0, -position_KB.min()), max(0, position_KB.max() + 1 - length)

    def spread(values: Tensor, elsewhere_L: np.ndarray) -> np.ndarray:
        values_SX = np.tile(np.pad(elsewhere_L, (before, beyond)), (state_K.max() + 1, 1))
        values_SX[state_K[:, None], before + position_KB] = values.numpy()[chosen_K]
        return values_SX[:, before:]

    signals: list[dict[int, Tensor]] = [{} for _ in range(state_K.max() + 1)]
    if writes.signal_KLD is not None:
        for step, state in zip(np.flatnonzero(chosen_K).tolist(), state_K, strict=True):
            signals[state][context + int(writes.start_K[step])] = writes.signal_KLD[step]
    return _Turn(
        spread(writes.before_KL, clean_L),
        spread(writes.tokens_KL, np.full(length, IGNORED))[:, :length],
        spread(writes.logprobs_KL, np.zeros(length, np.float32))[:, :length],
        spread(writes.temperature_K[:, None], np.ones(length, np.float32))[:, :length],
        signals,
    )
