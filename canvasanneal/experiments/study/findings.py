"""A study's findings, read from its run folders."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from canvasanneal.experiments.study.design import WARM_UP, Design
from canvasanneal.reporting.runs import Run

Trials = dict[str, dict[float, float]]
"""Each method's validation accuracy at each learning rate."""


@dataclass(frozen=True)
class LearningCurve:
    """One seed's held-out accuracy from a blank canvas, and what each point had cost since the warm-up."""

    accuracy: list[float]
    rollouts: list[int]
    seconds: list[float]
    examples: int


@dataclass(frozen=True)
class Findings:
    """One task's results, by method."""

    trials: Trials
    rates: dict[str, float]
    curves: dict[str, list[LearningCurve]]
    prefix: dict[str, list[dict[str, float]]]
    """Each seed's measurements, before and after the rival's training."""
    evaluations: dict[str, dict[str, list[dict[str, Any]]]] = field(default_factory=dict)
    """The results at each length, by evaluation and run, as in evaluation.json."""


def read_curve(design: Design, task: str, name: str, seed: int) -> LearningCurve:
    run, after = Run.read(design.run_folder(task, name, seed)), design.methods[name].after
    earlier = LearningCurve([], [0], [0.0], 0) if after == WARM_UP else read_curve(design, task, after, seed)
    before, end = run.summary["eval_before"], run.summary["eval_after"]["accuracy"]
    accuracy = np.array([*run.metrics.column("eval_accuracy")[:-1], end], dtype=float)
    evaluated = np.isfinite(accuracy)
    rollouts = np.nan_to_num(run.metrics.column("rollouts")).astype(int)  # SFT logs none
    return LearningCurve(
        [before["accuracy"], *accuracy[evaluated].tolist()],
        (earlier.rollouts[-1] + np.r_[0, rollouts[evaluated]]).tolist(),
        (earlier.seconds[-1] + np.r_[0, run.seconds().values[evaluated]]).tolist(),
        before["examples"],
    )
