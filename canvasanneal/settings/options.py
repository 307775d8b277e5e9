"""The settings that depend on which objective and guidance are chosen."""

import logging
from collections.abc import Sequence
from dataclasses import field, fields, make_dataclass
from functools import cache
from typing import Any

from canvasanneal.plugins import Given
from canvasanneal.runs.upgrade import SHARED_OPTIONS
from canvasanneal.settings.nested import Layer, flatten, merged
from canvasanneal.settings.traits import describe

logger = logging.getLogger(__name__)


def with_method_options(
    config_type: Any, beneath: Sequence[Layer], file: Layer, typed: Layer
) -> tuple[Any, Layer]:
    """A config type with the chosen methods' options, and the layers as one, less other methods' options."""
    layers, settings = [flatten(layer) for layer in (*beneath, file)], merged([*beneath, file, typed])
    for section in ("objective", "guidance"):
        given, choice = settings.get(section), f"{section}.name"
        if not (describe(config_type, choice).kinds and isinstance(given, dict)):
            continue
        if isinstance(name := given.get("name"), str):
            from canvasanneal.methods import loading  # it needs torch, which --help does not wait for

            config_type = _with_section(config_type, section, loading.section_type(section, name))
        is_object = isinstance(name, Given)  # whose stored name may be another's too
        others = (layer for layer in layers if choice in layer and (is_object or layer[choice] != name))
        of_others = set().union(*others)
        for key, value in flatten({section: given}).items():
            is_default = key in SHARED_OPTIONS and SHARED_OPTIONS[key] == value
            may_go = key not in flatten(typed) and (key in of_others or key in SHARED_OPTIONS)
            if not describe(config_type, key).kinds and (is_default or may_go):
                given = settings[section] = {own: given[own] for own in given if own != key.split(".")[1]}
                if not is_default:
                    logger.warning("%s is left out: this run's %s has no such option", key, section)
    return config_type, settings


@cache
def _with_section(config_type: type, section: str, kind: type) -> type:
    traits = next(each.metadata for each in fields(config_type) if each.name == section)
    own = section, kind, field(default_factory=kind, metadata=traits)
    return make_dataclass(config_type.__name__, [own], bases=(config_type,), frozen=True)
