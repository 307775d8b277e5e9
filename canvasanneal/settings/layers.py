"""Which settings win."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from canvasanneal.errors import InputError, require
from canvasanneal.runs import upgrade
from canvasanneal.runs.folder import SETTINGS, SavedRun, is_run, stored_settings
from canvasanneal.settings import recipes
from canvasanneal.settings.decoding import displaced, leaving_out
from canvasanneal.settings.files import read_settings
from canvasanneal.settings.inherited import for_new_run, repeatable, run_defaults, way_to_train
from canvasanneal.settings.nested import Layer, flatten, merged
from canvasanneal.settings.parsing import check_written
from canvasanneal.settings.traits import FREE, having, without

_TRAINING = ("train", "sft")

logger = logging.getLogger(__name__)


class Layers(NamedTuple):
    """The lowest first, as `parsing.resolve` takes them."""

    beneath: list[Layer]
    file: Layer
    typed: Layer
    file_name: str


def gather(
    config_type: type,
    command: str | None,
    typed: Layer,
    design: Sequence[Layer] = (),
    quick_start: bool = False,
) -> Layers:
    """A command's layers. `typed` holds its flags or keywords, which may name a `recipe` and a `config` file.

    From the lowest: what `--run` hands on; the recipe, with a resumed run's settings around it; a study's
    `design`; the file; and `typed`. With no recipe or file, stored settings or the quick start stand in.
    """
    check_written(config_type, typed)
    typed = merged([typed])
    file_name = str(typed.pop("config", None) or "")
    file = _read_file(config_type, command, Path(file_name).expanduser()) if file_name else {}
    names = [str(name) for name in (typed.pop("recipe", None), file.pop("recipe", None)) if name]
    recipe = recipes.load("+".join(names), command) if names else []
    given = flatten(file) | flatten(typed)
    recipe = leaving_out(recipe, displaced(flatten(merged(design)) | given))
    inherited = run_defaults(config_type, recipe, file, typed)
    output = Path(str(given["output"])).expanduser() if given.get("output") else None

    if command in _TRAINING and given.get("resume") and output and is_run(output):
        run = SavedRun.open(output)
        require(run.command == command, f"{run.path} was begun by {run.command}: resume it with that")
        # A recipe that differs in what decides the result is refused later. The rest lies over it, since it
        # would put keep_checkpoints back to its default, and so delete what the run had kept.
        stored, recipe = repeatable(run), leaving_out(recipe, upgrade.ADDED_TO_RECIPES)
        recipe = [without(config_type, stored, FREE), *recipe, having(config_type, stored, FREE)]
    elif not (names or file_name):
        recipe = _stored(command, given, output) or (_quick_start(given) if quick_start else [])
    return Layers([inherited, *recipe, *design], file, typed, file_name)


def _read_file(config_type: type, command: str | None, path: Path) -> Layer:
    if path.name == SETTINGS and (is_run(path.parent) or (path.parent / "evaluation.json").exists()):
        stored = stored_settings(path.parent)
        return for_new_run(stored) if command in _TRAINING else stored
    layer = read_settings(path, is_users=True)
    try:
        check_written(config_type, layer)
        return merged([layer])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _stored(command: str | None, given: Layer, output: Path | None) -> list[Layer]:
    """The settings with which `--run FOLDER`, or the `--output` of begun work, needs no other flag."""
    if command in _TRAINING and given.get("run"):
        return [way_to_train(SavedRun.open(str(given["run"])), command)]
    if output is None or not (output / SETTINGS).is_file():
        return []
    names_model = given.get("run") or given.get("model.path")
    is_evaluation = command == "evaluate" and not names_model and (output / "evaluation.json").is_file()
    return [stored_settings(output)] if is_evaluation or (command == "tau2" and given.get("resume")) else []


def _quick_start(given: Layer) -> list[Layer]:
    layers = recipes.load("quickstart", "train")
    if given.get("model.path"):
        logger.warning(
            "No --recipe: %s gets the quick start's settings, which suit a toy model. "
            "For the paper's, add --recipe with the task's name",
            given["model.path"],
        )
        layers.append({"warmup": {"steps": 0}})  # its rate would wreck a trained model
    return layers
