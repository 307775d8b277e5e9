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

WORKBOOK = "xlsx"
"""The stand-in for the delimiter of a workbook's cells."""

_LONGEST_NUMBER = 40  # with its name and unit; a longer cell is a worked solution
# One comma, between digits, and no bracket that would make a pair of it.
_DECIMAL_COMMA = r"[^,()\[\]{}]*\d,\d[^,()\[\]{}]*"
_THOUSANDS = r"(?s:.*)(?<![\d.])[1-9]\d{0,2},\d{3}(?!\d)"
# By delimiter. Semicolons and tabs are chosen where the comma marks decimals.
_EITHER_MARK = {
    ";": re.compile(rf"{_DECIMAL_COMMA}|-?[1-9]\d{{0,2}}\.\d{{3}}"),
    "\t": re.compile(_DECIMAL_COMMA),
    **dict.fromkeys((",", WORKBOOK), re.compile(rf"(?!{_THOUSANDS}){_DECIMAL_COMMA}")),
    "": re.compile(r"-?0,\d{3,}"),
}
_SCIENTIFIC = re.compile(r"-?\d(?:\.\d+)?e[-+]\d\d")  # Python's 1e-05, which in LaTeX is e - 5
# How a spreadsheet saves a number of twelve digits or more, or one that is too wide for its column.
_ROUNDED = re.compile(r"-?\d(?:[.,]\d{5}E\+\d\d|(?:[.,]\d{1,5})?E\+(?:1[1-9]|[2-9]\d))")
_ERROR_VALUE = re.compile(r"#[¡¿]?[^\Wa-z\d](?:[^\sa-z]{1,15}[!?]|/\w)|#NV|#GETTING_DATA|#{4,}|Err:\d{3}")
_MISSING = {"NaN", "nan", "NULL", "<NA>", "\\N"}  # as pandas and SQL write it
_NO_VALUE = {"na", "n/a", "none", *map(str.lower, _MISSING)}  # some of which are words too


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

    is_total = False
    """Whether it sums up a table's other rows."""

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
        if _ERROR_VALUE.fullmatch(text):
            raise self.error(names, "a value, and not a spreadsheet's error")
        self.check_text(names, written)
        return text

    def passage(self, *names: str) -> str:
        """A text whose first line keeps its indent if further lines follow, as code needs."""
        text = self.text(*names)
        indent = str(self.get(*names)).partition(text[0])[0].rpartition("\n")[2]
        return indent + text if "\n" in text else text

    def optional_text(self, *names: str) -> str | None:
        """The field's text, or None if it is absent, empty or marked as missing by a table program."""
        for name in filter(self.has, names):
            text = str(self.get(name)).strip()
            if text.lower() not in _NO_VALUE and not _ERROR_VALUE.fullmatch(text):
                return self.text(name)
        return None

    def answer(self, *names: str) -> str:
        """The text of a field that holds a gold answer, unless a table program has lost its value."""
        text = self.text(*names)
        if self.delimiter and text in _MISSING:
            raise self.error(names, "an answer, and not the mark of a missing value")
        if self.delimiter and _ROUNDED.fullmatch(text):
            raise self.error(
                names, "every digit; a spreadsheet keeps them if the column is formatted as text"
            )
        return text

    def numeral(self, *names: str) -> str:
        """The text of a field that holds a number, unless a spreadsheet has left its value in doubt."""
        text = self.answer(*names)
        if text.lower() in _NO_VALUE:
            raise self.error(names, r"an answer, and not the mark of a missing value; a word goes in \text{}")
        if len(text) < _LONGEST_NUMBER and _EITHER_MARK[self.delimiter].fullmatch(text):
            raise self.error(
                names,
                "a number that reads one way, since a comma may mark decimals: write 1234 or 1.2340, "
                "and a list as 1, 2",
            )
        return f"{Decimal(text):f}" if _SCIENTIFIC.fullmatch(text) else text

    def is_padded(self, name: str) -> bool:
        """Whether a table has given each of the field's objects the keys of all the others, as nulls."""
        return not {field_key(name), field_key(name).partition(".")[0]}.isdisjoint(self._padded)

    def structure(self, name: str) -> Any:
        """A field that may hold objects, unless a table has left their keys in doubt."""
        objects = (item for _, items in _levels(self.get(name)) for item in items if isinstance(item, dict))
        if self.is_padded(name) and any(None in each.values() for each in objects):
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
    """The value as JSON text, with every number as it was written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, Spelled):
        return value.spelling
    return json.dumps(value, ensure_ascii=False, default=str)


def distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Python would keep only the last value of a key that is given twice."""
    if len(fields := dict(pairs)) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*fields, None], strict=False) if key != kept)
        raise ValueError(f"the key {reprlib.repr(repeated)} is given twice")
    return fields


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
