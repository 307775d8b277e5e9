"""Settings as plain dictionaries, nested or with dotted names."""

from collections.abc import Sequence
from typing import Any

from canvasanneal.errors import require

Layer = dict[str, Any]


def merged(layers: Sequence[Layer]) -> Layer:
    """The layers as one nested layer. The later ones win."""
    whole: Layer = {}
    for path, value in (entry for layer in layers for entry in layer.items()):
        name, *inner = str(path).split(".")
        for part in reversed(inner):
            value = {part: value}
        whole[name] = _over(whole.get(name), value, name)
    return whole


def flatten(settings: Layer, prefix: str = "") -> Layer:
    """Each setting under its dotted name."""
    flat: Layer = {}
    for name, value in settings.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def describe_changes(old: Layer, new: Layer) -> str:
    """What has become of the settings in `old`, in words. Empty if nothing has changed."""
    now = flatten(new)
    return "; ".join(
        f"other {name.removesuffix('_sha256')}"
        if name.endswith("_sha256")
        else f"{name} was {was} and is now {now.get(name)}"
        for name, was in flatten(old).items()
        if now.get(name) != was
    )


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
