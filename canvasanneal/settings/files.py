"""YAML files of settings."""

import re
from copy import deepcopy
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from canvasanneal.errors import InputError, require
from canvasanneal.settings.nested import Layer
from canvasanneal.storage import read_saved_text, read_text

_FREE_TEXT = ("instructions", "prompt")
_COMMENT_IN_TEXT = re.compile(r"(?![ \t]{2,}# )[ \t]+#")  # as in: End with #### and the number


class _Loader(yaml.SafeLoader):
    """Refuses the mistakes by which YAML silently changes what was written."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value) for key, _ in node.value]
        for place, (name, (key, value)) in enumerate(zip(names, node.value, strict=True)):
            line, end = f"line {key.start_mark.line + 1}", value.end_mark
            require(
                names.index(name) == place, f"{name} is set twice ({line}); keep one, with all its settings"
            )
            is_octal = value.tag.endswith(":int") and re.fullmatch(r"0\d+", value.value)
            require(not is_octal, f"{name} would be read as octal ({line}): leave out its leading zero")
            if name.endswith(_FREE_TEXT) and value.tag.endswith(":str") and not value.style:
                is_cut = _COMMENT_IN_TEXT.match(end.buffer, end.pointer)
                require(
                    not is_cut, f"{name} is cut at its #, which begins a comment ({line}): put it in quotes"
                )
        return super().construct_mapping(node, deep)


@lru_cache(128)  # a table or a study reads its recipes, and each run its own settings, again and again
def _parsed(text: str, file_name: str = "") -> Any:
    loader = _Loader(text)
    loader.name = file_name  # for its errors
    return loader.get_single_data()


def read_settings(path: Path, is_users: bool = False) -> Layer:
    """A file's settings. One that a person saved may be in any encoding."""
    text = read_saved_text(path) if is_users else read_text(path)
    try:
        settings = deepcopy(_parsed(text, path.name))
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from error
    require(isinstance(settings, dict), f"{path} must hold settings as 'name: value' lines")
    return settings


def dump(config: Any) -> str:
    """A config, or a dictionary of settings, as YAML."""
    return yaml.safe_dump(
        config if isinstance(config, dict) else asdict(config), sort_keys=False, allow_unicode=True
    )


def as_stored(config: Any) -> Layer:
    """The settings as they are read after `dump`: lists for tuples, and names for objects."""
    return deepcopy(_parsed(dump(config)))
