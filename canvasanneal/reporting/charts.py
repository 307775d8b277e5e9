"""Which panels a report has, from the methods of one task."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from canvasanneal.reporting import accuracy
from canvasanneal.reporting.methods import Method
from canvasanneal.reporting.plots import Curve, Curves, Panel, Times
from canvasanneal.reporting.runs import Run, Series, present
from canvasanneal.reporting.statistics import (
    FEW_SEEDS,
    Band,
    aligned,
    ema,
    interval_over_seeds,
    smoothed_band,
)
from canvasanneal.reporting.text import time_unit

Metric = Callable[[Run], Series]
Accuracy = Callable[[Run], Band]
_MAX_PARTS, _MAX_SETS = 9, 12


def charts(methods: Sequence[Method], threshold: float | None = None) -> dict[str, list[Panel]]:
    """The panels of each figure, without those for which nothing has been logged."""

    def smoothed(title: str, y_label: str, metric: Metric, percent: bool = False) -> Curves:
        curves = [_smoothed_curve(method, seeds) for method in methods if (seeds := method.series(metric))]
        return Curves(title, "Step", y_label, curves, percent)

    sets = accuracy.set_names([run for method in methods for run in method.runs])[:_MAX_SETS]
    names = dict.fromkeys(name for method in methods for run in method.runs for name in run.metrics.names)
    parts = [name for name in names if name.startswith(("reward/", "logged/"))][:_MAX_PARTS]
    seconds = [(method.label, method.seconds()) for method in methods]
    figures: dict[str, list[Panel]] = {
        "accuracy": [
            _held_out(methods),
            _accuracy_panel(methods, "Held out", accuracy.held_out, *_time(methods)),
            *_validation(methods),
        ],
        "accuracy-by-set": [_held_out(methods, name) for name in sets],
        "reward": _on_one_scale(
            threshold,
            smoothed("All groups", "Reward", _round("reward")),
            smoothed("Pure groups", "Reward", _round("reward_pure")),
            smoothed("Guided groups", "Reward", _round("reward_guided")),
        ),
        "reward-parts": [
            smoothed(part.partition("/")[2], part.partition("/")[0].title(), _round(part)) for part in parts
        ],
        "mask-ratio": [
            smoothed("All groups", "Mask ratio", _round("mask_ratio"), percent=True),
            smoothed("Guided groups", "Mask ratio", _guided_mask_ratio, percent=True),
            smoothed("Groups with a right answer", "Share", _round("solved_fraction"), percent=True),
            smoothed("Groups with tied rewards", "Share", _round("no_signal_fraction"), percent=True),
        ],
        "replies": [
            smoothed("Entropy", "Nats a token", _round("entropy")),
            smoothed("Spread of a group's rewards", "Standard deviation", _round("reward_std")),
            smoothed("Replies cut off", "Share", _round("cut_off_fraction"), percent=True),
        ],
        "episodes": [
            smoothed("Turns", "For each episode", _round("turns")),
            smoothed("Tool calls", "For each episode", _round("tool_calls")),
            smoothed("Failed calls", "For each episode", _round("failed_calls")),
            smoothed("Lost episodes", "In a round", _round("lost_episodes")),
        ],
        "time": [Times("Time of a run", [row for row in seconds if any(row[1].values())])],
        "speed": [
            smoothed("Sampling speed", "Canvas tokens a second", _round("tokens_per_second")),
            smoothed("Completion length", "Tokens", _round("completion_length")),
        ],
        "optimization": [
            smoothed("Loss", "", _update("loss")),
            smoothed("KL to the reference", "Nats a token", _update("kl")),
            smoothed("Gradient norm", "", _update("grad_norm")),
            smoothed("Clipped tokens", "Share", _update("clip_fraction"), percent=True),
            smoothed("Warm-up loss", "", lambda run: run.warmup.by_update("loss")),
        ],
    }
    filled = {name: list(filter(_has_data, panels)) for name, panels in figures.items()}
    return {name: panels for name, panels in filled.items() if panels}


def _has_data(panel: Panel) -> bool:
    return bool(panel.curves or panel.marks if isinstance(panel, Curves) else panel.rows)


def _smoothed_curve(method: Method, seeds: Sequence[Series]) -> Curve:
    steps, middle, low, high = smoothed_band(seeds)
    if 1 < len(seeds) <= FEW_SEEDS:
        lines = [(seed.steps, ema(seed.values)) for seed in seeds]
        return Curve(method.label, steps, middle, middle, middle, method.style, lines)
    return Curve(method.label, steps, middle, low, high, method.style)


def _on_one_scale(level: float | None, *panels: Curves) -> list[Panel]:
    curves = [curve for panel in panels for curve in panel.curves]
    edges = [np.ravel(y) for curve in curves for y in (curve.low, curve.high, *(y for _, y in curve.seeds))]
    y_range = (min(map(np.min, edges)), max(map(np.max, edges))) if edges else None
    return [replace(panel, y_range=y_range, level=level) for panel in panels]


def _round(name: str) -> Metric:
    return lambda run: run.metrics.by_round(name)


def _update(name: str) -> Metric:
    return lambda run: run.metrics.by_update(name)


def _guided_mask_ratio(run: Run) -> Series:
    """The guided groups' mask ratio. The logged mean counts a pure group, or a hinted second try, as 1."""
    shown, share = 1 - run.metrics.column("mask_ratio"), run.metrics.column("guided_fraction")
    return run.metrics.rounds(1 - shown / np.where((share > 0) & (shown > 0), share, np.nan))


def _held_out(methods: Sequence[Method], set_name: str | None = None) -> Curves:
    marks = [
        Curve(method.label, *band, method.style)
        for method in methods
        for band in map(partial(accuracy.evaluated, set_name=set_name), method.runs, method.evaluations)
        if len(band.steps)
    ]
    measure = partial(accuracy.held_out, set_name=set_name)
    x_label = "Step (◇ from evaluate)" if marks else "Step"
    return replace(_accuracy_panel(methods, set_name or "Held out", measure, x_label), marks=marks)


def _validation(methods: Sequence[Method]) -> list[Curves]:
    """Panels of validation accuracy: against rollouts (steps, if a method samples none) and against time."""
    validated = [method for method in methods if method.series(_update("validation_accuracy"))]
    all_sample = all(method.series(_update("rollouts")) for method in validated)
    costs = [("Rollouts", _update("rollouts")) if all_sample else ("Step", None), _time(methods)]
    return [_accuracy_panel(validated, "Validation", accuracy.validation, *cost) for cost in costs]


def _time(methods: Sequence[Method]) -> tuple[str, Metric | None]:
    unit, size = time_unit(max(run.seconds().values.max(initial=0) for m in methods for run in m.runs))
    return f"Training time ({unit})", lambda run: present(run.metrics.steps, run.seconds().values / size)


def _accuracy_panel(
    methods: Sequence[Method], title: str, measure: Accuracy, x_label: str, cost: Metric | None = None
) -> Curves:
    curves = [
        _accuracy_curve(method, bands, cost)
        for method in methods
        if (bands := [band for band in map(measure, method.runs) if len(band.steps)])
        and (cost is None or method.series(cost))
    ]
    return Curves(title, x_label, "Accuracy", curves, percent=True)


def _accuracy_curve(method: Method, bands: Sequence[Band], cost: Metric | None) -> Curve:
    """A method's accuracy against its mean run's cost so far, or else against the step."""

    def x(steps: np.ndarray) -> np.ndarray:
        if cost is None:
            return steps
        cost_steps, costs = aligned(method.series(cost))
        spent = np.interp(steps, np.r_[0, cost_steps], np.r_[0, np.nanmean(costs, axis=0)])
        return np.maximum.accumulate(spent)

    (steps, values), (_, lows), (_, highs) = (
        aligned([Series(band.steps, band[part]) for band in bands]) for part in (1, 2, 3)
    )
    seeds = [(x(band.steps), band.middle) for band in bands] if 1 < len(bands) <= FEW_SEEDS else []
    return Curve(method.label, x(steps), *interval_over_seeds(values, lows, highs), method.style, seeds)
