"""Sorting runs into methods, each with its seeds, and methods into tasks."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from canvasanneal.errors import require
from canvasanneal.grouping import grouped
from canvasanneal.reporting.accuracy import Evaluation, evaluations_of
from canvasanneal.reporting.runs import Run, Series
from canvasanneal.runs import upgrade
from canvasanneal.settings.files import as_stored
from canvasanneal.settings.nested import flatten
from canvasanneal.settings.traits import FREE, without
from canvasanneal.tasks.config import CUSTOM


@dataclass(frozen=True)
class Method:
    label: str
    runs: Sequence[Run]
    style: int
    """The number of its colour and dashes, which are the same in every task."""
    evaluations: Sequence[Sequence[Evaluation]]
    """Each run's."""

    def series(self, metric: Callable[[Run], Series]) -> list[Series]:
        """The metric's series in each run that has logged it."""
        return [series for series in map(metric, self.runs) if len(series.steps)]

    def seconds(self) -> dict[str, float]:
        """The mean run's time in each phase."""
        phases = [
            (
                run.warmup.total("update_time"),
                run.metrics.total("rollout_time"),
                run.metrics.total("update_time"),
            )
            for run in self.runs
        ]
        return dict(zip(("Warm-up", "Sampling", "Updates"), np.mean(phases, axis=0), strict=True))


def compare(
    folders: Sequence[Path], named: Mapping[str, Sequence[Path]], evaluations: Sequence[Evaluation] = ()
) -> dict[str, list[Method]]:
    """The methods of each task, in the order given. Those in `named` are taken as they are, and come last."""
    alike = grouped(_read(folders), lambda run: (run.task, repr(sorted(_deciding(run).items()))))
    by_task = grouped(alike.values(), lambda runs: runs[0].task)
    tasks = {task: list(zip(_labels(groups), groups, strict=True)) for task, groups in by_task.items()}
    for label, paths in named.items():
        for task, runs in grouped(_read(paths), lambda run: run.task).items():
            tasks.setdefault(task, []).append((label, runs))
    require(tasks, "give at least one run's folder")

    styles = list(dict.fromkeys(label for groups in tasks.values() for label, _ in groups))
    return {
        task: [
            Method(label, runs, styles.index(label), [evaluations_of(run, evaluations) for run in runs])
            for label, runs in groups
        ]
        for task, groups in tasks.items()
    }


def differing_settings(methods: Sequence[Method]) -> dict[str, list[list[Any]]]:
    """Each method's distinct values of every setting that the runs do not all share."""
    settings = [[_deciding(run) for run in method.runs] for method in methods]
    names = dict.fromkeys(name for runs in settings for run in runs for name in run)
    table = {
        name: [_distinct(run[name] for run in runs if name in run) for runs in settings] for name in names
    }
    return {name: row for name, row in table.items() if len(_distinct(row)) > 1 or len(row[0]) > 1}


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


def _read(folders: Sequence[Path]) -> list[Run]:
    return [Run.read(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]


def _deciding(run: Run) -> dict[str, Any]:
    """The settings that decide a run, apart from its seed. One that is newer than the run has its default."""
    config_type = run.saved.config_type
    settings = without(config_type, _defaults(config_type) | run.settings, FREE)
    del settings["seed"]
    if settings["task.name"] != CUSTOM or settings["task.eval_data"]:  # else it chose the held-out problems
        del settings["task.split_version"]
    del settings["task.data_version"]
    return settings


@cache
def _defaults(config_type: type) -> dict[str, Any]:
    return upgrade.SHARED_OPTIONS | flatten(as_stored(config_type()))


def _labels(groups: Sequence[Sequence[Run]]) -> list[str]:
    """The first folder's name without its seed, under as many parents as tell the groups apart."""
    paths = [_without_seed(runs) for runs in groups]
    for depth in range(1, max(map(len, paths)) + 1):
        labels = ["/".join(parts[-depth:]) for parts in paths]
        if max(Counter(labels).values()) == 1:
            return labels
    return [str(runs[0].path) for runs in groups]


def _without_seed(runs: Sequence[Run]) -> tuple[str, ...]:
    first = runs[0].path.resolve()
    # A bare number is taken for the seed only if every folder of several ends in its own.
    word = r"(seed|(?<![a-z])s)?" if len(runs) > 1 else "seed"
    names = {
        re.sub(
            rf"[-_.]?{word}[-_=]?(?<!\d)0*{re.escape(str(run.settings.get('seed')))}$",
            "",
            run.path.resolve().name,
        )
        for run in runs
    }
    name = names.pop() if len(names) == 1 else first.name
    return tuple(filter(None, (*first.parent.parts[1:], name)))
