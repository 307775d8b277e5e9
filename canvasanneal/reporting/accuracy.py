"""A run's accuracies: those measured in training, and those that `evaluate` stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from canvasanneal.errors import InputError
from canvasanneal.evaluation.display import describe_decoding, named_scores
from canvasanneal.evaluation.statistics import wilson_interval
from canvasanneal.evaluation.store import RECORD, SETTINGS, EvaluationStore, Record
from canvasanneal.reporting.runs import JsonObject, Run
from canvasanneal.reporting.statistics import Band, interval_over_seeds
from canvasanneal.runs import upgrade
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.settings.files import as_stored, read_settings
from canvasanneal.settings.nested import flatten
from canvasanneal.settings.traits import ON_THE_CURVE, having
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.training.config import TrainConfig


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    seeds: Sequence[float] = ()
    """Each run's own value, where several were averaged."""


@dataclass(frozen=True)
class Evaluation:
    path: Path
    record: Record
    settings: JsonObject
    """The evaluation's settings, by dotted name."""

    @classmethod
    def read(cls, path: Path) -> "Evaluation":
        settings = read_settings(path / SETTINGS) if (path / SETTINGS).is_file() else {}
        return cls(path, EvaluationStore(path).record(), flatten(settings))

    @property
    def weights(self) -> Path:
        return Path(self.record.model.get("adapter") or self.record.model.get("path") or "")

    @property
    def subject(self) -> str:
        return ", ".join(_data(self.settings))

    @property
    def decoding(self) -> str:
        return describe_decoding(self.record.conditions)

    def step_of(self, run: Run) -> int | None:
        folders = [(run.path.resolve().name, result) for result in ("adapter", "model")]
        first_end = ends[0]["step"] if (ends := run.saved.record.ends) else run.last_step
        return upgrade.evaluated_step(self.record.step, self.weights.parts[-2:] in folders, first_end)

    def results(self) -> list[JsonObject]:
        """Each length's result, with its `scores` by name: the accuracy first, and None where not graded."""
        try:
            return [
                result | {"scores": [(n, _estimate(x, n != "accuracy")) for n, x in named_scores(result)]}
                for result in self.record.results
            ]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{self.path / RECORD} holds a result that cannot be read: {error!r}") from None


def evaluations_of(run: Run, given: Sequence[Evaluation] = ()) -> list[Evaluation]:
    """The evaluations in its folder, and those of `given` whose weights lie there, in order of step."""
    folder = run.path.resolve()
    found = [Evaluation.read(record.parent) for record in sorted(run.path.glob(f"*/{RECORD}"))]
    found += [evaluation for evaluation in given if evaluation.weights.resolve().is_relative_to(folder)]
    distinct = {evaluation.path.resolve(): evaluation for evaluation in found}.values()
    return sorted(distinct, key=lambda evaluation: evaluation.step_of(run) or 0)


def set_names(runs: Sequence[Run]) -> list[str]:
    """The tasks of a mix, further held-out sets and a benchmark's categories."""
    logged = (name for run in runs for name in run.metrics.names if name.startswith("eval_accuracy/"))
    stored = (
        name for run in runs for _, result in run.evaluations() for name in result.get("categories", ())
    )
    return list(dict.fromkeys([*stored, *(name.partition("/")[2] for name in logged)]))


def held_out(run: Run, set_name: str | None = None) -> Band:
    """Every measurement of the run's held-out accuracy, from before its first step."""
    stored = run.evaluations()
    examples = stored[0][1].get("examples") if stored else None
    band = _logged(run, "eval", f"/{set_name}" if set_name else "", examples)
    points = {step: tuple(point) for step, *point in zip(*band, strict=True)}
    for step, result in stored:
        try:
            score = result.get("categories", {}).get(set_name) if set_name else result
            if score and (estimate := _estimate(score)):
                points[step] = estimate[:3]
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InputError(
                f"{run.path / 'summary.json'}: eval_{'after' if step else 'before'} needs an accuracy and "
                "an interval of two numbers"
            ) from None
    return Band(*np.array([(step, *points[step]) for step in sorted(points)], float).reshape(-1, 4).T)


def validation(run: Run) -> Band:
    return _logged(run, "validation", "", run.settings.get("validation.size"))


def evaluated(run: Run, evaluations: Sequence[Evaluation], set_name: str | None = None) -> Band:
    """The results of `evaluate` that belong on the run's curve: greedy, of its own data and canvas."""
    own = {name.removeprefix("sampling."): each for name, each in run.settings.items()}
    decoding = describe_decoding(own | {"temperature": 0, "cache": None, "threshold": None, "causal": False})
    points = [
        (step, *estimate[:3])
        for evaluation in evaluations
        if (step := evaluation.step_of(run)) is not None
        and evaluation.decoding == decoding
        and _conditions(evaluation.settings) == _conditions(run.settings)
        and _data(evaluation.settings) == _data(run.settings)
        for result in evaluation.results()
        if result.get("length") == run.settings.get("sampling.length")
        and (estimate := dict(result["scores"]).get(set_name) if set_name else result["scores"][0][1])
    ]
    return Band(*np.array(points, float).reshape(-1, 4).T)


def before(runs: Sequence[Run], set_name: str | None = None) -> Estimate | None:
    return _pooled([(held_out(run, set_name), 0) for run in runs])


def latest(runs: Sequence[Run], set_name: str | None = None) -> tuple[Estimate | None, float | None]:
    """The finished runs' accuracy. If none has finished: that at the last step all measured, and the step."""
    if finished := [run for run in runs if run.summary.get("eval_after")]:
        return _pooled([(held_out(run, set_name), run.last_step) for run in finished]), None
    bands = [band for run in runs if (band := held_out(run, set_name)).steps.any()]
    step = max(set.intersection(*(set(band.steps) for band in bands)), default=0) if bands else 0
    return (_pooled([(band, step) for band in bands]), step) if step else (None, None)


def _conditions(settings: JsonObject) -> JsonObject:
    """What else changes an accuracy, beside the weights, the data, the canvas's length and the draws."""
    stated = having(TrainConfig, _defaults() | settings, ON_THE_CURVE)
    return {name: each for name, each in stated.items() if each is not None}


@cache
def _defaults() -> JsonObject:
    """The values of settings that an earlier release did not have, and so did not store."""
    return flatten({"sampling": as_stored(SamplingConfig()), "task": as_stored(TaskConfig())})


def _data(settings: JsonObject) -> list[str]:
    """The task, and any held-out files, by their names alone since they may have moved."""
    files = (value for name, value in settings.items() if name.endswith(".eval_data") and value)
    return [Path(str(value)).name for value in (settings.get("task.name"), *files)]


def _pooled(places: Sequence[tuple[Band, float]]) -> Estimate | None:
    """The mean accuracy of the runs that were measured at their step."""
    points = [point for band, wanted in places for step, *point in zip(*band, strict=True) if step == wanted]
    if not points:
        return None
    values, lows, highs = np.array(points).T
    mean, low, high = map(float, interval_over_seeds(values, lows, highs))
    return Estimate(mean, low, high, values.tolist() if len(values) > 1 else ())


def _logged(run: Run, prefix: str, suffix: str, examples: int | None) -> Band:
    """`examples` stands in where the first release logged no count."""
    accuracy, graded = (run.metrics.column(f"{prefix}_{field}{suffix}") for field in ("accuracy", "graded"))
    known = np.isfinite(accuracy)
    counts = np.nan_to_num(graded[known], nan=examples or np.inf)
    return Band(run.metrics.steps[known], accuracy[known], *wilson_interval(accuracy[known], counts))


def _estimate(score: JsonObject, may_be_stratified: bool = False) -> Estimate | None:
    if score["accuracy"] is None:
        return None
    value, (low, high) = float(score["accuracy"]), map(float, score["interval"])
    if not upgrade.is_first_score(score):
        return Estimate(value, low, high)
    if value == 0 and score.get("ungraded", 0) >= score["examples"]:
        return None
    ends = [*map(float, wilson_interval(value, score["examples"])), *([low, high] * may_be_stratified)]
    return Estimate(value, min(ends), max(ends))
