"""What a setting is, said at its field as in `field(default=None, metadata=FREE | PATH)`.

A section's traits hold for all of its settings. One with no trait, or in no class, decides the result.
"""

from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from canvasanneal.settings.nested import Layer, flatten

Trait = dict[str, Any]

FREE = {"free": True}
"""A setting that leaves the result as it is: it may change on resuming, and does not split a method."""
MAY_GROW = {"may_grow": True}
"""A setting of a run's length, which resuming may extend."""
FREE_IN_EVALUATION = {"free_in_evaluation": True}
"""The jobs of one evaluation may differ in it: it leaves a reply as it is, or a hash stands for it."""
ON_THE_CURVE = {"on_the_curve": True}
"""An evaluation is marked on its run's accuracy curve only if the two share it."""
INHERITED = {"inherited": True}
"""Every command that is given `--run` takes it from that run."""
OF_ONE_RUN = {"of_one_run": True}
"""A setting that is no part of the way to train that a new run takes from `--run`."""
OF_ONE_CALL = {"of_one_call": True}
"""A setting whose stored value not even a resumed run takes."""
PATH = {"path": True}
"""A setting that may name a file or folder."""
ROWS = {"rows": True}
"""A setting that from Python may be the rows themselves."""
CODE = {"code": True}
"""A setting that may name the user's code, and from Python be the object itself."""


class Setting(NamedTuple):
    kinds: tuple[Any, ...]
    """The types that it takes. A name that no class lists has none."""
    traits: Trait

    def has(self, *traits: Trait) -> bool:
        """Whether it has any of them."""
        return any(trait.items() <= self.traits.items() for trait in traits)

    @property
    def is_section(self) -> bool:
        return any(is_dataclass(kind) or get_origin(kind) is dict for kind in self.kinds)


@cache
def describe(config_type: type, name: str) -> Setting:
    """The setting of that dotted name. The parser also takes NAME+, to add to a list."""
    parent, _, key = name.removesuffix("+").rpartition(".")
    kinds, traits = describe(config_type, parent) if parent else ((config_type,), {})
    hint = Any if Any in kinds else None
    for kind in kinds:
        if get_origin(kind) is dict:
            hint = get_args(kind)[1]
        elif is_dataclass(kind) and (own := {each.name: each for each in fields(kind)}.get(key)):
            hint, traits = get_type_hints(kind)[key], traits | dict(own.metadata)
    is_union = get_origin(hint) in (Union, UnionType)
    return Setting(get_args(hint) if is_union else (hint,) if hint else (), traits)


def having(config_type: type, settings: Layer, *traits: Trait) -> Layer:
    """The settings that have any of the traits, by dotted name."""
    return {
        name: each for name, each in flatten(settings).items() if describe(config_type, name).has(*traits)
    }


def without(config_type: type, settings: Layer, *traits: Trait, prefix: str = "") -> Layer:
    """The settings that have none of the traits, nested as they were."""
    return {
        key: without(config_type, each, *traits, prefix=f"{prefix}{key}.") if isinstance(each, dict) else each
        for key, each in settings.items()
        if not describe(config_type, f"{prefix}{key}").has(*traits)
    }
