"""Layers of plain values, as a checked config."""

import re
from collections.abc import Sequence
from functools import cache
from types import NoneType
from typing import Any, TypeVar

import jsonargparse
import yaml

from canvasanneal.errors import InputError, one_line, require
from canvasanneal.settings import recipes
from canvasanneal.settings.nested import Layer, flatten, merged
from canvasanneal.settings.options import with_method_options
from canvasanneal.settings.paths import with_home
from canvasanneal.settings.traits import describe

Config = TypeVar("Config")


def _load_value(text: str) -> Any:
    """The parser reads every text as YAML, to which `#### 7` or `---` is nothing at all."""
    value = jsonargparse.get_loader("yaml")(text)
    return text if value is None and text.lower() != "null" else value


jsonargparse.set_loader("yaml_or_text", _load_value, exceptions=(yaml.YAMLError,))
jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)


def resolve(
    config_type: type[Config],
    beneath: Sequence[Layer],
    file: Layer | None = None,
    typed: Layer | None = None,
    file_name: str = "",
) -> Config:
    """The config that the layers give, the later ones winning."""
    config_type, settings = with_method_options(config_type, beneath, file or {}, typed or {})
    in_file = flatten(file or {}).keys() - flatten(typed or {}).keys()
    parser, settings = _parser(config_type), with_home(config_type, settings)
    for name, value in flatten(settings).items():  # to a person, 1e3 is a whole number
        if re.fullmatch(r"\d+[eE]\+?\d\d?", str(value)) and int in describe(config_type, name).kinds:
            settings = merged([settings, {name: int(float(value))}])
    _check_values(config_type, settings)
    try:
        parsed = parser.parse_object(settings, _defaults(config_type).clone(), defaults=False)
    except jsonargparse.ArgumentError as error:
        for name, value in flatten(settings).items():  # its own message can run to a dozen lines
            _check_alone(config_type, name, value, f"{file_name}: " if name in in_file else "")
        raise InputError(one_line(error)) from error
    try:
        return config_type(**parser.instantiate(parsed).as_dict())
    except ValueError as error:  # the parser wraps what an optional section refuses
        raise error.__cause__ if isinstance(error.__cause__, InputError) else error from None


def check_written(config_type: type, layer: Layer) -> None:
    """Refuse what a person wrote, and the parser would silently take for something else."""
    _check_values(config_type, layer)
    for name, value in flatten(layer).items():
        is_word = value == "None" and NoneType in describe(config_type, name).kinds and name != "prompt"
        require(not is_word, f"{name} is None: write null for no value")


def show_help(config_type: type, command: str | None, description: str | None, flag: str) -> None:
    """Print the page that `flag` asks for, and exit."""
    parser = _parser.__wrapped__(config_type)
    parser.prog, parser.description = f"canvasanneal {command or 'COMMAND'}", description
    parser.usage = "%(prog)s [--recipe NAME] [--config FILE] [--setting VALUE ...]"
    shipped = ", ".join(recipes.names(command)) or "this command has none"
    parser.add_argument("--recipe", metavar="NAME", help=f"Shipped settings, joined by '+': {shipped}.")
    over = "It overrides the recipe, which it may name; flags override both."
    parser.add_argument("--config", metavar="FILE", help=f"A YAML file of settings. {over}")
    parser.add_argument("--print_config", action="store_true", help="Print the resolved settings and exit.")
    parser.parse_args([flag])


@cache  # a table or a study resolves hundreds of runs
def _parser(config_type: type) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(exit_on_error=False, parser_mode="yaml_or_text")
    parser.add_class_arguments(config_type, as_group=False)
    return parser


@cache  # finding them takes as long as all the rest of parsing
def _defaults(config_type: type) -> jsonargparse.Namespace:
    return _parser(config_type).get_defaults()


def _check_alone(config_type: type, name: str, value: Any, source: str) -> None:
    kinds = describe(config_type, name).kinds
    require(kinds, f"{source}there is no setting {name}: --help lists them")
    try:
        _parser(config_type).parse_object(merged([{name: value}]))
    except jsonargparse.ArgumentError:
        forms = (kind.__name__ if isinstance(kind, type) else str(kind) for kind in kinds)
        wanted = " or ".join(forms).replace("NoneType", "null").replace("typing.Literal", "one of ")
        raise InputError(f"{source}{name} is {value!r}: expected {wanted}") from None


def _check_values(config_type: type, layer: Layer) -> None:
    """The parser lets any setting be empty, and takes a section's text for a file or a module to import."""
    for name, value in flatten(layer).items():
        kinds = (setting := describe(config_type, name)).kinds
        if kinds and Any not in kinds:
            require(
                value is not None or NoneType in kinds, f"{name} is empty; give it a value, or leave it out"
            )
            require(
                value is None or not setting.is_section,
                f"{name} is a section: give {name}.NAME, or a dictionary",
            )
            require(value is not True or bool in kinds, f"{name} is no switch: give it a value")
