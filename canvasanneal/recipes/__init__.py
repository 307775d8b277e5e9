"""Settings as YAML: the recipes shipped in this folder, and users' own files.

A recipe NAME is `common/NAME.yaml`, for every command, under `COMMAND/NAME.yaml`; either may be absent.
A recipe's `include` names another that lies beneath it.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml

from canvasanneal.errors import require
from canvasanneal.recipes.reading import read

FOLDER = Path(__file__).parent

# Settings, and whole sections, that leave the training as it is. A resumed run may change them, and runs
# that differ in them are of one method.
_HARMLESS = {
    "output",
    "run",
    "checkpoint",
    "resume",
    "dry_run",
    "card_gb",
    "log_all_groups",
    "evaluate_every",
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
# Settings that make a choice. Joined recipes may overlap in all others, where the later one wins.
_CHOICES = ("model.path", "objective.name", "guidance.name", "curriculum.p_pure", "curriculum.alpha")
_IMPLIED = {"canvasanneal": {"guidance.name": "canvasanneal"}, "diffu-grpo": {"guidance.name": "no guidance"}}


def names(command: str | None) -> list[str]:
    return sorted({path.stem for folder in _folders(command) for path in folder.glob("*.yaml")})


def load(recipe: str, command: str | None) -> list[dict[str, Any]]:
    """The layers of a recipe such as "gsm8k+diffu-grpo", the lowest first.

    A task's recipe holds defaults, and so lies lowest wherever it is named. Several are mixed.
    """
    parts = {name: _layers(name, command) for name in recipe.split("+")}
    settings = {name: _IMPLIED.get(name, {}) | dict(flatten(merged(parts[name]))) for name in parts}
    tasks = [name for name in parts if "task.name" in settings[name]]
    others = [name for name in parts if name not in tasks]
    for first, second in combinations(others, 2):
        for choice in (
            choice for choice in _CHOICES if choice in settings[first] and choice in settings[second]
        ):
            require(
                settings[first][choice] == settings[second][choice],
                f"the recipes {first} and {second} each choose their own {choice}: name only one of them",
            )
    beneath = _mixed({name: merged(parts[name]) for name in tasks}) if tasks[1:] else []
    return beneath + [layer for name in (others if beneath else tasks + others) for layer in parts[name]]


def merged(layers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Layers, nested or with dotted names, as one nested layer. The later ones win."""
    whole: dict[str, Any] = {}
    for path, value in (entry for layer in layers for entry in layer.items()):
        name, *inner = str(path).split(".")
        for part in reversed(inner):
            value = {part: value}
        whole[name] = _over(whole.get(name), value, name)
    return whole


def _over(beneath: Any, value: Any, name: str) -> Any:
    if beneath is None or value is None:
        return value
    require(
        isinstance(beneath, dict) == isinstance(value, dict),
        f"{name} is given both as a value and as a group of settings",
    )
    if not isinstance(value, dict):
        return value
    return beneath | {key: _over(beneath.get(key), each, f"{name}.{key}") for key, each in value.items()}


def _layers(name: str, command: str | None) -> list[dict[str, Any]]:
    known, layers = names(command), []
    require(name in known, f"there is no recipe {name!r}: choose from {', '.join(known)}")
    paths = [folder / f"{name}.yaml" for folder in _folders(command)]
    for layer in (read(path) for path in paths if path.exists()):
        layers += [*_layers(layer.pop("include"), command), layer] if "include" in layer else [layer]
    return layers


def _mixed(tasks: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """What a task's recipe says of its data stays that task's own."""
    sources: dict[str, Any] = {}
    for name, layer in tasks.items():
        own = layer.pop("task")
        require(
            own.pop("name") == name,
            f"the recipe {name} has a task of its own, and cannot be joined with another task's",
        )
        sources |= {name: own} if own else {}
    return [*tasks.values(), {"task": {"name": "+".join(tasks), "sources": sources}}]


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
