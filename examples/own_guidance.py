"""A staircase: hide a tenth more of the trace whenever most of a round was right.

canvasanneal train --guidance.name own_guidance.py:GUIDANCE
"""

from typing import Any

import canvasanneal as ca


class Staircase(ca.Guidance):
    def __init__(self) -> None:
        self.state = {"stair": 0.3}  # logged with each round, and restored on resuming

    def mask_ratio(self, start: Any) -> float:
        return 1.0 if start.rng.random() < 0.5 else self.state["stair"]

    def observe(self, rollouts: Any) -> None:
        if rollouts.correct_BG.float().mean() > 0.5:
            self.state["stair"] = min(1.0, self.state["stair"] + 0.1)


GUIDANCE = Staircase()
