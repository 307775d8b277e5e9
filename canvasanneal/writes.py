"""What a sampler wrote in each step, where the final tokens no longer give the earlier states.

Shapes: K recorded steps, L block length, N canvas positions, D hidden.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canvasanneal.ops.logprobs import IGNORED

_REMEMBERED_ROWS = 1 << 16
_rewritten: OrderedDict[int, None] = OrderedDict()  # hashes of rows, the oldest first


@dataclass(frozen=True, kw_only=True)
class Writes:
    """The steps of one completion that wrote a draw, in order, on the CPU."""

    step_K: Tensor
    """Each step's number, as `commit_step` counts."""
    start_K: Tensor
    """The canvas position at which its block begins, which is negative if that is within the prompt."""
    before_KL: Tensor
    """The whole block, as the step saw it."""
    tokens_KL: Tensor
    """The draws that it wrote; -100 elsewhere."""
    logprobs_KL: Tensor
    """Their log-probabilities at the step's temperature; 0 elsewhere."""
    temperature_K: Tensor
    """1 for a greedy step, whose log-probabilities are untempered."""
    signal_KLD: Tensor | None = None
    """The self-conditioning signal that the step was given, if the model takes one."""

    @property
    def positions_KL(self) -> Tensor:
        return self.start_K[:, None] + torch.arange(self.tokens_KL.shape[1])

    @property
    def rewrites(self) -> bool:
        """Whether any position was written twice."""
        written_E = self.positions_KL[self.tokens_KL != IGNORED]
        return len(written_E.unique()) < len(written_E)

    def drawn(self, length: int) -> Tensor:
        """Which entries [K, L] are draws on a canvas of that length. Its last block may reach further."""
        return (self.tokens_KL != IGNORED) & (self.positions_KL < length)

    def summed(self, length: int) -> Tensor:
        """The log-probability [N] of all the draws that were written at each position of the canvas."""
        drawn_KL = self.drawn(length)
        return self.logprobs_KL.new_zeros(length).index_add_(
            0, self.positions_KL[drawn_KL], self.logprobs_KL[drawn_KL]
        )


def stack_steps(steps: Sequence[Any], size: int) -> dict[str, Tensor]:
    """The fields of `Writes` that every sampler records alike, from its steps over blocks of that size."""

    def stacked(name: str, dtype: type = np.int64) -> Tensor:
        return torch.from_numpy(np.array([getattr(step, name) for step in steps], dtype))

    return {
        "step_K": stacked("number"),
        "start_K": stacked("start"),
        "before_KL": stacked("before_L").view(-1, size),
        "tokens_KL": stacked("tokens_L").view(-1, size),
        "logprobs_KL": stacked("logprobs_L", np.float32).view(-1, size),
    }


def note_row(prompt: Tensor, tokens_N: Tensor, commit_step_N: Tensor, writes: Writes | None) -> None:
    """Remember whether a sampled row had a token rewritten, which nothing in its tensors shows."""
    if writes and writes.rewrites:
        _rewritten[_row_hash(prompt, tokens_N, commit_step_N)] = None
        if len(_rewritten) > _REMEMBERED_ROWS:
            _rewritten.popitem(last=False)
    elif _rewritten:
        _rewritten.pop(_row_hash(prompt, tokens_N, commit_step_N), None)


def was_rewritten(prompt: Tensor, tokens_N: Tensor, commit_step_N: Tensor) -> bool:
    """Whether this process lately sampled that row, and rewrote a token of it."""
    return bool(_rewritten) and _row_hash(prompt, tokens_N, commit_step_N) in _rewritten


def _row_hash(*parts: Tensor) -> int:
    return hash(tuple(part.long().numpy(force=True).tobytes() for part in parts))
