"""Uncertainty of a score over test items."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from canvasanneal.errors import require

ItemScores = Sequence[float] | np.ndarray

_RESAMPLES = 10_000
_Z = 1.959964  # the normal distribution's 97.5th percentile


@dataclass(frozen=True)
class PairedDifference:
    """One model against a baseline, on the same items."""

    difference: float
    interval: tuple[float, float]
    wins: int
    """Items on which the model scored above the baseline."""
    losses: int
    p_value: float
    """The p-value of the two-sided exact sign test, which for right-or-wrong scores is McNemar's."""


def wilson_interval(accuracy: ArrayLike, examples: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The 95% Wilson interval. For scores between 0 and 1, which vary less than verdicts, it errs wide."""
    share, pull = np.asarray(accuracy, dtype=np.float64), _Z**2 / np.asarray(examples, dtype=np.float64)
    margin = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + side) / (1 + pull) for side in (-margin, margin))
    return np.where(share == 0, 0.0, low), np.where(share == 1, 1.0, high)  # exactly, whatever the rounding


def stratified_interval(strata: Sequence[ItemScores]) -> tuple[float, float]:
    """The interval of an unweighted mean of accuracies: their Wilson margins, added in quadrature."""
    means = np.array([np.mean(scores) for scores in strata])
    lows, highs = wilson_interval(means, list(map(len, strata)))
    below, above = (np.linalg.norm(ends - means) / len(strata) for ends in (lows, highs))
    return float(means.mean() - below), float(means.mean() + above)


def bootstrap_interval(scores: ItemScores) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean, resampling items."""
    values, counts = np.unique(np.asarray(scores, dtype=np.float64), return_counts=True)
    items = counts.sum()
    # Resampling items is a multinomial draw over their distinct values, which are few.
    means = np.random.default_rng(0).multinomial(items, counts / items, size=_RESAMPLES) @ values / items
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)


def paired_bootstrap(scores: ItemScores, baseline: ItemScores) -> PairedDifference:
    """The difference of two means, whose i-th scores are of one item and are resampled together."""
    from scipy.stats import binomtest  # slow to import, and only a comparison needs it

    require(len(scores) == len(baseline), f"cannot pair {len(scores)} scores with {len(baseline)}")
    gaps = np.asarray(scores, dtype=np.float64) - np.asarray(baseline, dtype=np.float64)
    wins, losses = int((gaps > 0).sum()), int((gaps < 0).sum())
    p_value = float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    return PairedDifference(float(gaps.mean()), bootstrap_interval(gaps), wins, losses, p_value)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
