"""Objectives and guidances by name, and the settings that each brings with it."""

import copy
import pkgutil
from dataclasses import MISSING, fields, is_dataclass, make_dataclass
from functools import cache
from importlib import import_module
from typing import Any, get_type_hints

import yaml

from canvasanneal.errors import InputError, require
from canvasanneal.methods import Guidance, Objective, guidances, objectives
from canvasanneal.plugins import describe, import_object, is_own
from canvasanneal.rl.config import GuidanceConfig, ObjectiveConfig, RatioConfig, ReplayConfig
from canvasanneal.settings.bounds import Checked

OBJECTIVES, GUIDANCES = (
    sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(package.__path__))
    for package in (objectives, guidances)
)


def get_objective(name: str) -> Objective:
    objective = _find("objective", name, OBJECTIVES)
    require(isinstance(objective, Objective), f"objective.name: {name} is not a canvasanneal.Objective")
    return objective


def get_guidance(name: str) -> Guidance:
    """A copy of the guidance, so that one run's state does not reach the next."""
    found = _find("guidance", name, GUIDANCES)
    guidance = found() if isinstance(found, type) and issubclass(found, Guidance) else copy.copy(found)
    require(isinstance(guidance, Guidance), f"guidance.name: {name} is not a canvasanneal.Guidance")
    guidance.state = copy.deepcopy(guidance.state)
    return guidance


def section_type(section: str, name: str) -> type:
    """The dataclass of the `objective` or `guidance` settings, where the method has that name."""
    if section == "guidance":
        return _with_options(section, (GuidanceConfig,), get_guidance(name).options)
    objective = get_objective(name)
    bases = (RatioConfig,) * objective.has_ratio + (ReplayConfig,) * objective.replays
    return _with_options(section, (*bases, ObjectiveConfig), objective.options)


def _find(section: str, name: str, built_in: list[str]) -> Any:
    if is_own(name):
        return import_object(name, f"{section}.name")
    require(
        name in built_in,
        f"{section}.name is {name!r}: choose from {', '.join(built_in)}, or give your own as file.py:NAME",
    )
    return getattr(import_module(f"{__package__}.{section}s.{name.replace('-', '_')}"), section.upper())


@cache
def _with_options(section: str, bases: tuple[type[Checked], ...], options: Any) -> type:
    """A subclass of `bases` that also has the fields of `options`, with their help texts."""
    title = {"__doc__": bases[0].__doc__}
    if options is None:
        return make_dataclass(bases[0].__name__, [], bases=bases, frozen=True, namespace=title)
    is_class = isinstance(options, type) and is_dataclass(options)
    require(is_class, f"the {section}'s options must be a dataclass, not {options!r}")
    hints, copies = get_type_hints(options), []
    for each in (each for each in fields(options) if each.init):
        has_default = each.default is not MISSING or each.default_factory is not MISSING
        require(has_default, f"{section}.{each.name} needs a default in the {section}'s options")
        require(each.name != "name", f"the {section} cannot have an option called name")
        copies.append((each.name, hints[each.name], copy.copy(each)))

    def validate(self: Any) -> None:
        bases[0].__post_init__(self)
        given = {name: getattr(self, name) for name, *_ in copies}
        for name, value in given.items():
            try:
                yaml.safe_dump(value)
            except yaml.YAMLError:
                raise InputError(f"{section}.{name} cannot be stored: use numbers, text or lists") from None
        try:
            made = options(**given)
        except InputError:
            raise
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(f"the {section}'s options: {describe(error)}") from None
        vars(self).update(getattr(made, "__dict__", {}) | given)  # with what its __post_init__ derived

    frozen = make_dataclass("Frozen", copies, bases=bases, frozen=True, namespace={"__post_init__": validate})
    # A dataclass cannot inherit from one that is not frozen, but a plain class can.
    return type(bases[0].__name__, (frozen, options), title)
