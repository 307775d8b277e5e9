"""The settings that are shipped in the package's recipes/ folder.

A recipe NAME is `common/NAME.yaml`, for every command, under `COMMAND/NAME.yaml`; either may be absent.
A recipe's `include` names another that lies beneath it. A command that only decodes takes the recipes that
only choose a model and its decoding.
"""

from itertools import combinations
from pathlib import Path

from canvasanneal.errors import require
from canvasanneal.settings.files import read_settings
from canvasanneal.settings.nested import Layer, flatten, merged

FOLDER = Path(__file__).parents[1] / "recipes"

# Settings that make a choice. Joined recipes may overlap in all others, where the later one wins.
_CHOICES = {"model.path", "objective.name", "guidance.name", "curriculum.p_pure", "curriculum.alpha"}
_IMPLIED = {"canvasanneal": {"guidance.name": "canvasanneal"}, "diffu-grpo": {"guidance.name": "no guidance"}}
_DECODING = "generate", "serve", "tau2", "lm-eval"


def names(command: str | None) -> list[str]:
    if command in _DECODING:
        return [name for name in names("evaluate") if _is_of_a_model(name)]
    return sorted({path.stem for folder in _folders(command) for path in folder.glob("*.yaml")})


def _is_of_a_model(name: str) -> bool:
    return merged(_layers(name, "evaluate")).keys() <= {"model", "sampling"}


def load(recipe: str, command: str | None) -> list[Layer]:
    """The layers of a recipe such as "gsm8k+diffu-grpo", the lowest first.

    A task's recipe holds defaults, and so lies lowest wherever it is named. Several are mixed.
    """
    parts = {name: _layers(name, command) for name in recipe.split("+")}
    settings = {name: _IMPLIED.get(name, {}) | flatten(merged(parts[name])) for name in parts}
    tasks = [name for name in parts if "task.name" in settings[name]]
    others = [name for name in parts if name not in tasks]
    for first, second in combinations(others, 2):
        for choice in sorted(_CHOICES & settings[first].keys() & settings[second].keys()):
            require(
                settings[first][choice] == settings[second][choice],
                f"the recipes {first} and {second} each choose their own {choice}: name only one of them",
            )
    beneath = _mixed({name: merged(parts[name]) for name in tasks}) if tasks[1:] else []
    return beneath + [layer for name in (others if beneath else tasks + others) for layer in parts[name]]


def _layers(name: str, command: str | None) -> list[Layer]:
    known, layers = names(command), []
    require(name in known, f"there is no recipe {name!r}: choose from {', '.join(known)}")
    paths = [folder / f"{name}.yaml" for folder in _folders(command)]
    for layer in (read_settings(path) for path in paths if path.exists()):
        layers += [*_layers(layer.pop("include"), command), layer] if "include" in layer else [layer]
    return layers


def _mixed(tasks: dict[str, Layer]) -> list[Layer]:
    """What a task's recipe says of its data stays that task's own."""
    sources: Layer = {}
    for name, layer in tasks.items():
        own = layer.pop("task")
        require(
            own.pop("name") == name,
            f"the recipe {name} has a task of its own, and cannot be joined with another task's",
        )
        sources |= {name: own} if own else {}
    return [*tasks.values(), {"task": {"name": "+".join(tasks), "sources": sources}}]


def _folders(command: str | None) -> list[Path]:
    if command in _DECODING:
        return [FOLDER / "common"]
    return [FOLDER / "common", FOLDER / command] if command and (FOLDER / command).is_dir() else []
