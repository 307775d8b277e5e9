"""What objectives are made of.

Shapes: B groups, V views a group, G completions a group, N canvas positions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.rl.config import ObjectiveConfig

_MAX_EXPONENT = 20.0


class Maskable(NamedTuple):
    """The positions of a group that a view may mask."""

    open_GN: np.ndarray
    live_GN: np.ndarray
    """Those of them up to the end token."""
    block_N: np.ndarray
    """The number of the sampler's block that each position lies in."""
    commit_step_GN: np.ndarray
    """Each position's denoising step, as `rl.trajectory.number_steps` counts them; -1 for the teacher's."""


class Masking(NamedTuple):
    """One view of a group."""

    masked_GN: np.ndarray
    scored_GN: np.ndarray | None = None
    """Which of the masked positions are scored. By default all are."""
    rate: float = 1.0
    """The chance with which positions were masked, for objectives that weigh by it."""
    order_GN: np.ndarray | None = None
    """Integers. If given, a token is scored with the masked tokens of lower order filled in."""

    def scored(self) -> np.ndarray:
        return self.masked_GN if self.scored_GN is None else self.masked_GN & self.scored_GN


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Log-probabilities of a micro-batch under each view. They are 0 wherever nothing is scored.

    A group may span micro-batches. Its rows that lie in another are neither scored nor live in this one.
    """

    now_BVGN: Tensor
    old_BVGN: Tensor
    reference_BVGN: Tensor | None
    correction_BVGN: Tensor
    """The truncated ratio of the old policy to the sampler, where a view replays its state; elsewhere 1."""
    scored_BVGN: Tensor
    rate_BV: Tensor
    live_BGN: Tensor
    """The tokens that the loss covers: n_i for each completion."""
    advantages_BG: Tensor
    graded_BG: Tensor
    """False where a reward failed. That completion's advantage is 0."""
    total_rows: int
    """Completions in the whole batch. With these totals the loss is the same however the batch is split."""
    total_tokens: int


class Terms(NamedTuple):
    """A micro-batch's shares of the whole batch's means."""

    loss: Tensor
    kl: Tensor
    clip_fraction: Tensor


def mask_everything(group: Maskable, config: ObjectiveConfig, rng: np.random.Generator) -> list[Masking]:
    return [Masking(group.open_GN)]


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Scores, ObjectiveConfig], Tensor | Terms]
    """A micro-batch's share of the loss. A bare tensor gets Eq. 6's KL penalty, averaged over the views."""
    draw: Callable[[Maskable, ObjectiveConfig, np.random.Generator], list[Masking]] = mask_everything
    """The views of one group at one update, which the current, old and reference policies share."""
    has_ratio: bool = True
    """Whether `loss` reads the old policy's scores."""
    scores_past_end: bool = False
    replays: bool = False
    """Whether it scores as the sampler ran: at its temperature, showing the prompt and teacher's tokens."""
    skips_tied_groups: bool = False
    """Whether the loss has no gradient where all advantages are 0, so that such groups need not be run."""

    def terms(self, scores: Scores, config: ObjectiveConfig) -> Terms:
        if isinstance(loss := self.loss(scores, config), Terms):
            return loss
        require(isinstance(loss, Tensor) and loss.ndim == 0, "an objective's loss must be a scalar tensor")
        kl = nothing = torch.zeros_like(loss)
        if scores.reference_BVGN is not None:
            per_view = k3(scores.reference_BVGN - scores.now_BVGN) * even_weights(scores.scored_BVGN)
            kl = per_view.mean(dim=1).sum() / scores.total_rows
        return Terms(loss + config.kl_weight * kl, kl.detach(), nothing)


def choose(among_GN: np.ndarray, counts_G: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """That many of each row's marked positions, all subsets being equally likely."""
    ranks_GN = np.where(among_GN, rng.random(among_GN.shape), 2).argsort(axis=1).argsort(axis=1)
    return among_GN & (ranks_GN < counts_G[:, None])


def clipped_terms(
    log_ratio: Tensor, advantages: Tensor, penalty: Tensor | None, weights: Tensor, config: ObjectiveConfig
) -> Terms:
    """Weighted sums of β·penalty − min(ρA, clip(ρ)A)."""
    ratio = _bounded_exp(log_ratio)
    free, clipped = (
        ratio * advantages,
        ratio.clamp(1 - config.clip, 1 + (config.clip_high or config.clip)) * advantages,
    )
    surrogate = (torch.minimum(free, clipped) * weights).sum()
    kl = torch.zeros_like(surrogate) if penalty is None else (penalty * weights).sum()
    return Terms(config.kl_weight * kl - surrogate, kl.detach(), ((clipped < free) * weights).sum())


def k3(gap: Tensor) -> Tensor:
    """The KL estimate e^d − d − 1 at a sampled token, d = ℓ_ref − ℓ."""
    return _bounded_exp(gap) - 1 - gap


def even_weights(marked: Tensor) -> Tensor:
    """Weights that average over the marked positions of the last dimension; all 0 where there are none."""
    return marked / marked.sum(dim=-1, keepdim=True).clamp(min=1)


def row_weights(scores: Scores, config: ObjectiveConfig, published: str) -> Tensor:
    """[B, G]: each completion's share of the batch's mean, which is over "completions" or "tokens"."""
    if (config.average or published) == "tokens":
        return scores.live_BGN.sum(dim=2) / scores.total_tokens
    return torch.full_like(scores.advantages_BG, 1 / scores.total_rows)


def leave_one_out(scores: Scores) -> Tensor:
    """Each reward less the mean of the others in its group."""
    size_B1 = scores.graded_BG.sum(dim=1, keepdim=True)
    return scores.advantages_BG * size_B1 / (size_B1 - 1).clamp(min=1)


def _bounded_exp(exponent: Tensor) -> Tensor:
    """exp, continued along its tangent where it would soon overflow; a clamp would lose the gradient."""
    capped = exponent.clamp(max=_MAX_EXPONENT)
    return capped.exp() * (1 + (exponent - capped))
