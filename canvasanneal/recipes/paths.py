"""The settings that name files and folders."""

# ruff: noqa: PTH110, PTH111  # pathlib would respell a value that is no path, or raise on it

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from canvasanneal.errors import require

Config = TypeVar("Config")

# By the last part of their names, in any section.
_WRITTEN = {"output"}
_READ = {"run", "baseline", "path", "adapter", "student", "design", "harness", "deepspeed_config"}
_DATA = {"train_data", "eval_data", "traces"}
_CODE = {"name", "rewards", "callbacks"}


def with_home(settings: Config) -> Config:
    """With `~` as the home folder. Code keeps its spelling, by which it is known, until it is imported."""

    def expand(name: str, value: str) -> str:
        require(
            not re.search(r"[\x00-\x1f]", value),
            f"{name} is {value!r}: in double quotes a backslash begins an escape, so use single quotes or /",
        )
        return os.path.expanduser(value)

    return _changed(settings, _WRITTEN | _READ | _DATA, expand)


def as_seen_from(
    settings: dict[str, Any], folders: Sequence[Path], *, always: bool = False
) -> dict[str, Any]:
    """Settings that were given in one of `folders`, with paths that lead to the same files from here.

    A path that already does so keeps its spelling, unless `always`.
    """

    def locate(name: str, value: str) -> str:
        head, colon, rest = value.partition(":")  # as in file.py:function and folder:config:split
        if value == "generated" or (name.rpartition(".")[2] in _CODE and not head.endswith(".py")):
            return value
        for folder in folders:
            for given, tail in ((value, ""), (head, colon + rest)):
                if given and os.path.exists(found := folder / os.path.expanduser(given)):
                    is_here = os.path.realpath(found) == os.path.realpath(os.path.expanduser(given))
                    return value if is_here and not always else os.path.realpath(found) + tail
        return value

    return _changed(settings, _READ | _DATA | _CODE, locate)


def _changed(value: Any, names: set[str], change: Callable[[str, str], str], name: str = "") -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_changed(vars(value), names, change, name))
    if isinstance(value, dict):
        return {
            key: _changed(each, names, change, f"{name}.{key}".lstrip(".")) for key, each in value.items()
        }
    if isinstance(value, list):
        return [_changed(each, names, change, name) for each in value]
    is_path = isinstance(value, str) and re.split(r"[./]", name)[-1] in names
    return change(name, value) if is_path else value
