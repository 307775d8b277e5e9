"""A run as the report needs it: its logs as columns of numbers, and its results so far."""

import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canvasanneal.errors import InputError, require
from canvasanneal.runs.folder import SavedRun, log_lines, log_records, stored_settings
from canvasanneal.settings.nested import flatten

JsonObject = dict[str, Any]
_NUMBER = (int, float, type(None))


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Log:
    """A log's metrics as columns, with a row for each update. A file that is not there yet is empty."""

    def __init__(self, path: Path) -> None:
        rows = dict(log_records(path, log_lines(path)))
        self.names = list(dict.fromkeys(name for row in rows.values() for name in row))
        self._length = len(rows)
        self._columns: dict[str, np.ndarray] = {}
        self._faults: dict[str, str] = {}  # only a metric that the report shows has to be a number
        for name in self.names:
            values = [row.get(name) for row in rows.values()]
            for line, value in zip(rows, values, strict=True):
                if not isinstance(value, _NUMBER):
                    self._faults[name] = f"{path}:{line}: {name} is {reprlib.repr(value)}, not a number"
                    break
            else:
                column = np.array(values, dtype=float)
                self._columns[name] = np.where(np.isfinite(column), column, np.nan)
        self.steps = self.column("step")
        for line, rise in zip(rows, np.diff(self.steps, prepend=0), strict=True):
            require(rise > 0, f"{path}:{line}: step is missing, or not above the step before it")

    def column(self, name: str) -> np.ndarray:
        """A metric's values, with NaN where it is missing, null or not finite."""
        require(name not in self._faults, self._faults.get(name, ""))
        return self._columns.get(name, np.full(self._length, np.nan))

    def by_update(self, name: str) -> Series:
        return present(self.steps, self.column(name))

    def by_round(self, name: str) -> Series:
        return self.rounds(self.column(name))

    def rounds(self, values: np.ndarray) -> Series:
        """The value at each round's first update, since a round's metrics repeat on its others."""
        first = np.diff(self.column("round"), prepend=0) != 0
        return present(self.steps[first], values[first])

    def total(self, name: str) -> float:
        return float(np.nansum(self.column(name)))


@dataclass(frozen=True)
class Run:
    path: Path
    settings: JsonObject
    """Its settings, by dotted name."""
    metrics: Log
    warmup: Log
    summary: JsonObject
    """What summary.json holds, which is nothing until the run has finished."""
    history: JsonObject
    """The summary or, until there is one, as much of it as the newest checkpoint holds."""
    saved: SavedRun

    @classmethod
    def read(cls, path: Path) -> "Run":
        require(path.is_dir(), f"{path} is not a folder: give the --output folder of a train or sft run")
        if not (path / "config.yaml").is_file():
            inner = next(path.glob("*/config.yaml"), None)
            hint = f"; for the runs inside it, give {path}/*/" if inner else ""
            raise InputError(f"{path} has no config.yaml, so it is not a run's folder{hint}")
        saved, logs = SavedRun.open(path), (Log(path / "metrics.jsonl"), Log(path / "warmup.jsonl"))
        return cls(path, flatten(stored_settings(path)), *logs, saved.summary() or {}, saved.history(), saved)

    @property
    def task(self) -> str:
        return str(self.settings.get("task.name") or "task")

    @property
    def status(self) -> str:
        if self.summary:
            return "finished"
        stages = (self.metrics, "step", "steps"), (self.warmup, "warm-up step", "warmup.steps")
        for log, stage, setting in stages:
            if len(log.steps):
                planned = self.settings.get(setting)
                return f"at {stage} {log.steps[-1]:,.0f}" + (f" of {planned}" if planned else "")
        return "starting"

    @property
    def last_step(self) -> int:
        """The step at which the run ended, or is to end."""
        return self.summary.get("steps") or self.settings.get("steps") or 1

    def evaluations(self) -> list[tuple[int, JsonObject]]:
        """The held-out results of training's start and of each of its ends, with their steps."""
        earlier = [(end["step"], end) for end in self.saved.record.ends if "accuracy" in end]
        results = [(0, self.history.get("eval_before")), *earlier]
        results.append((self.last_step, self.summary.get("eval_after")))
        return [(step, result) for step, result in results if result]

    def seconds(self) -> Series:
        """Training time so far, without the warm-up."""
        spent = (np.nancumsum(self.metrics.column(name)) for name in ("rollout_time", "update_time"))
        return Series(self.metrics.steps, np.add(*spent))


def present(steps: np.ndarray, values: np.ndarray) -> Series:
    known = np.isfinite(values)
    return Series(steps[known], values[known])
