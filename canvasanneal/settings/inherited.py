"""What `--run` means for a command's other settings: each is inherited, honoured or refused."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from canvasanneal.errors import require
from canvasanneal.runs.config import RunChoice
from canvasanneal.runs.folder import SavedRun
from canvasanneal.settings import recipes
from canvasanneal.settings.commands import COMMANDS
from canvasanneal.settings.decoding import displaced, leaving_out
from canvasanneal.settings.files import as_stored
from canvasanneal.settings.nested import Layer, flatten, merged
from canvasanneal.settings.paths import as_seen_from
from canvasanneal.settings.traits import INHERITED, OF_ONE_CALL, OF_ONE_RUN, having, without
from canvasanneal.tasks.loading import task_parts

_OF_A_SOURCE = ("name", "train_data", "eval_data", "traces")

logger = logging.getLogger(__name__)


def run_defaults(config_type: type, recipe: Sequence[Layer], file: Layer, typed: Layer) -> Layer:
    """The settings to lay beneath all those given."""
    in_file, typed = flatten(file), flatten(typed)
    given = in_file | typed
    if not issubclass(config_type, RunChoice):
        return {}
    if given.get("run") is None:
        require(given.get("checkpoint") is None, "--checkpoint needs the run's folder as --run")
        return {}
    run = SavedRun.open(str(given["run"]))
    for name in ("path", "adapter"):
        _refuse_other_weights(run, name, given.get(f"model.{name}"), is_typed=f"model.{name}" in typed)

    beneath = flatten(merged(recipe)) | in_file
    stored = having(run.config_type, run.settings, INHERITED)
    inherited = merged(leaving_out([stored], displaced(beneath | typed)))
    inherited["task"] = _task_of(run, given.get("task.name"))
    if getattr(config_type, "task", ...) is None:  # it is given prompts, and has no data to show their form
        inherited["task"] = _as_prompted(run, inherited["task"])
    if hasattr(config_type, "resume"):
        inherited = for_new_run(inherited)
    usual = merged(recipes.load("llada-moe", "train"))["model"]["path"]  # every task's recipe has it
    named = None if "model.path" in in_file else beneath.get("model.path")
    if named not in (None, usual, run.settings.get("model", {}).get("path")):
        logger.warning("the recipe's model %s is not used: --run gives the weights", named)
    if "task.name" in beneath:
        inherited = {"model": inherited["model"]}
    return {field.name: inherited[field.name] for field in fields(config_type) if field.name in inherited}


def for_new_run(stored: Layer) -> Layer:
    """A run's settings without its rules for reading rows, which only that run keeps."""
    return stored | {
        "task": {name: value for name, value in stored["task"].items() if name != "data_version"}
    }


def repeatable(run: SavedRun) -> Layer:
    """The settings that a later call can take. Of callbacks from Python only the names were stored."""
    settings = without(run.config_type, run.settings, OF_ONE_CALL)
    if isinstance(callbacks := settings.get("callbacks"), list):
        settings["callbacks"] = [name for name in callbacks if not name.startswith("<")]
    return settings


def way_to_train(run: SavedRun, command: str) -> Layer:
    """How a new run trains, where no recipe or file says: as `run` did, if that was of the same command."""
    if run.command == command:
        settings = repeatable(run)
    elif run.settings["model"]["path"]:
        settings = {"finetune": run.settings["finetune"]}
    else:  # the defaults are for billions of weights
        settings = merged(recipes.load("quickstart", command))
    return without(COMMANDS[command].config_type, settings, OF_ONE_RUN, INHERITED)


def _task_of(run: SavedRun, name: str | None) -> Layer:
    """The settings of the run's task, or of the source that `name` picks. Another task has none."""
    own = run.settings["task"]
    if name in (None, own["name"]):
        return own
    if name not in (*own["name"].split("+"), *own.get("held_out", ())):
        return {}
    own = as_stored(task_parts(run.task())[name])
    if own["name"] != name:  # a label of the user's, which stands as a mixture of one
        source = {key: own[key] for key in _OF_A_SOURCE}
        own |= dict.fromkeys(_OF_A_SOURCE) | {"name": name, "sources": {name: source}}
    return own


def _as_prompted(run: SavedRun, task: Layer) -> Layer:
    """The task's settings, without a request for a layout where the run's prompts had none."""
    layers = [task]
    for label in run.record.uninstructed:
        if label in task.get("sources", ()):
            layers.append({f"sources.{label}.instructions": ""})
        elif task.get("name") == label:
            layers.append({"instructions": ""})
    return merged(layers)


def _refuse_other_weights(run: SavedRun, name: str, value: Any, is_typed: bool) -> None:
    """A file may repeat what the run began from, and a flag the base that its adapter is laid on."""
    own, given = (
        as_seen_from(run.config_type, {f"model.{name}": each}, [Path.cwd()], always=True)
        for each in (run.settings.get("model", {}).get(name), value)
    )
    is_its_base = name == "path" and run.settings.get("finetune") == "lora"
    require(
        value is None or (given == own and (is_its_base or not is_typed)),
        f"model.{name} {value} and --run {run.path} both name the weights: leave one out. "
        "--checkpoint STEP, best or last chooses among the run's",
    )
