"""A user's own function, class or object: named by an import path, or given from Python."""

import importlib
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any, Self

from canvasanneal.errors import InputError, one_line, require


class Given(str):
    """A name that carries its object. A copy is the bare name, so stored settings hold only text."""

    value: Any

    def __new__(cls, name: str, value: Any) -> Self:
        given = super().__new__(cls, name)
        given.value = value
        return given

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def is_own(name: str) -> bool:
    """Whether a setting names the user's own object, and not a built-in one."""
    return ":" in name or name.startswith("<")


def import_object(path: str, setting: str) -> Any:
    """The object at `file.py:name`, `module:name` or `module.name`. The current folder is searched."""
    if isinstance(path, Given):
        return path.value
    require(
        not path.startswith("<"),
        f"{setting}: {path} was passed from Python; pass it again, or name it as file.py:name",
    )
    location, _, name = path.rpartition(":")
    try:
        if location.endswith(".py"):
            path = f"{_import_file(Path(location).expanduser())}:{name}"
        require(not path.endswith(".py"), "name something in the file, as file.py:name")
        _search(Path.cwd())
        return pkgutil.resolve_name(path)
    except InputError as error:
        raise InputError(f"{setting}: cannot import {location or path}: {error}") from None
    except Exception as error:  # importing runs the user's code
        raise InputError(f"{setting}: cannot import {path}: {describe(error)}") from error


def source_file(path: str) -> Path | None:
    """The file from which `import_object` takes an object, found without running it."""
    location = path.rpartition(":")[0] or path.rpartition(".")[0]
    if path.startswith("<") or location.endswith(".py"):
        file = Path(location).expanduser()
        return file if file.is_file() else None
    module = Path(*location.split("."))
    found = (Path(folder, f"{module}{end}") for folder in (*sys.path, ".") for end in ("/__init__.py", ".py"))
    return next(filter(Path.is_file, found), None)


def describe(error: BaseException) -> str:
    """An error in the user's code, with its innermost place, in one line."""
    ours = (str(Path(__file__).parent), pkgutil.__file__, str(Path(importlib.__file__).parent), "<")
    frames = traceback.extract_tb(error.__traceback__)
    places = [f" ({each.filename}:{each.lineno})" for each in frames if not each.filename.startswith(ours)]
    return f"{type(error).__name__}: {one_line(error)}".strip()[:300] + "".join(places[-1:])


def _import_file(file: Path) -> str:
    require(file.is_file(), "no such file")
    _search(file.resolve().parent)
    found = getattr(importlib.import_module(file.stem), "__file__", None)
    require(found and file.samefile(found), f"another module is called {file.stem}; rename the file")
    return file.stem


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's file cannot displace a library
