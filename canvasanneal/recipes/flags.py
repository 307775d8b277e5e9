"""Flags that the parser would take, silently, for something else than was meant."""

import dataclasses
from collections.abc import Sequence
from typing import Any, get_args, get_origin, get_type_hints

from canvasanneal.errors import require
from canvasanneal.recipes.reading import WHOLE_POWER

# Repeating one of these looks like adding to it, but would drop the first.
_GIVEN_ONCE = {
    "recipe": "join recipes with +",
    "config": "name one file",
    "rewards": "give a list, as [a.py:f,b.py:g]",
    "callbacks": "give a list, as [a.py:f,b.py:g]",
}


def as_meant(config_type: type, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The words for the parser and, as a layer, the flags within labelled or optional sections.

    The parser cannot lay those over what a recipe, file or run has set in the same section.
    """
    words, inner, seen = list[str](), dict[str, str](), dict[str, str]()
    rest = list(argv)
    while rest:
        flag, joined, value = (word := rest.pop(0)).partition("=")
        if not flag.startswith("--") or not (joined or (rest and not rest[0].startswith("--"))):
            words.append(word)
            continue
        name, value = flag[2:], value if joined else rest.pop(0)
        *sections, hint = _hints(config_type, name.split("."))
        if how := _GIVEN_ONCE.get(name.rpartition(".")[2]):
            require(seen.setdefault(name, value) == value, f"{flag} is given twice: {how}")
        kinds = get_args(hint) or (hint,)
        require(value != "None" or type(None) not in kinds or name == "prompt", f"{flag} is None: write null")
        if int in kinds and WHOLE_POWER.fullmatch(value):
            value = str(int(float(value)))
        if any(dataclasses.is_dataclass(kind) for section in sections for kind in get_args(section)):
            inner[name] = value
        else:
            words += [f"{flag}={value}"] if joined else [flag, value]
    return words, inner


def _hints(kind: Any, path: list[str]) -> list[Any]:
    """The type of each part of a dotted name; None for an unknown one."""
    hints = []
    for part in path:
        section = next(filter(dataclasses.is_dataclass, get_args(kind) or [kind]), None)
        if get_origin(kind) is dict:
            kind = get_args(kind)[1]
        else:
            kind = get_type_hints(section).get(part) if section else None
        hints.append(kind)
    return hints
