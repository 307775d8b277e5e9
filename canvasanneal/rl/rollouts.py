"""The one record of a round, from the sampler to the checkpoint.

Shapes: B groups, G completions a group, N canvas positions, U updates a round, V views an update.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from canvasanneal.tasks.base import Example
from canvasanneal.tasks.rewards.grading import Grade

_NOT_YET = torch.empty(0)


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where a group starts. Every rank works out the same ones."""

    example: Example
    prompt: Tensor
    opening: str = ""
    """The start of the reply, where the prompt holds it."""
    trace: Tensor
    """The teacher's tokens, cut to the canvas less `curriculum.reserve`. Empty if there are none."""
    canvas_N: Tensor
    """Blank, until the guidance has written it."""
    mask_ratio: float = 1.0
    round: int
    """Counted from 0."""
    slot: int
    """The group's place in its round."""
    key: int
    """Keys the sampler's noise."""
    progress: float
    """ρ = k / K at the round's first update."""
    rng: np.random.Generator
    """The group's own draws, which are the same on every rank and after a restart."""


@dataclass(frozen=True, kw_only=True)
class Rollouts:
    """Each step of Algorithm 1 fills in further fields. Its tensors, on the CPU, are checkpointed."""

    starts: list[Start]
    tokens_BGN: Tensor
    commit_step_BGN: Tensor
    """The denoising step that filled each position; -1 where the teacher wrote."""
    logprobs_BGN: Tensor
    """The sampler's own."""
    live_BGN: Tensor
    """Up to and including the first end token."""
    counted_BGN: Tensor
    """False where the guidance or `objective.certainty` keeps a token out of the objective."""
    entropy_BGN: Tensor = _NOT_YET
    """Of the prediction that each token was drawn from. Only for the logs, and so not checkpointed."""
    grading: Future[list[Grade]] | None = None
    """Rewards that are being worked out, beside the next forward passes."""
    grades: list[list[Grade]] = field(default_factory=list)
    dropped: list[list[tuple[bool, Grade]]] = field(default_factory=list)
    """Each group's completions that the guidance did not keep: whether it had help, and its grade."""
    rewards_BG: Tensor = _NOT_YET
    """NaN where a reward failed."""
    verdicts_BG: Tensor = _NOT_YET
    """1 where a completion is right, 0 where it is wrong, and NaN where the task did not say."""
    advantages_BG: Tensor = _NOT_YET
    old_BUVGN: Tensor = _NOT_YET
    """Scores under the rollout policy for every update but the first, whose own scores those are."""
    reference_BUVGN: Tensor = _NOT_YET
    """Empty where there is no KL penalty."""

    @property
    def teacher_BGN(self) -> Tensor:
        return self.commit_step_BGN < 0

    @property
    def correct_BG(self) -> Tensor:
        return self.verdicts_BG == 1

    @property
    def fills_canvas_B(self) -> Tensor:
        """Where the teacher left a group no position to answer in."""
        return self.teacher_BGN.flatten(1).all(dim=1)

    def graded(self) -> Self:
        """Waits for the rewards."""
        if self.grading is None:
            return self
        flat, size = self.grading.result(), self.tokens_BGN.shape[1]
        return self.with_grades([flat[first : first + size] for first in range(0, len(flat), size)])

    def with_grades(self, grades: list[list[Grade]]) -> Self:
        totals = [[math.nan if grade.error else grade.total for grade in group] for group in grades]
        verdicts = [[grade.correct if grade.judged else math.nan for grade in group] for group in grades]
        rewards_BG, verdicts_BG = (torch.tensor(x, dtype=torch.float64) for x in (totals, verdicts))
        return replace(self, grading=None, grades=grades, rewards_BG=rewards_BG, verdicts_BG=verdicts_BG)

    @classmethod
    def join(cls, parts: Sequence["Rollouts"]) -> Self:
        """The ranks' graded shares as one record, in the round's order."""
        parts = [part for part in parts if part.starts]
        order = np.argsort([start.slot for part in parts for start in part.starts])
        joined: dict[str, Any] = {}
        for name in ("starts", "grades", "dropped"):
            groups = [group for part in parts for group in getattr(part, name)]
            joined[name] = [groups[place] for place in order]
        for name in _TENSORS:
            whole = torch.cat([getattr(part, name) for part in parts])
            joined[name] = whole[order] if len(whole) else whole
        return cls(**joined)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((f"round/{name}", getattr(self, name)) for name in _STORED)

    @classmethod
    def restore(cls, starts: list[Start], stored: Callable[[str], Tensor]) -> Self:
        tensors: dict[str, Any] = {name: stored(f"round/{name}") for name in _STORED}
        return cls(starts=starts, **tensors)


_TENSORS = [each.name for each in fields(Rollouts) if each.type is Tensor]
_STORED = [name for name in _TENSORS if name != "entropy_BGN"]
