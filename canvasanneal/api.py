"""The commands from Python, where rows and reward functions can be passed as objects."""

import json
import os
from typing import Any, Literal

from canvasanneal.errors import InputError, require
from canvasanneal.plugins import Given
from canvasanneal.settings.commands import COMMANDS
from canvasanneal.settings.layers import gather
from canvasanneal.settings.parsing import resolve
from canvasanneal.settings.traits import CODE, ROWS, describe
from canvasanneal.tasks.rewards.functions import name_of


def run(
    command: Literal["train", "sft", "traces", "evaluate", "export"],
    /,
    recipe: str | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Any:
    """Run a command, and return its summary.

    `settings` are nested as in a YAML file. They override the file `config`, which overrides `recipe`.
    In `task`, `rewards`, `tools` and `environment_factory` may hold objects, and `train_data` and `eval_data`
    may be rows: a list of dictionaries or a `datasets.Dataset`. `callbacks` may hold functions, and
    `objective` and `guidance`, or their `name`, may be objects. Unlike the command line, "train" has no
    default recipe.
    """
    require(command in COMMANDS, f"there is no command {command!r}: choose from {', '.join(COMMANDS)}")
    config_type = COMMANDS[command].config_type
    for name in ("objective", "guidance"):
        if not isinstance(settings.get(name, {}), dict):
            settings[name] = {"name": settings[name]}
    typed = _as_setting(config_type, {"recipe": recipe, "config": config, **settings})
    return COMMANDS[command].run(resolve(config_type, *gather(config_type, command, typed)))


def _as_setting(config_type: type, value: Any, name: str = "") -> Any:
    """The value as a YAML file would give it, with each object under a name that can be stored."""
    setting = describe(config_type, name)
    if setting.has(ROWS) and not isinstance(value, str | os.PathLike | None):
        is_data_set = hasattr(value, "save_to_disk") and hasattr(value, "features")  # its types matter
        label = ".".join(name.split(".")[1:][-2:])
        return Given(f"<{label}>", value if is_data_set else list(value))
    if value is not None and name.endswith("environment_factory"):
        return _named(value)
    if isinstance(value, dict):
        return {
            key: _as_setting(config_type, each, f"{name}.{key}".lstrip(".")) for key, each in value.items()
        }
    if setting.has(CODE) and value and list[str] in setting.kinds:
        return list(map(_named, value if isinstance(value, list | tuple) else [value]))
    if name in ("objective.name", "guidance.name"):
        return _named(value)
    try:
        return json.loads(json.dumps(value, default=os.fspath))
    except TypeError as error:
        raise InputError(f"{name} must be a number, text, path, list or dictionary: {error}") from None


def _named(value: Any) -> str:
    return value if isinstance(value, str) else Given(f"<{name_of(value)}>", value)
