"""IGPO: a group that is all wrong tries again around hints, and successes replace up to half of it.

Hints are chunks of the trace, pinned around the gaps that the student fills.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from canvasanneal.methods import Guidance, Policy, Rollouts, Start, require

_MAX_STRETCH = 1.5
_COUNTED_SHARE = 0.2


@dataclass
class Options:
    hint_share: tuple[float, float] = (0.2, 0.6)
    """The range from which a retry draws the share of the trace that it is given."""
    hint_length: tuple[int, int] = (5, 10)
    """The fewest and most tokens in a chunk of the trace."""

    def __post_init__(self) -> None:
        share, length = self.hint_share, self.hint_length
        require(0 <= share[0] <= share[1] <= 1, f"guidance.hint_share must be a range in [0, 1], not {share}")
        require(1 <= length[0] <= length[1], f"guidance.hint_length must be a range from 1 up, not {length}")


class Inpainting(Guidance):
    options = Options
    needs_mask = True

    def revise(self, policy: Policy, rollouts: Rollouts) -> None:
        size, solved_B = self.config.group_size, rollouts.correct_BG.any(dim=1)
        failed = [start for start in rollouts.starts if len(start.trace) and not solved_B[start.slot]]
        hinted = [self._hinted(self.actor.retry(start, row)) for start in failed for row in range(size)]
        retries = self.actor.resample(policy, rollouts, hinted)
        right_BG = retries.correct_BG.view(len(failed), size)
        kept = (right_BG & (right_BG.cumsum(dim=1) <= size // 2)).flatten().nonzero()[:, 0].tolist()
        entropies = self.actor.entropies(policy, retries, [(retry, 0) for retry in kept])
        for retry, entropy_N in zip(kept, entropies, strict=True):
            place = hinted[retry].slot, int(right_BG[retry // size, : retry % size].sum())
            rollouts.put(place, retries, (retry, 0))
            rollouts.counted_BGN[place] = counted_tokens(retries.teacher_BGN[retry, 0], entropy_N)

    def _hinted(self, start: Start) -> Start:
        length, reserve, options = len(start.canvas_N), self.config.curriculum.reserve, self.config.guidance
        return replace(
            start, canvas_N=hint_canvas(start.trace, length, reserve, self.mask_id, options, start.rng)
        )


def hint_canvas(
    trace: Tensor, length: int, reserve: int, mask_id: int, options: Options, rng: np.random.Generator
) -> Tensor:
    """A random share of the trace's chunks, at least one, in order. The gaps grow as far as there is room."""
    canvas, trace = torch.full((length,), mask_id), trace[: length - reserve]
    if len(trace) == 0:
        return canvas
    ends = rng.integers(*options.hint_length, size=len(trace), endpoint=True).cumsum()
    chunks = trace.tensor_split(ends[ends < len(trace)].tolist())
    count = max(1, round(rng.uniform(*options.hint_share) * len(chunks)))
    pinned = set(rng.choice(len(chunks), count, replace=False).tolist())
    hinted = sum(len(chunks[index]) for index in pinned)
    stretch = rng.uniform(
        1, min(_MAX_STRETCH, max(1, (length - reserve - hinted) / max(1, len(trace) - hinted)))
    )
    start = 0
    for index, chunk in enumerate(chunks):
        if index in pinned:
            canvas[start : start + len(chunk)] = chunk
        start += len(chunk) if index in pinned else math.floor(stretch * len(chunk))
    return canvas


def counted_tokens(teacher_N: Tensor, entropy_N: Tensor) -> Tensor:
    """Every generated token, and the fifth of the hints about which the policy is least sure."""
    count = max(1, math.floor(_COUNTED_SHARE * int(teacher_N.sum())))
    order = entropy_N.masked_fill(~teacher_N, -math.inf).argsort(descending=True, stable=True)
    return (~teacher_N).index_fill(0, order[:count], True)


GUIDANCE = Inpainting()
