"""What `--run` means for a command's other settings: each is inherited, honoured or refused."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from canvasanneal import recipes
from canvasanneal.errors import require
from canvasanneal.recipes.paths import as_seen_from
from canvasanneal.saved.config import RunChoice
from canvasanneal.saved.run import SavedRun, is_run, trained_on

Layer = dict[str, Any]
_OF_ONE_RUN = ("output", "model", "small_model", "task", "prompts", "warmup", "anneal_steps")
_OF_ONE_CALL = ("output", "run", "checkpoint", "resume", "dry_run", "card_gb")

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

    inherited = trained_on(run.path, given.get("task.name"))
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


def kept_on_resuming(command: str | None, file: Layer, flags: Layer) -> Layer:
    """A resumed run's stored settings that it may change, to lay over a recipe and beneath those given.

    The others are compared with the stored ones. These would silently go back to their defaults, and
    `keep_checkpoints` would then delete what the run had kept.
    """
    given = dict(recipes.flatten(file)) | dict(recipes.flatten(flags))
    output = str(given.get("output") or "")
    if command not in ("train", "sft") or not (given.get("resume") and output and is_run(output)):
        return {}
    settings = begun_by(command, output).settings
    stored, deciding = dict(recipes.flatten(settings)), recipes.deciding(settings)
    if "<" in str(stored.get("callbacks")):  # objects, of which only the names were stored
        del stored["callbacks"]
    return {name: value for name, value in stored.items() if name not in (*deciding, *_OF_ONE_CALL)}


def begun_by(command: str, folder: str) -> SavedRun:
    run = SavedRun.open(folder)
    require(run.command == command, f"{run.path} was begun by {run.command}: resume it with that")
    return run


def training_defaults(run: SavedRun, command: str) -> list[Layer]:
    """How a new run trains, where no recipe or file says: as `run` did, if that was of the same command."""
    if run.command == command:
        settings = {name: value for name, value in run.settings.items() if name not in _OF_ONE_RUN}
        canvas = trained_on(run.path)["sampling"]
        rest = {name: value for name, value in settings["sampling"].items() if name not in canvas}
        return [settings | {"sampling": rest}]
    if run.settings["model"]["path"]:
        return [{"finetune": run.settings["finetune"]}]
    toy = recipes.read(
        recipes.FOLDER / command / "quickstart.yaml"
    )  # the defaults are for billions of weights
    return [{name: value for name, value in toy.items() if name not in _OF_ONE_RUN}]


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
