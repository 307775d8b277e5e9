"""Smoothing, bands and intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from canvasanneal.reporting.runs import Series

EMA_WEIGHT = 0.85
FEW_SEEDS = 4
"""The most seeds shown one by one: their deviation says little, and Student's interval is vast."""


class Band(NamedTuple):
    steps: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def ema(values: np.ndarray) -> np.ndarray:
    """The bias-corrected exponential moving average, in which a point's weight shrinks by 0.85 a point."""
    smoothed, mean, weight = np.empty(len(values)), 0.0, 0.0
    for index, value in enumerate(values.tolist()):
        weight = EMA_WEIGHT * weight + 1
        smoothed[index] = mean = mean + (value - mean) / weight
    return smoothed


def smoothed_band(seeds: Sequence[Series]) -> Band:
    """The moving average ± a standard deviation: between seeds, or for one run, of the points averaged."""
    if len(seeds) == 1:
        steps, values = seeds[0]
        middle = ema(values)
        # Measured from the first point, so that a constant has no band, not one of rounding errors.
        deviation = np.sqrt(np.maximum(ema((values - values[0]) ** 2) - (middle - values[0]) ** 2, 0))
    else:
        steps, table = aligned([Series(steps, ema(values)) for steps, values in seeds])
        middle, deviation = mean_and_deviation(table)
    return Band(steps, middle, middle - deviation, middle + deviation)


def aligned(seeds: Sequence[Series]) -> tuple[np.ndarray, np.ndarray]:
    """Every step that a seed has, and a table [seeds, steps] that is NaN outside each seed's own range."""
    steps = np.unique(np.concatenate([seed.steps for seed in seeds]))
    return steps, np.stack([np.interp(steps, *seed, left=np.nan, right=np.nan) for seed in seeds])


def mean_and_deviation(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation over the first axis, without NaN. One value has a deviation of 0."""
    mean = np.nanmean(table, axis=0)
    freedom = np.maximum(np.isfinite(table).sum(axis=0) - 1, 1)
    return mean, np.sqrt(np.nansum((table - mean) ** 2, axis=0) / freedom)


def accuracy_interval(
    accuracies: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over seeds (the first axis) and its 95% interval.

    That is the wider of Student's interval over seeds and the seeds' own intervals over examples, averaged.
    Seeds share their examples, so seeds that agree say nothing about the luck of that draw.
    """
    mean, deviation = mean_and_deviation(accuracies)
    counts = np.isfinite(accuracies).sum(axis=0)
    margin = student_quantile(np.maximum(counts - 1, 1)) * deviation / np.sqrt(counts)
    low = np.minimum(mean - margin, np.nanmean(lows, axis=0))
    high = np.maximum(mean + margin, np.nanmean(highs, axis=0))
    return mean, low.clip(0, 1), high.clip(0, 1)


def interval_over_seeds(
    accuracies: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and `accuracy_interval` or, for few seeds, the span of their own intervals."""
    if len(accuracies) > FEW_SEEDS:
        return accuracy_interval(accuracies, lows, highs)
    return np.nanmean(accuracies, axis=0), np.nanmin(lows, axis=0), np.nanmax(highs, axis=0)


def student_quantile(freedom: int | np.ndarray) -> np.ndarray:
    """The 97.5th percentile of t."""
    return stdtrit(freedom, 0.975)
