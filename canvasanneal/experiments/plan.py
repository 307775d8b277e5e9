"""A table as a list of runs, with every setting resolved and checked before the first one starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, require
from canvasanneal.experiments.config import ReproduceConfig
from canvasanneal.experiments.tables import Table
from canvasanneal.settings.commands import COMMANDS
from canvasanneal.settings.layers import gather
from canvasanneal.settings.nested import Layer, merged
from canvasanneal.settings.parsing import resolve
from canvasanneal.settings.traits import describe

_COMMANDS = ("sft", "train", "evaluate")
_TASKS = ("gsm8k", "math", "countdown", "xlam", "bfcl")
_SET_BY_THE_TABLE = ("recipe", "config", "output", "resume", "run", "lengths", "dry_run", "task.name")
_TRAINING = {"evaluate": False}  # the table's own evaluation follows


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


def configure(command: str, typed: Layer, design: Sequence[Layer] = ()) -> Any:
    """The config of an experiment's run. It resumes, but takes no stored setting, and so refuses others."""
    config_type = COMMANDS[command].config_type
    config = resolve(config_type, *gather(config_type, command, typed, design))
    return replace(config, resume=True) if hasattr(config, "resume") else config


def plan(config: ReproduceConfig, table: Table) -> list[PlannedRun]:
    """The runs in order. A model is evaluated once it is trained, and a task's rows share one SFT run."""
    _check_changes(config)
    runs: dict[Path, PlannedRun] = {}

    def add(command: str, recipe: str, folder: Path, after: Path | None, own: Layer) -> Path:
        if folder not in runs:
            changes = _changes_for(config, command, task=recipe.partition("+")[0])
            typed = merged([{"recipe": recipe, "output": str(folder), **own}, *changes])
            try:
                runs[folder] = PlannedRun(command, configure(command, typed), after)
            except InputError as error:
                raise InputError(f"the {command} run for {folder}: {error}") from error
            _check_start(runs[folder], runs[after] if after else None)
        return folder

    for task, column in {column.task: column for column in table.columns}.items():
        lengths = sorted({each.length for each in table.columns if each.task == task})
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
    """The changes to one run, from the most general section to the most particular."""
    shared = {name: each for name, each in merged([config.all]).items() if _takes(command, name)}
    return [shared, getattr(config, command), {"task": merged([config.data]).get(task, {})}]


def _check_changes(config: ReproduceConfig) -> None:
    """What the commands' own checks would not see, since it reaches no run."""
    for name in config.changes:
        section, *path = name.split(".")
        if section == "data":
            require(path[0] in _TASKS, f"{name} names no task of the paper: {', '.join(_TASKS)}")
            require(path[1:], f"{name} is a section; give one of its settings, such as {name}.traces")
            path[0] = "task"
        require(
            section != "all" or any(_takes(command, path[0]) for command in _COMMANDS),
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


def _takes(command: str, name: str) -> bool:
    return bool(describe(COMMANDS[command].config_type, name).kinds)
