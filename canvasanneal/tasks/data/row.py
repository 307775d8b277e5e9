"""One row of data, which knows where it came from and refuses values that are in doubt."""

import json
import math
import re
import reprlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, Self

from canvasanneal.errors import InputError, require

MAX_FIELD_CHARS = 1_000_000
MAX_DEPTH = 100

_EITHER_MARK = {
    ";": re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}"),
    "\t": re.compile(r"-?[1-9]\d{0,2},\d{3}"),
}
_SCIENTIFIC = re.compile(r"-?\d(?:\.\d+)?e[-+]\d\d")  # Python's 1e-05, which in LaTeX is e - 5
_ROUNDED = re.compile(r"-?\d\.\d{5}E\+\d\d")  # how a spreadsheet saves a long number
_NO_VALUE = {
    "nan",
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "null",
    "none",
    "\\n",
}  # as pandas, R, Excel and SQL write it
# A LaTeX command whose backslash and first letter were read as one control character. Tabs and line ends
# have honest uses, so they count only before what is no word, or in the middle of a formula.
_LOST_BACKSLASH = re.compile(
    r"""[\a\b\f\v][a-zA-Z]
    | \t(?:imes|heta|riangle\w*|ilde|herefore|(?:frac|binom)(?=[{\d])|ext[a-z]*(?=[ ]?\{))(?![a-zA-Z])
    | \to(?=[\d\\])
    | \t(?:(?<=[$({=+\d]\t)|(?<=\S[ ]\t)|(?<![\s\S]\t))(?:o|an|anh|au|op)(?![a-zA-Z])
    | \r(?:ight\w*|ho|angle|floor|ceil|[vV]ert|m)(?![a-zA-Z])
    | \n(?:abla|otin|leq|geq|eq(?=\d|[ ][-\w\\]))(?![a-zA-Z])
    | \A\n(?:u|e|eg|ot)(?![a-zA-Z)])
    | \n(?:(?<=\$\n)u(?=[$_^])|(?<=\S[ ]\n)e(?=[ ][-\d\\]))""",
    re.VERBOSE,
)


class Spelled(float):
    """A number that remembers how its file wrote it. A copy is the bare number."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[float]]:
        return float, (float(self),)


class DataRow:
    """Fields by name, whatever their letter case. Given several names, the first present is used.

    A name with dots, such as reward_model.ground_truth, reaches into a field's objects and lists.
    """

    is_users = True
    """False for text that the user cannot mend, which is taken as it is."""

    def __init__(self, fields: Any, source: str, delimiter: str = "", padded: Collection[str] = ()) -> None:
        if not isinstance(fields, dict):
            raise InputError(f"{source}: expected an object with named fields, found {reprlib.repr(fields)}")
        self.source, self.delimiter, self._written, self._padded = source, delimiter, fields, padded
        self.fields = {field_key(name): value for name, value in fields.items()}
        require(len(self.fields) == len(fields), f"{source}: two fields have the same name")
        for name, value in self.fields.items():
            if _holds_values(value) and any(depth > MAX_DEPTH for depth, _ in _levels(value)):
                raise self.error(name, f"at most {MAX_DEPTH} levels of nesting")

    def as_written(self) -> dict[str, Any]:
        """Every field, under its name in the file's own letter case."""
        return {str(name).strip(): value for name, value in self._written.items()}

    def lists(self, *names: str) -> bool:
        """Whether there is such a field, even an empty one."""
        return any(self._reach(name) in self.fields for name in names)

    def has(self, *names: str) -> bool:
        return any(not _is_blank(self.fields.get(self._reach(name))) for name in names)

    def get(self, *names: str) -> Any:
        return self.fields[self._name(names)]

    def text(self, *names: str) -> str:
        """A text or a number, as text without outer spaces and with plain line ends."""
        value = self.get(*names)
        if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
            raise self.error(names, "text")
        if isinstance(value, float) and not math.isfinite(value):
            raise self.error(names, "text or a finite number")
        written = value.spelling if isinstance(value, Spelled) else str(value)
        text = written.replace("\r\n", "\n").strip()
        if len(text) > MAX_FIELD_CHARS:
            raise self.error(names, f"at most {MAX_FIELD_CHARS:,} characters")
        self.check_text(names, written)
        return text

    def optional_text(self, *names: str) -> str | None:
        """None too where a table program has marked the value as missing."""
        for name in filter(self.has, names):
            if str(self.get(name)).strip().lower() not in _NO_VALUE:
                return self.text(name)
        return None

    def numeral(self, *names: str) -> str:
        """The text of a field that holds a number, unless a spreadsheet has left its value in doubt."""
        text = self.text(*names)
        if self.delimiter in _EITHER_MARK and _EITHER_MARK[self.delimiter].fullmatch(text):
            raise self.error(
                names,
                "a number that reads one way, since files with semicolons or tabs often mark decimals with "
                "a comma: write 1234 or 1.2340",
            )
        if self.delimiter and _ROUNDED.fullmatch(text):
            raise self.error(
                names, "every digit; a spreadsheet keeps them if the column is formatted as text"
            )
        return f"{Decimal(text):f}" if _SCIENTIFIC.fullmatch(text) else text

    def is_padded(self, name: str) -> bool:
        """Whether a table has given each of the field's objects the keys of all the others, as nulls."""
        return not {field_key(name), field_key(name).partition(".")[0]}.isdisjoint(self._padded)

    def structure(self, name: str) -> Any:
        """A field that may hold objects, unless a table has left their keys in doubt."""
        if self.is_padded(name) and _has_null_entry(self.get(name)):
            raise self.error(
                name, "JSON as text, since a table gives each object the keys of all the others, as nulls"
            )
        return self.get(name)

    def check_text(self, names: str | tuple[str, ...], value: Any) -> None:
        """Refuse a field in which a wrong escape has damaged any text."""
        for text in texts_in(value):
            try:
                text.encode()
            except UnicodeEncodeError:
                raise self.error(names, "whole Unicode characters, not half of an escaped pair") from None
            if self.is_users and (advice := lost_backslash(text)):
                raise self.error(names, advice)

    def error(self, names: str | tuple[str, ...], expected: str) -> InputError:
        name = self._name((names,) if isinstance(names, str) else names)
        found = reprlib.repr(self.fields[name])
        return InputError(f"{self.source}: field {name!r} is {found}; expected {expected}")

    def missing(self, names: tuple[str, ...], advice: str = "") -> InputError:
        wanted = " or ".join(map(repr, names))
        found = ", ".join(map(reprlib.repr, self.fields))[:200] or "no fields"
        message = f"{self.source}: no field {wanted}; the fields are named {found}"
        message += " (by the file's first line)" if self.delimiter else ""
        return InputError(f"{message}; {advice}" if advice else message)

    def _name(self, names: tuple[str, ...]) -> str:
        for name in map(self._reach, names):
            if not _is_blank(self.fields.get(name)):
                return name
        if present := [name for name in names if self.lists(name)]:
            raise InputError(f"{self.source}: field {present[0]!r} is empty")
        raise self.missing(names)

    def _reach(self, name: str) -> str:
        """The name's key, under which a nested value is put among the fields."""
        if (key := field_key(name)) in self.fields or "." not in key:
            return key
        value: Any = self.fields
        with suppress(KeyError, ValueError, RecursionError):
            for step in key.split("."):
                value = json.loads(value, parse_float=Spelled) if isinstance(value, str) else value
                value = dict(enumerate(value)) if isinstance(value, list) else value
                inside = value.items() if isinstance(value, dict) else ()
                value = {field_key(place): item for place, item in inside}[step]
            self.fields[key] = value
        return key


def field_key(name: Any) -> str:
    return str(name).strip().lower()


def as_json(value: Any) -> str:
    """With every number as it was written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return (
        value.spelling if isinstance(value, Spelled) else json.dumps(value, ensure_ascii=False, default=str)
    )


def lost_backslash(text: str) -> str | None:
    """What was expected instead, if the text shows LaTeX that was typed with single backslashes."""
    if not (found := _LOST_BACKSLASH.search(text)):
        return None
    command = "\\" + "abtnvfr"[ord(found[0][0]) - ord("\a")] + found[0][1:]
    return f"two backslashes in LaTeX: in JSON and Python, {command} begins with a control character"


def texts_in(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [item for _, items in _levels(value) for item in items if isinstance(item, str)]


def _levels(value: Any) -> Iterator[tuple[int, list[Any]]]:
    """The values at each depth in turn, without recursion."""
    depth, items = 0, [value]
    while items:
        yield depth, items
        inner = (item.values() if isinstance(item, dict) else item for item in items if _holds_values(item))
        depth, items = depth + 1, [each for values in inner for each in values]


def _holds_values(value: Any) -> bool:
    return isinstance(value, list | tuple | dict)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _has_null_entry(value: Any) -> bool:
    if isinstance(value, dict):
        return any(item is None or _has_null_entry(item) for item in value.values())
    return isinstance(value, list) and any(map(_has_null_entry, value))
