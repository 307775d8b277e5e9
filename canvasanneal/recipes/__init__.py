"""Settings as YAML: the recipes shipped in this folder, and users' own files.

A recipe NAME is `common/NAME.yaml`, for every command, under `COMMAND/NAME.yaml`; either may be absent.
A recipe's `include` names another that lies beneath it.
"""

import dataclasses
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from canvasanneal.errors import InputError, require
from canvasanneal.storage import decode

FOLDER = Path(__file__).parent

# Settings, and whole sections, that leave the training as it is. A resumed run may change them, and runs
# that differ in them are of one method.
_HARMLESS = {
    "output",
    "resume",
    "dry_run",
    "card_gb",
    "log_all_groups",
    "merge",
    "checkpoint_every",
    "keep_checkpoints",
    "tensorboard",
    "wandb",
    "callbacks",
    "engine",
    "model.device",
    "task.reward_timeout",
    "sampling.max_batch_tokens",
    "sampling.cuda_graphs",
}


class _Loader(yaml.SafeLoader):
    """Refuses the two things that YAML would read, silently, otherwise than they were meant."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith(":int") and re.fullmatch(r"[-+]?0\d+|.*:.*", node.value):
            raise _refusal(node, f"write {node.value} in quotes, or as a plain decimal number")
        if isinstance(node, yaml.MappingNode):
            names = [key.value for key, _ in node.value]
            for place, (key, _) in enumerate(node.value):
                if names.index(key.value) < place:
                    raise _refusal(key, f"{key.value} is set twice; keep one, with all of its settings")
        return super().construct_object(node, deep=True)  # deep, so that a value cannot contain itself


def _refusal(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def names(command: str | None) -> list[str]:
    return sorted({path.stem for folder in _folders(command) for path in folder.glob("*.yaml")})


def load(recipe: str, command: str | None) -> list[dict[str, Any]]:
    """The layers of a recipe such as "gsm8k+diffu-grpo", the lowest first."""
    known, layers = names(command), []
    for name in recipe.split("+"):
        require(name in known, f"there is no recipe {name!r}: choose from {', '.join(known)}")
        paths = [folder / f"{name}.yaml" for folder in _folders(command)]
        for layer in (read(path) for path in paths if path.exists()):
            layers += [*load(layer.pop("include"), command), layer] if "include" in layer else [layer]
    return layers


def read(path: Path) -> dict[str, Any]:
    try:
        stream = io.StringIO(decode(path.read_bytes()))
        stream.name = str(path)  # for the parser's errors
        settings = yaml.load(stream, _Loader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 YAML: {error}") from error
    require(isinstance(settings, dict), f"{path} must hold settings as 'name: value' lines")
    return settings


def dump(config: Any) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def as_stored(config: Any) -> dict[str, Any]:
    """What `read` would give after `dump`: lists for tuples, and names for objects."""
    return yaml.safe_load(dump(config))


def deciding(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide what a run trains, by dotted name."""
    return {
        name: value for name, value in flatten(settings) if not {name, name.partition(".")[0]} & _HARMLESS
    }


def flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under its dotted name."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _folders(command: str | None) -> list[Path]:
    return [FOLDER / "common", FOLDER / command] if command and (FOLDER / command).is_dir() else []
