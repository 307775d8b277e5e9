"""A study's tables and figure."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean, stdev
from typing import Any

import numpy as np

from canvasanneal.evaluation.statistics import wilson_interval
from canvasanneal.experiments.study.design import Design
from canvasanneal.experiments.study.findings import Findings, LearningCurve
from canvasanneal.reporting import plots
from canvasanneal.reporting.statistics import accuracy_interval, student_quantile
from canvasanneal.storage import RERUN, write_text
from canvasanneal.terminal import markdown_table

_FORMAT = 1


def write_summary(design: Design, found: Mapping[str, Findings]) -> str:
    """Writes study.json, study.md and a figure for each task, and returns the tables."""
    tables = {}
    for task, findings in found.items():
        tables[task] = _accuracy_table(design, findings)
        tables |= {f"{task}: {name}": _evaluation_table(runs) for name, runs in findings.evaluations.items()}
    if design.rival:
        tables["The prefix under Eq. 9"] = _prefix_table(found)
    text = "\n\n".join(f"### {title}\n\n{table}" for title, table in tables.items()) + "\n"
    stored = {"version": _FORMAT, "tasks": {task: asdict(findings) for task, findings in found.items()}}
    write_text(design.folder / "study.json", json.dumps(stored) + "\n", RERUN)
    write_text(design.folder / "study.md", text, RERUN)
    for task, findings in found.items():
        panels = [_panel(design, task, findings, cost) for cost in ("rollouts", "seconds")]
        plots.save_figure(design.folder / f"{task}.png", panels)
    return text


def _accuracy_table(design: Design, findings: Findings) -> str:
    baseline_band = _band(findings.curves[design.baseline])
    goal, start = baseline_band[0][-1], [values[0] for values in baseline_band]
    to_reach = f"to reach {goal:.1%}"
    rows = [
        [
            "Method",
            "Rate",
            "Accuracy",
            "Difference",
            "From",
            f"Rollouts {to_reach}",
            f"Seconds {to_reach}",
            "Seconds in all",
        ],
        ["At the start", "", _estimate(*start), "", "", "", "", ""],
    ]
    for name, curves in findings.curves.items():
        band, rollouts, seconds = _band(curves), _mean(curves, "rollouts"), _mean(curves, "seconds")
        other = design.methods[name].variant_of or design.rival or design.baseline
        mine, theirs = (dict(zip(design.seeds_of(n), findings.curves[n], strict=True)) for n in (name, other))
        gaps = [mine[seed].accuracy[-1] - theirs[seed].accuracy[-1] for seed in mine if seed in theirs]
        first = next(iter(np.flatnonzero(band[0] >= goal)), None)
        rows.append(
            [
                design.methods[name].label,
                f"{findings.rates[name]:g}" if findings.rates else "",
                _estimate(*(values[-1] for values in band)),
                *(
                    ("", "")
                    if name == other or not gaps
                    else (_difference(gaps), design.methods[other].label)
                ),
                "never" if first is None else f"{rollouts[first]:,.0f}",
                "never" if first is None else f"{seconds[first]:.1f}",
                f"{seconds[-1]:.1f}",
            ]
        )
    return markdown_table(rows if findings.rates else [[row[0], *row[2:]] for row in rows])


def _evaluation_table(runs: Mapping[str, Sequence[dict[str, Any]]]) -> str:
    rows = [["Run", "Length", "Accuracy", "Gain over its start, paired by problem"]]
    for run, results in runs.items():
        for result in results:
            score, versus = result["accuracy"], result.get("versus")
            accuracy = "not graded" if score is None else _estimate(score, *result["interval"])
            gain = _estimate(versus["difference"], *versus["interval"]) if versus else ""
            rows.append([run, str(result["length"]), accuracy, gain])
    return markdown_table(rows)


def _prefix_table(found: Mapping[str, Findings]) -> str:
    rows = [
        [
            "Task",
            "Model",
            "Prefix's gradient",
            "If it did not cancel",
            "Log-probability, prefix hidden",
            "Prefix visible",
        ]
    ]
    for task, findings in found.items():
        for when, seeds in findings.prefix.items():
            mean = {key: fmean(seed[key] for seed in seeds) for key in seeds[0]}
            unit = mean["generated_gradient"] or math.nan
            gradients = (f"{mean[key] / unit:.3f}" for key in ("prefix_gradient", "uncancelled_gradient"))
            logprobs = (f"{mean[key]:.2f}" for key in ("logprob_hidden", "logprob_visible"))
            rows.append([task, f"{when} RL", *gradients, *logprobs])
    return markdown_table(rows)


def _panel(design: Design, task: str, findings: Findings, cost: str) -> plots.Curves:
    """A method that samples nothing is a level line against rollouts."""
    plotted = {name: curves for name, curves in findings.curves.items() if design.methods[name].plotted}
    most, lines = max(_mean(curves, cost)[-1] for curves in plotted.values()), []
    for name, curves in plotted.items():
        x, band = _mean(curves, cost), _band(curves)
        if x[-1] == 0:
            x, band = np.array([0, most]), [values[[-1, -1]] for values in band]
        mean, low, high = band
        lines.append(plots.Curve(design.methods[name].label, x, mean, low, high))
    return plots.Curves(task, cost.capitalize(), "Held-out accuracy", lines, percent=True)


def _band(curves: Sequence[LearningCurve]) -> list[np.ndarray]:
    accuracies = np.array([curve.accuracy for curve in curves])
    return list(accuracy_interval(accuracies, *wilson_interval(accuracies, curves[0].examples)))


def _mean(curves: Sequence[LearningCurve], field: str) -> np.ndarray:
    return np.mean([getattr(curve, field) for curve in curves], axis=0)


def _estimate(mean: float, low: float, high: float) -> str:
    return f"{100 * mean:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def _difference(gaps: Sequence[float]) -> str:
    """Student's interval over seeds, which are paired: they share a warm-up and a data order."""
    if len(gaps) == 1:
        return f"{100 * gaps[0]:+.1f}, one seed"
    margin = student_quantile(len(gaps) - 1) * stdev(gaps) / math.sqrt(len(gaps))
    verdict = "no clear difference" if abs(fmean(gaps)) <= margin else "win" if fmean(gaps) > 0 else "loss"
    return f"{100 * fmean(gaps):+.1f} ± {100 * margin:.1f}, {verdict}"
