"""How much of the teacher's trace a group starts from (Eq. 10 and 11)."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from canvasanneal.errors import require
from canvasanneal.settings.bounds import NOT_NEGATIVE, SHARE, SHARES, Checked, bound

_ENDS = bound("two positive numbers", lambda ends: len(ends) == 2 and all(0 < end < math.inf for end in ends))


@dataclass(frozen=True)
class Curriculum(Checked, section="curriculum"):
    """A mixture of blank canvases and canvases whose mask ratio grows as training goes on."""

    p_pure: float = field(default=0.75, metadata=SHARE)
    """Chance that a group starts from a blank canvas. 1 is diffu-GRPO."""
    alpha: tuple[float, float] = field(default=(1.0, 5.0), metadata=_ENDS)
    """The Beta distribution's α at the start and at the end of training."""
    beta: tuple[float, float] = field(default=(5.0, 1.0), metadata=_ENDS)
    """The Beta distribution's β at the start and at the end of training."""
    uniform: tuple[float, float] | None = field(default=None, metadata=SHARES)
    """Draw mask ratios evenly from this range, instead of from the Beta schedule."""
    masking: Literal["suffix", "random"] = "suffix"
    """Hide the end of the trace (Eq. 8), or each of its tokens independently."""
    reserve: int = field(default=0, metadata=NOT_NEGATIVE)
    """Positions at the canvas's end that a trace never fills, to leave room for the answer."""

    def mask_ratio(self, progress: float, rng: np.random.Generator) -> float:
        """One group's m at training progress ρ = k / K. A blank canvas is exactly 1."""
        require(0 <= progress <= 1, f"progress must be from 0 to 1, not {progress}")
        if rng.random() < self.p_pure:
            return 1.0
        if self.uniform:
            return float(rng.uniform(*self.uniform))
        alpha, beta = (start + (end - start) * progress for start, end in (self.alpha, self.beta))
        return float(rng.beta(alpha, beta))
