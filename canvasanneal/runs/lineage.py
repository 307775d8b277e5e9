"""Which problems a model has been trained on, as far as the runs that made it show."""

import json
import logging
from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from canvasanneal.errors import InputError
from canvasanneal.models.config import ModelConfig
from canvasanneal.runs.folder import TRAINED_ON, WEIGHT_FOLDERS, SavedRun, is_run, read_object
from canvasanneal.runs.upgrade import RUN_VERSION, check_version
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.held_out import all_fingerprints, require_every_source, without
from canvasanneal.tasks.loading import TaskData

logger = logging.getLogger(__name__)


class TrainedOn(NamedTuple):
    """Fingerprints of problems."""

    inherited: Set[str]
    """The problems of the runs that this one started from, which may change or go afterwards."""
    own: Set[str]

    @classmethod
    def read(cls, run: Path) -> "TrainedOn | None":
        if not (run / TRAINED_ON).exists():
            return None
        stored = read_object(run / TRAINED_ON, *cls._fields)
        check_version(stored, run / TRAINED_ON)
        return cls(set(stored["inherited"]), set(stored["own"]))

    def dump(self) -> str:
        lists = {name: sorted(prints) for name, prints in self._asdict().items()}
        return json.dumps({"version": RUN_VERSION, **lists})


def runs_of(path: str | None, adapter: str | None) -> list[SavedRun]:
    """The runs in whose folders an adapter and its model lie, in that order."""
    folders = (Path(each).resolve() for each in (adapter, path) if each)
    return [
        SavedRun.open(folder.parent)
        for weights in folders
        for folder in (weights, weights.parent)
        if folder.name in WEIGHT_FOLDERS and weights.is_dir() and is_run(folder.parent)
    ]


def with_trained_blocks(model: ModelConfig) -> ModelConfig:
    """The model with the block size of its adapter's run, which an older adapter does not state itself."""
    sizes = (run.settings["model"].get("block_size") for run in runs_of(None, model.adapter))
    return replace(model, block_size=model.block_size or next(sizes, None))


def keeps_its_split(model: ModelConfig, task: TaskConfig) -> bool:
    """Whether `task` asks for the held-out problems of an old run, which did not avoid them in training."""
    runs = runs_of(model.path, model.adapter)
    if not runs or runs[0].record.gives_way:
        return False
    own, names = runs[0].task(), ("name", "train_data", "eval_data", "sources", "held_out", "split_version")
    return all(getattr(own, name) == getattr(task, name) for name in names)


def trained_problems(model: ModelConfig, task: TaskConfig) -> set[str]:
    """Fingerprints of all that the model has learned from, for leaving out of `task`'s held-out problems."""
    return set().union(*(_trained_in(run, task) for run in runs_of(model.path, model.adapter)))


def untrained(task: Task, held_out: Sequence[Example], trained: Set[str]) -> list[Example]:
    """The held-out examples that are not among the trained problems."""
    kept = without(task, held_out, trained)
    cause = "the model has been trained on every held-out problem; give others as task.eval_data"
    require_every_source(held_out, kept, cause)
    if len(kept) < len(held_out):
        logger.warning("Held-out examples left out for having been trained on: %d", len(held_out) - len(kept))
    return kept


def _trained_in(run: SavedRun, task: TaskConfig) -> Set[str]:
    if stored := TrainedOn.read(run.path):
        return stored.inherited | stored.own
    start = run.settings["model"]
    earlier = (each for each in runs_of(start["path"], start["adapter"]) if not each.path.samefile(run.path))
    return set(_read_again(run, task)).union(*(_trained_in(each, task) for each in earlier))


def _read_again(run: SavedRun, task: TaskConfig) -> Set[str]:
    """The training problems of a run that kept no list. Its own code is run only if `task` names it."""
    found: set[str] = set()
    try:
        own = run.task()
        for name in {own.name, *(each.name or "" for each in (own.sources | own.held_out).values())}:
            if ":" in name and name.rpartition(":")[2] not in repr(task):
                raise InputError(f"its task is {name}")
        for source in TaskData(own).trained_sources:
            found |= all_fingerprints(source.task, source.training_problems(gives_way=False))
    except InputError as error:
        logger.warning("%s lists no training problems, and they cannot be read again: %s", run.path, error)
    return found
