"""What every command shares: settings from recipes, files and flags, and errors in one line."""

import dataclasses
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import jsonargparse

from canvasanneal import recipes
from canvasanneal.errors import InputError, RunError, Stopped, one_line, require
from canvasanneal.recipes.flags import as_meant
from canvasanneal.recipes.paths import with_home
from canvasanneal.recipes.reading import read_own
from canvasanneal.runs import upgrade
from canvasanneal.runs.defaults import (
    begun_by,
    for_new_run,
    over_resumed_run,
    run_defaults,
    training_defaults,
)
from canvasanneal.runs.folder import SETTINGS, SavedRun, is_run

Config = TypeVar("Config")
Layer = dict[str, Any]
Fallback = Callable[[Layer], list[Layer]]

_EXIT_CODES = {InputError: 2, RunError: 1, Stopped: 143}
_PARSER_WORDING = {
    r"Unable to load config.*": "this is a section; give one of the settings that --help lists under it",
    r"Does not validate against any of the Union subtypes Subtypes: (.*?) Errors: .* Given value:": (
        r"Expected one of \1. Got value:"
    ),
    r"Problem with given class_path '[\w.]+': ": "",
    r'Parser key "([^"]+)"': r"\1",
    r"(task\.(?:held_out|sources)): (?:Expected a dot|Unexpected import|No module|module '|Not a valid).*": (
        r"\1: each label takes settings, as in \1.hard.eval_data hard.jsonl or \1.math.name math"
    ),
    r"<class 'NoneType'>": "null",
    r"<class '([\w.]+)'>": r"\1",
}

jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)


def run(
    config_type: type[Config],
    action: Callable[[Config], object],
    argv: Sequence[str] | None = None,
    *,
    description: str | None = None,
    command: str | None = None,
    fallback: Fallback | None = None,
) -> None:
    """Call `action` with the settings on the command line.

    `command` selects that command's part of a recipe. `fallback` is given the typed flags, by dotted name,
    when there is neither a recipe nor a file, and returns the settings to lay beneath them.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample in another script must not end a run
    if os.environ.get("RANK", "0") != "0":
        logging.getLogger("canvasanneal").setLevel(logging.ERROR)  # the leading rank gives the same warnings
    try:
        argv = sys.argv[1:] if argv is None else argv
        action(_parse(config_type, argv, description, command, fallback))
    except (InputError, RunError, Stopped) as error:
        label = "stopped" if isinstance(error, Stopped) else "error"
        print(f"{label}: {one_line(error)}", file=sys.stderr)
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
    except KeyboardInterrupt:
        sys.exit(130)


def resolve(config_type: type[Config], layers: Sequence[Layer]) -> Config:
    """Settings from dictionaries, nested or with dotted names, the later ones winning."""
    parser = _kept_parser(config_type)
    return _instantiate(config_type, parser, _stack(config_type, parser, layers))


def resumed_settings(flags: Layer) -> list[Layer]:
    """A fallback with which `--output FOLDER --resume` needs no other flag."""
    saved = Path(flags.get("output") or "").expanduser() / SETTINGS
    return [recipes.read(saved)] if flags.get("resume") and flags.get("output") and saved.is_file() else []


def training_settings(flags: Layer, command: str) -> list[Layer]:
    """The same for train and sft, from any folder, and where `--run FOLDER` needs no other flag either."""
    if flags.get("resume") and flags.get("output") and is_run(flags["output"]):
        return [begun_by(command, flags["output"]).settings]
    return training_defaults(SavedRun.open(flags["run"]), command) if flags.get("run") else []


def _parse(
    config_type: type[Config],
    argv: Sequence[str],
    description: str | None,
    command: str | None,
    fallback: Fallback | None,
) -> Config:
    parser = _parser(config_type, description, command)
    add = parser.add_argument
    shipped = ", ".join(recipes.names(command)) or "this command has none"
    add("--recipe", metavar="NAME", help=f"Shipped settings, joined by '+': {shipped}.")
    add(
        "--config",
        metavar="FILE",
        help="A YAML file of settings. It overrides the recipe, which it may name; flags override both.",
    )
    add("--print_config", type=bool, default=False, help="Print the resolved settings and exit.")
    # The `deepspeed` launcher passes this as well as LOCAL_RANK, which is what we read.
    argv = _with_switch_values(parser, [word for word in argv if not word.startswith("--local_rank=")])
    argv, inner = as_meant(config_type, argv)
    try:
        flags = dict(recipes.flatten(parser.parse_args(argv, defaults=False).as_dict())) | inner
        file = _read_file(config_type, parser, flags["config"], command) if flags.get("config") else {}
        names = [str(name) for name in (flags.get("recipe"), file.pop("recipe", None)) if name]
        recipe = recipes.load("+".join(names), command) if names else []
        if names or flags.get("config") or not fallback:
            layers = [*over_resumed_run(command, recipe, file, flags), file]
        else:
            layers = fallback(flags)
        layers = [run_defaults(config_type, recipe, file, flags), *layers, inner]
        settings = parser.parse_args(argv, namespace=_stack(config_type, parser, layers))
    except jsonargparse.ArgumentError as error:
        raise _reworded(error) from error
    for key in ("recipe", "config", "print_config"):
        settings.pop(key, None)
    config = _instantiate(config_type, parser, settings)
    if flags.get("print_config"):
        print(recipes.dump(config), end="")
        sys.exit(0)
    return config


def _parser(
    config_type: type, description: str | None = None, command: str | None = None
) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(
        prog=f"canvasanneal {command or 'COMMAND'}",
        usage="%(prog)s [--recipe NAME] [--config FILE] [--setting VALUE ...]",
        description=description,
        exit_on_error=False,
        allow_abbrev=False,
    )
    parser.add_class_arguments(config_type, as_group=False)
    return parser


# A table or a study resolves hundreds of runs.
_kept_parser: Callable[[type], jsonargparse.ArgumentParser] = cache(_parser)


def _with_switch_values(parser: jsonargparse.ArgumentParser, argv: list[str]) -> list[str]:
    """Read `--resume` as `--resume=true`, while `--resume false` keeps its meaning."""
    switches = {f"--{key}" for key, value in parser.get_defaults().items() if isinstance(value, bool)}
    return [
        f"{word}=true" if word in switches and following.lower() not in ("true", "false") else word
        for word, following in zip(argv, [*argv[1:], ""], strict=False)
    ]


def _read_file(
    config_type: type, parser: jsonargparse.ArgumentParser, name: str, command: str | None
) -> Layer:
    layer = read_own(path := Path(name).expanduser())
    if path.name == SETTINGS and (is_run(path.parent) or (path.parent / "evaluation.json").exists()):
        upgrade.check_version(layer, path)
        layer = upgrade.settings(layer)
        if command in ("train", "sft"):
            layer = for_new_run(layer)
    try:
        require(not {"config", "print_config"} & set(layer), "config and print_config are flags only")
        named = recipes.load(str(layer["recipe"]), command) if "recipe" in layer else []
        _stack(config_type, parser, [*named, {key: layer[key] for key in layer if key != "recipe"}])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return layer


def _stack(
    config_type: type, parser: jsonargparse.ArgumentParser, layers: Sequence[Layer]
) -> jsonargparse.Namespace:
    try:
        settings = parser.parse_object(recipes.merged(layers), parser.get_defaults())
    except jsonargparse.ArgumentError as error:
        raise _reworded(error) from error
    _refuse_empty(config_type, settings)
    return settings


def _refuse_empty(config_type: type, settings: jsonargparse.Namespace, prefix: str = "") -> None:
    """The parser lets a file leave any setting empty, whatever its type."""
    for name, kind in get_type_hints(config_type).items():
        value = settings.get(name, ...)
        require(
            value is not None or type(None) in get_args(kind),
            f"{prefix}{name} is empty; give it a value, or leave it out",
        )
        if isinstance(kind, type) and dataclasses.is_dataclass(kind) and value is not ...:
            _refuse_empty(kind, value, f"{prefix}{name}.")


def _reworded(error: jsonargparse.ArgumentError) -> InputError:
    message = one_line(error)
    for pattern, replacement in _PARSER_WORDING.items():
        message = re.sub(pattern, replacement, message)
    return InputError(message)


def _instantiate(
    config_type: type[Config], parser: jsonargparse.ArgumentParser, settings: jsonargparse.Namespace
) -> Config:
    return with_home(config_type(**parser.instantiate(settings).as_dict()))
