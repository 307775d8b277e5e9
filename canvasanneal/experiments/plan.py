"""A table as a list of runs, with every setting resolved and checked before the first one starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from canvasanneal import recipes
from canvasanneal.errors import InputError, require
from canvasanneal.evaluation.config import EvaluateConfig
from canvasanneal.experiments.config import ReproduceConfig
from canvasanneal.experiments.tables import Column, Table
from canvasanneal.training.config import SftConfig, TrainConfig

Layer = dict[str, Any]
Resolve = Callable[[Any, Sequence[Layer]], Any]
"""Settings of a type from layers, the later ones winning."""

_COMMANDS: dict[str, Any] = {"sft": SftConfig, "train": TrainConfig, "evaluate": EvaluateConfig}
_TASKS = ("gsm8k", "math", "countdown", "xlam", "bfcl")
_SET_BY_THE_TABLE = ("output", "resume", "run", "lengths", "dry_run", "task.name")
_TRAINING = {"resume": True, "evaluate": False}  # the table's own evaluation follows


@dataclass(frozen=True)
class PlannedRun:
    command: str
    config: Any
    after: Path | None
    """The run whose result this one starts from."""

    @property
    def folder(self) -> Path:
        return Path(self.config.output)

    @property
    def is_guided(self) -> bool:
        """Whether it learns from teacher traces."""
        return self.command == "sft" or (self.command == "train" and self.config.curriculum.p_pure < 1)


def plan(config: ReproduceConfig, table: Table, resolve: Resolve) -> list[PlannedRun]:
    """In order: each model is evaluated as soon as it is trained, and a task's rows share one SFT run."""
    _check_changes(config)
    runs: dict[Path, PlannedRun] = {}

    def add(command: str, recipe: str, folder: Path, after: Path | None, own: Layer) -> Path:
        if folder not in runs:
            layers = [*recipes.load(recipe, command), own | {"output": str(folder)}]
            layers += _changes_for(config, command, task=recipe.partition("+")[0])
            try:
                runs[folder] = PlannedRun(command, resolve(_COMMANDS[command], layers), after)
            except InputError as error:
                raise InputError(f"the {command} run for {folder}: {error}") from error
            _check_start(runs[folder], runs[after] if after else None)
        return folder

    by_task: dict[str, list[Column]] = {}
    for column in table.columns:
        by_task.setdefault(column.task, []).append(column)
    for column, *others in by_task.values():
        lengths = sorted({column.length, *(other.length for other in others)})
        for row in table.rows:
            trained = None
            if row.sft:
                trained = add("sft", column.trained_on, table.run_folder("sft", column), None, _TRAINING)
            if row.rl:
                recipe, folder = f"{column.trained_on}+{row.rl}", table.run_folder(row.system, column)
                trained = add("train", recipe, folder, trained, _TRAINING)
            add("evaluate", column.task, table.evaluation_folder(row, column), trained, {"lengths": lengths})
    return list(runs.values())


def _changes_for(config: ReproduceConfig, command: str, task: str) -> list[Layer]:
    """From the most general section to the most particular."""

    def under(prefix: str) -> Layer:
        return {
            name.removeprefix(prefix): value
            for name, value in config.changes.items()
            if name.startswith(prefix)
        }

    shared = {
        name: value
        for name, value in under("all.").items()
        if name.partition(".")[0] in _settings_of(command)
    }
    return [shared, under(f"{command}."), {"task": under(f"data.{task}.")}]


def _check_changes(config: ReproduceConfig) -> None:
    """What the commands' own checks would not see, since it reaches no run."""
    for name in config.changes:
        section, *path = name.split(".")
        if section == "data":
            require(path[0] in _TASKS, f"{name} names no task of the paper: {', '.join(_TASKS)}")
            require(path[1:], f"{name} is a section; give one of its settings, such as {name}.traces")
            path[0] = "task"
        require(
            section != "all" or any(path[0] in _settings_of(command) for command in _COMMANDS),
            f"{name} is not a setting of sft, train or evaluate",
        )
        require(".".join(path) not in _SET_BY_THE_TABLE, f"{name} cannot be changed: the table sets it")


def _check_start(run: PlannedRun, before: PlannedRun | None) -> None:
    require(run.config.model.path, "a table's rows share one base model: set all.model.path")
    if run.command == "train" and before:
        require(
            run.config.finetune == "lora" or before.config.finetune == "full",
            "train.finetune full cannot start from an SFT adapter: use --all.finetune full",
        )


def _settings_of(command: str) -> set[str]:
    return {field.name for field in fields(_COMMANDS[command])}
