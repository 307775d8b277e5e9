"""The settings that name files and folders."""

# ruff: noqa: PTH110, PTH111  # pathlib would respell a value that is no path, or raise on it

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from canvasanneal.errors import require
from canvasanneal.settings.nested import Layer
from canvasanneal.settings.traits import CODE, OF_ONE_CALL, PATH, describe


def with_home(config_type: type, settings: Layer) -> Layer:
    """The settings with `~` written out. Code is known by its spelling, and keeps it until it is imported."""

    def expand(name: str, value: str) -> str:
        if not describe(config_type, name).has(PATH):
            return value
        require(
            not re.search(r"[\x00-\x1f]", value),
            f"{name} is {value!r}: in double quotes a backslash begins an escape, so use single quotes or /",
        )
        return os.path.expanduser(value)

    return _changed(settings, expand)


def as_seen_from(config_type: type, settings: Layer, folders: Sequence[Path], always: bool = False) -> Layer:
    """Settings that were given in one of `folders`, with paths that lead to the same files from here.

    A path that already does so keeps its spelling, unless `always`.
    """

    def locate(name: str, value: str) -> str:
        head, colon, rest = value.partition(":")  # as in file.py:function and folder:config:split
        setting = describe(config_type, name)
        is_file = setting.has(PATH) or (setting.has(CODE) and head.endswith(".py"))
        for folder in folders if is_file and not setting.has(OF_ONE_CALL) and value != "generated" else ():
            for given, tail in ((value, ""), (head, colon + rest)):
                if given and os.path.exists(found := folder / os.path.expanduser(given)):
                    is_here = os.path.realpath(found) == os.path.realpath(os.path.expanduser(given))
                    return value if is_here and not always else os.path.realpath(found) + tail
        return value

    return _changed(settings, locate)


def _changed(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _changed(each, change, f"{name}.{key}".lstrip(".")) for key, each in value.items()}
    if isinstance(value, list):
        return [_changed(each, change, name) for each in value]
    return change(name, value) if isinstance(value, str) else value
