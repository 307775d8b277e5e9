"""What `--run` means for a command's other settings: each is inherited, honoured or refused."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from canvasanneal import recipes
from canvasanneal.errors import require
from canvasanneal.recipes.paths import as_seen_from
from canvasanneal.runs.config import RunChoice
from canvasanneal.runs.folder import SavedRun, is_run
from canvasanneal.tasks.loading import task_parts

Layer = dict[str, Any]
_OF_ONE_RUN = ("output", "model", "small_model", "task", "prompts", "warmup", "anneal_steps")
_OF_ONE_CALL = ("output", "run", "checkpoint", "resume", "dry_run", "card_gb")
_CANVAS = ("length", "steps", "block_length", "tokens_per_step", "remasking")
_ARITHMETIC = ("dtype", "block_size", "quantize")
_OF_A_SOURCE = ("name", "train_data", "eval_data", "traces")

logger = logging.getLogger(__name__)


def run_defaults(config_type: type, recipe: Sequence[Layer], file: Layer, flags: Layer) -> Layer:
    """The settings to lay beneath all those given."""
    in_file, typed = dict(recipes.flatten(file)), dict(recipes.flatten(flags))
    given = in_file | typed
    if not issubclass(config_type, RunChoice):
        return {}
    if given.get("run") is None:
        require(given.get("checkpoint") is None, "--checkpoint needs the run's folder as --run")
        return {}
    run = SavedRun.open(str(given["run"]))
    for name in ("path", "adapter"):
        _refuse_other_weights(run, name, given.get(f"model.{name}"), is_typed=f"model.{name}" in typed)

    inherited = scoring_settings(run, given.get("task.name"))
    if getattr(config_type, "task", ...) is None:  # it is given prompts, and has no data to show their form
        inherited["task"] = _as_prompted(run, inherited["task"])
    if hasattr(config_type, "resume"):
        inherited = for_new_run(inherited)
    beneath = dict(recipes.flatten(recipes.merged(recipe))) | in_file
    usual = recipes.read(recipes.FOLDER / "common" / "llada-moe.yaml")["model"][
        "path"
    ]  # every task's recipe has it
    named = None if "model.path" in in_file else beneath.get("model.path")
    if named not in (None, usual, run.settings.get("model", {}).get("path")):
        logger.warning("the recipe's model %s is not used: --run gives the weights", named)
    if "task.name" in beneath:
        inherited = {"model": inherited["model"]}
    elif "sampling.steps" in beneath | typed:
        inherited["sampling"].pop("tokens_per_step", None)  # or it would stand in place of those steps
    return {field.name: inherited[field.name] for field in fields(config_type) if field.name in inherited}


def for_new_run(stored: Layer) -> Layer:
    """A run's settings without its rules for reading rows, which only that run keeps."""
    return stored | {
        "task": {name: value for name, value in stored["task"].items() if name != "data_version"}
    }


def scoring_settings(run: SavedRun, task: str | None = None) -> Layer:
    """The settings under which a run measured its accuracy. `task` may pick a source, or another task."""
    settings, own = run.settings, run.settings["task"]
    if task not in (None, own["name"]):
        labels = [*own["name"].split("+"), *own.get("held_out", ())]
        own = recipes.as_stored(task_parts(run.task())[task]) if task in labels else {}
        if own and own["name"] != task:  # a label of the user's, which stands as a mixture of one
            source = {name: own[name] for name in _OF_A_SOURCE}
            own |= dict.fromkeys(_OF_A_SOURCE) | {"name": task, "sources": {task: source}}

    def section(name: str, keys: tuple[str, ...]) -> Layer:
        return {key: value for key, value in settings.get(name, {}).items() if key in keys}

    return {
        "task": own,
        "prompts": settings.get("prompts", {}),
        "sampling": section("sampling", _CANVAS),
        "model": section("model", _ARITHMETIC),
    }


def over_resumed_run(command: str | None, recipe: Sequence[Layer], file: Layer, flags: Layer) -> list[Layer]:
    """A recipe's layers, with the stored settings of a run that is resumed, so that none is forgotten.

    Those that decide the result lie beneath the recipe, which is refused if it differs. The others lie over
    it: it would put `keep_checkpoints` back to its default, and so delete what the run had kept.
    """
    given = dict(recipes.flatten(file)) | dict(recipes.flatten(flags))
    output = str(given.get("output") or "")
    if command not in ("train", "sft") or not (given.get("resume") and output and is_run(output)):
        return list(recipe)
    settings = begun_by(command, output).settings
    stored, deciding = dict(recipes.flatten(settings)), recipes.deciding(settings)
    if "<" in str(stored.get("callbacks")):  # objects, of which only the names were stored
        del stored["callbacks"]
    free = {name: value for name, value in stored.items() if name not in (*deciding, *_OF_ONE_CALL)}
    return [deciding, *recipe, free]


def begun_by(command: str, folder: str) -> SavedRun:
    run = SavedRun.open(folder)
    require(run.command == command, f"{run.path} was begun by {run.command}: resume it with that")
    return run


def training_defaults(run: SavedRun, command: str) -> list[Layer]:
    """How a new run trains, where no recipe or file says: as `run` did, if that was of the same command."""
    if run.command == command:
        settings = {name: value for name, value in run.settings.items() if name not in _OF_ONE_RUN}
        canvas = scoring_settings(run)["sampling"]
        rest = {name: value for name, value in settings["sampling"].items() if name not in canvas}
        return [settings | {"sampling": rest}]
    if run.settings["model"]["path"]:
        return [{"finetune": run.settings["finetune"]}]
    toy = recipes.read(
        recipes.FOLDER / command / "quickstart.yaml"
    )  # the defaults are for billions of weights
    return [{name: value for name, value in toy.items() if name not in _OF_ONE_RUN}]


def _as_prompted(run: SavedRun, task: Layer) -> Layer:
    """The task's settings, without a request for a layout where the run's prompts had none."""
    layers = [task]
    for label in run.record.uninstructed:
        if label in task.get("sources", ()):
            layers.append({f"sources.{label}.instructions": ""})
        elif task.get("name") == label:
            layers.append({"instructions": ""})
    return recipes.merged(layers)


def _refuse_other_weights(run: SavedRun, name: str, value: Any, is_typed: bool) -> None:
    """A file may repeat what the run began from, and a flag the base that its adapter is laid on."""
    own, given = (
        as_seen_from({name: each}, [Path.cwd()], always=True)
        for each in (run.settings.get("model", {}).get(name), value)
    )
    is_its_base = name == "path" and run.settings.get("finetune") == "lora"
    require(
        value is None or (given == own and (is_its_base or not is_typed)),
        f"model.{name} {value} and --run {run.path} both name the weights: leave one out. "
        "--checkpoint STEP, best or last chooses among the run's",
    )
