"""A recipe's or a run's decoding gives way to the user's, which it would otherwise overrule or contradict."""

from collections.abc import Collection, Sequence

from canvasanneal.settings.nested import Layer, flatten


def displaced(given: Layer) -> set[str]:
    """The names of the settings that cannot hold beside those given, which are by dotted name."""
    names: set[str] = set()
    if "sampling.steps" in given:
        names |= {"sampling.tokens_per_step", "sampling.threshold", "sampling.steps_per_canvas"}
    if given.get("sampling.tokens_per_step"):
        names.add("sampling.threshold")
    if given.get("sampling.threshold") is not None:
        names.add("sampling.remasking")
    if given.get("sampling.causal") or given.get("sampling.remasking", "low_confidence") != "low_confidence":
        names |= {"sampling.threshold", "sampling.editing_threshold"}
    return names


def leaving_out(layers: Sequence[Layer], names: Collection[str]) -> list[Layer]:
    """The layers without those settings."""
    return [{name: value for name, value in flatten(layer).items() if name not in names} for layer in layers]
