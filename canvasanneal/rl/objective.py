"""What an objective is given, and what it returns.

Shapes: B groups, V views a group, G completions a group, N canvas positions of all a completion's turns.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.rl.rollouts import Rollouts

Config: TypeAlias = Any
"""The `objective.*` settings: an `ObjectiveConfig` that also has the objective's own options."""
Loss: TypeAlias = Tensor | tuple[Tensor, Mapping[str, Tensor | float]]
"""A micro-batch's share of the loss, alone or with its shares of some metrics. Shares are summed."""


class Maskable(NamedTuple):
    """The positions of a group that a view may mask."""

    open_GN: np.ndarray
    live_GN: np.ndarray
    """The open positions up to the end token."""
    block_GN: np.ndarray
    """The number of the sampler's block that each position lies in, counted on through the turns."""
    commit_step_GN: np.ndarray
    """Each position's denoising step, as `rl.trajectory.number_steps` counts them; -1 for the teacher's."""
    steps_GS: np.ndarray | None = None
    """If the sampler rewrites tokens: which steps each row has on record, numbered within their blocks."""

    @property
    def block_N(self) -> np.ndarray:
        """The blocks of a group whose rows have the same ones."""
        require(
            (self.block_GN == self.block_GN[0]).all(),
            "the objective reads group.block_N, but a block model's blocks differ between episodes whose "
            "contexts differ in length: read group.block_GN",
        )
        return self.block_GN[0]


class Masking(NamedTuple):
    """One view of a group."""

    masked_GN: np.ndarray
    scored_GN: np.ndarray | None = None
    """Which of the masked positions are scored. By default all are."""
    rate: float = 1.0
    """The chance with which positions were masked, for objectives that weigh by it."""
    order_GN: np.ndarray | None = None
    """Integers. If given, a token is scored with the masked tokens of lower order filled in. If the
    sampler rewrites tokens, an objective that replays gets the recorded states instead."""
    steps_GS: np.ndarray | None = None
    """Which of the group's recorded steps an objective that replays scores. With an order, by default all."""

    def scored(self) -> np.ndarray:
        return self.masked_GN if self.scored_GN is None else self.masked_GN & self.scored_GN

    def follows_steps(self) -> bool:
        return self.order_GN is not None or self.steps_GS is not None


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Log-probabilities of a micro-batch under each view. They are 0 wherever nothing is scored.

    A group may span micro-batches. Its rows that lie in another are neither scored nor live in this one.
    """

    now_BVGN: Tensor
    old_BVGN: Tensor
    reference_BVGN: Any
    """The reference's log-probabilities, or None without a KL penalty."""
    correction_BVGN: Tensor
    """Truncated importance sampling weights, old policy over sampler, where a view replays; elsewhere 1."""
    scored_BVGN: Tensor
    rate_BV: Tensor
    live_BGN: Tensor
    """The tokens that the loss covers: n_i for each completion."""
    commit_step_BGN: Tensor
    advantages_BGN: Tensor
    advantages_BG: Tensor
    rewards_BG: Tensor
    graded_BG: Tensor
    """False where a reward failed. That completion's reward and advantages are 0."""
    total_rows: int
    """Completions in the whole batch. With these totals the loss is the same however the batch is split."""
    total_tokens: int


def mask_everything(group: Maskable, config: Config, rng: np.random.Generator) -> list[Masking]:
    return [Masking(group.open_GN)]


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Scores, Config], Loss]
    """The loss without the KL penalty, which the learner adds."""
    draw: Callable[[Maskable, Config, np.random.Generator], list[Masking]] = mask_everything
    """The views of one group at one update, which the current, old and reference policies share."""
    has_ratio: bool = True
    """Whether `loss` reads the old policy's scores."""
    scores_past_end: bool = False
    replays: bool = False
    """Whether it scores as the sampler ran: at its temperature, showing the prompt and teacher's tokens."""
    _: KW_ONLY
    advantages: Callable[[Rollouts, Config], Tensor] | None = None
    """A round's advantages by completion [B, G] or by token [B, G, N]. By default Eq. 4."""
    options: type | None = None
    """A dataclass, whose fields become settings under `objective`."""
    kl: Callable[[Scores, Config], Tensor] | None = None
    """A micro-batch's share of the KL divergence from the reference. By default Eq. 6's, over the views."""
    skips_tied_groups: bool = False
    """Whether the loss has no gradient where all advantages are 0, so that such groups need not be run."""
