"""How the teacher's traces reach a round's canvases."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.rl.canvas import make_canvas
from canvasanneal.rl.rollouts import Rollouts, Start

if TYPE_CHECKING:
    from canvasanneal.training.grpo.actor import Actor


class Guidance:
    """Override any of these. All ranks must agree, so draw from `start.rng` and remember only in `state`."""

    options: type | None = None
    """A dataclass, whose fields become settings under `guidance`."""
    state: dict[str, Any] = {}  # noqa: RUF012  # each run gets a copy
    """JSON values that checkpoints keep. Its numbers are logged with each round."""
    needs_mask = False
    """Whether it asks the policy about a masked canvas, which a model with uniform noise cannot answer."""
    config: Any
    """The run's settings, with the options in `config.guidance`."""
    mask_id: int
    actor: Actor

    def mask_ratio(self, start: Start) -> float:
        """The share of the trace to hide. 1 is a blank canvas."""
        return 1.0

    def mask_ratios(self, policy: Policy, starts: list[Start]) -> list[float]:
        """Every group's mask ratio, for a guidance that asks the policy or compares the groups."""
        return [self.mask_ratio(start) for start in starts]

    def canvas(self, start: Start, mask_ratio: float) -> Tensor:
        scatter = start.rng if self.config.curriculum.masking == "random" else None
        return make_canvas(start.trace, len(start.canvas_N), mask_ratio, self.mask_id, scatter=scatter)

    def revise(self, policy: Policy, rollouts: Rollouts) -> None:
        """May replace completions of the graded round, before it is learned from."""

    def observe(self, rollouts: Rollouts) -> None:
        """Learn from how the round went."""


def revises(guidance: Guidance) -> bool:
    """Whether it may replace completions, so that a group's rows can come from different canvases."""
    return type(guidance).revise is not Guidance.revise
