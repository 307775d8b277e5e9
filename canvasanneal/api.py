"""The commands from Python, where rows and reward functions can be passed as objects."""

import json
import os
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, Literal

from canvasanneal import cli, recipes
from canvasanneal.errors import InputError, require
from canvasanneal.plugins import Given
from canvasanneal.runs.defaults import over_resumed_run, run_defaults
from canvasanneal.tasks.rewards.functions import name_of

# Each command's settings and its work, imported when wanted.
_COMMANDS = {
    "train": ("training.config:TrainConfig", "training.runs:train"),
    "sft": ("training.config:SftConfig", "training.runs:fine_tune"),
    "traces": ("teacher.config:TracesConfig", "teacher.writing:write_traces"),
    "evaluate": ("evaluation.config:EvaluateConfig", "evaluation.job:evaluate"),
    "export": ("runs.config:ExportConfig", "runs.export:export"),
}


def run(
    command: Literal["train", "sft", "traces", "evaluate", "export"],
    /,
    recipe: str | None = None,
    **settings: Any,
) -> Any:
    """Run a command, and return its summary. `settings` are nested as in a YAML file, and override `recipe`.

    In `task`, `rewards` may hold functions, and `train_data` and `eval_data` may be rows: a list of
    dictionaries or a `datasets.Dataset`. `callbacks` may hold functions too, and `objective` and `guidance`,
    or their `name`, may be objects. Unlike the command line, "train" has no default recipe.
    """
    require(command in _COMMANDS, f"there is no command {command!r}: choose from {', '.join(_COMMANDS)}")
    config_type, action = (resolve_name(f"{__package__}.{path}") for path in _COMMANDS[command])
    layers = recipes.load(recipe, command) if recipe else []
    task = settings.get("task", {})
    require(isinstance(task, dict), f"task is {task!r}; give a dictionary, such as {{'name': 'gsm8k'}}")
    objects: dict[str, Any] = {"task": _given(task)} if task else {}
    for name in {"objective", "guidance"} & set(settings):
        if not isinstance(settings[name], dict):
            settings[name] = {"name": settings[name]}
        objects[name] = {"name": _named(settings[name]["name"])} if "name" in settings[name] else {}
    if settings.get("callbacks"):
        objects["callbacks"] = _all_named(settings["callbacks"])
    flags = _as_yaml_has_it(_with(settings, objects))
    beneath = run_defaults(config_type, layers, {}, flags)
    if command in ("train", "sft"):
        layers = (
            over_resumed_run(command, layers, {}, flags) if recipe else cli.training_settings(flags, command)
        )
        layers = [*layers, {"callbacks": []}]  # each call brings its own
    config = cli.resolve(config_type, [beneath, *layers, flags])
    return action(_with(config, objects))


def _with(settings: Any, objects: Any) -> Any:
    """Nested dictionaries or configs, with `objects` in their places."""
    if not isinstance(objects, dict):
        return objects
    if isinstance(settings, dict):
        return settings | {name: _with(settings[name], each) for name, each in objects.items()}
    return replace(settings, **{name: _with(getattr(settings, name), each) for name, each in objects.items()})


def _given(task: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The task's settings that hold objects, each under a name that can be stored."""
    given: dict[str, Any] = {}
    for key in ("train_data", "eval_data"):
        if not isinstance(rows := task.get(key), str | os.PathLike | None):
            is_data_set = hasattr(rows, "save_to_disk") and hasattr(rows, "features")  # its types matter
            given[key] = Given(f"<{prefix}{key}>", rows if is_data_set else list(rows))
    for section in ("sources", "held_out"):
        if isinstance(sets := task.get(section), dict):
            given[section] = {
                label: _given(own, f"{label}.")
                for label, own in sets.items()
                if isinstance(own, dict) and own
            }
    return given | ({"rewards": _all_named(task["rewards"])} if task.get("rewards") else {})


def _all_named(values: Any) -> list[str]:
    return list(map(_named, values if isinstance(values, list | tuple) else [values]))


def _named(value: Any) -> str:
    return value if isinstance(value, str) else Given(f"<{name_of(value)}>", value)


def _as_yaml_has_it(settings: dict[str, Any]) -> cli.Layer:
    try:
        return json.loads(json.dumps(settings, default=os.fspath))
    except TypeError as error:
        raise InputError(f"a setting must be a number, text, path, list or dictionary: {error}") from None
