"""What objectives are made of.

Shapes: B groups, V views a group, G completions a group, N canvas positions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from canvasanneal.rl.config import ObjectiveConfig

_MAX_EXPONENT = 20.0


class Maskable(NamedTuple):
    """The positions of a group that a view may mask."""

    open_GN: np.ndarray
    live_GN: np.ndarray
    """Those of them up to the end token."""
    block_N: np.ndarray
    """The number of the sampler's block that each position lies in."""


class Masking(NamedTuple):
    masked_GN: np.ndarray
    rate: float = 1.0


class Scores(NamedTuple):
    """Log-probabilities of a micro-batch under each view. They are 0 wherever nothing is scored."""

    now_BVGN: Tensor
    old_BVGN: Tensor
    reference_BVGN: Tensor | None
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


@dataclass(frozen=True)
class Objective:
    draw: Callable[[Maskable, ObjectiveConfig, np.random.Generator], list[Masking]]
    """The views of one group at one update, which the current, old and reference policies share."""
    loss: Callable[[Scores, ObjectiveConfig], Terms]
    has_ratio: bool = True
    """Whether `loss` reads the old policy's scores."""
    scores_past_end: bool = False


def mask_everything(group: Maskable, config: ObjectiveConfig, rng: np.random.Generator) -> list[Masking]:
    return [Masking(group.open_GN)]


def choose(among_GN: np.ndarray, counts_G: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """That many of each row's marked positions, all subsets being equally likely."""
    ranks_GN = np.where(among_GN, rng.random(among_GN.shape), 2).argsort(axis=1).argsort(axis=1)
    return among_GN & (ranks_GN < counts_G[:, None])


def clipped_terms(
    log_ratio: Tensor, advantages: Tensor, penalty: Tensor | None, weights: Tensor, config: ObjectiveConfig
) -> Terms:
    """Weighted sums of β·penalty − min(ρA, clip(ρ)A)."""
    ratio = _bounded_exp(log_ratio)
    free, clipped = ratio * advantages, ratio.clamp(1 - config.clip, 1 + config.clip) * advantages
    surrogate = (torch.minimum(free, clipped) * weights).sum()
    kl = torch.zeros_like(surrogate) if penalty is None else (penalty * weights).sum()
    return Terms(config.kl_weight * kl - surrogate, kl.detach(), ((clipped < free) * weights).sum())


def unclipped_terms(loss: Tensor, scores: Scores, config: ObjectiveConfig) -> Terms:
    """For objectives published without a KL penalty: β > 0 adds that of Eq. 6, averaged over the views."""
    kl = nothing = torch.zeros_like(loss)
    if scores.reference_BVGN is not None:
        per_view = k3(scores.reference_BVGN - scores.now_BVGN) * even_weights(scores.scored_BVGN)
        kl = per_view.mean(dim=1).sum() / scores.total_rows
    return Terms(loss + config.kl_weight * kl, kl.detach(), nothing)


def k3(gap: Tensor) -> Tensor:
    """The KL estimate e^d − d − 1 at a sampled token, d = ℓ_ref − ℓ."""
    return _bounded_exp(gap) - 1 - gap


def even_weights(marked: Tensor) -> Tensor:
    """Weights that average over the marked positions of the last dimension; all 0 where there are none."""
    return marked / marked.sum(dim=-1, keepdim=True).clamp(min=1)


def leave_one_out(scores: Scores) -> Tensor:
    """Each reward less the mean of the others in its group."""
    size_B1 = scores.graded_BG.sum(dim=1, keepdim=True)
    return scores.advantages_BG * size_B1 / (size_B1 - 1).clamp(min=1)


def _bounded_exp(exponent: Tensor) -> Tensor:
    """exp, continued along its tangent where it would soon overflow; a clamp would lose the gradient."""
    capped = exponent.clamp(max=_MAX_EXPONENT)
    return capped.exp() * (1 + (exponent - capped))
