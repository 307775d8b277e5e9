"""What every guidance is made of."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.rl.canvas import make_canvas
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.actor import Actor


class Guidance:
    """Override any of these. All ranks must agree, so draw from `start.rng` and remember only in `state`."""

    config: TrainConfig
    mask_id: int
    state: dict[str, Any] = {}  # noqa: RUF012  # each run gets a copy
    """JSON values that checkpoints keep. Its numbers are logged with each round."""

    def mask_ratio(self, start: Start) -> float:
        """The share of the trace to hide. 1 is a blank canvas."""
        return 1.0

    def mask_ratios(self, policy: Policy, starts: list[Start]) -> list[float]:
        """For a guidance that asks the policy, or weighs the round's groups against each other."""
        return [self.mask_ratio(start) for start in starts]

    def canvas(self, start: Start, mask_ratio: float) -> Tensor:
        scatter = start.rng if self.config.curriculum.masking == "random" else None
        return make_canvas(start.trace, len(start.canvas_N), mask_ratio, self.mask_id, scatter=scatter)

    def revise(self, policy: Policy, actor: Actor, rollouts: Rollouts) -> Rollouts:
        """May replace completions of this rank's groups, before they are scored."""
        return rollouts

    def observe(self, rollouts: Rollouts) -> None:
        """Learn from how the whole round went."""

    def write(self, start: Start, mask_ratio: float) -> Start:
        mask_ratio = float(mask_ratio) if len(start.trace) else 1.0
        return replace(start, mask_ratio=mask_ratio, canvas_N=self.canvas(start, mask_ratio))
