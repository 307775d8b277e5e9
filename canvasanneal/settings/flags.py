"""The words of a command line, as a layer."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from canvasanneal.errors import require
from canvasanneal.settings.files import read_settings
from canvasanneal.settings.nested import Layer
from canvasanneal.settings.traits import Setting, describe

_NAMED_ONCE = {"recipe": "join recipes with +", "config": "name one file"}


def split_flags(config_type: type, argv: Sequence[str]) -> Layer:
    """Each `--a.b value` or `--a.b=value` by its dotted name. A flag with no value is true."""
    flags: Layer = {}
    words = list(argv)
    while words:
        flag, is_joined, text = words.pop(0).partition("=")
        require(flag.startswith("--"), f"{flag!r} follows no flag; a value with spaces needs quotes")
        setting, value = describe(config_type, name := flag[2:]), True
        if is_joined or (words and not words[0].startswith("--")):
            value = _value(text if is_joined else words.pop(0), setting)
        # Repeating one of these looks like adding to it, but would drop the first.
        if how := "give a list, as [a,b]" if list[str] in setting.kinds else _NAMED_ONCE.get(name):
            require(flags.get(name, value) == value, f"{flag} is given twice: {how}")
        flags[name] = value
    return flags


def _value(text: str, setting: Setting) -> Any:
    """Text is left for the parser, unless it decides how layers are merged or has no type to be read by."""
    if setting.is_section and text.endswith((".yaml", ".yml")):
        return read_settings(Path(text).expanduser(), is_users=True)
    with suppress(ValueError, yaml.YAMLError):
        if text == "null" or bool in setting.kinds or setting.is_section:
            return yaml.safe_load(text)
        if Any in setting.kinds:
            return json.loads(text)
    return text
