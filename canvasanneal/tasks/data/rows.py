"""Rows of a data file or data set, each knowing where it came from."""

import csv
import json
import math
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, first_line, require
from canvasanneal.plugins import Given
from canvasanneal.storage import read_text

MAX_ROW_CHARS = 20_000_000
MAX_FIELD_CHARS = 1_000_000

_BATCH_ROWS = 4096
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_SEPARATOR_LINE = re.compile(r'\A"?sep=[,;\t]"?(?=\n)')  # Excel's hint, above the column names
_EITHER_MARK = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SCIENTIFIC = re.compile(r"-?\d(?:\.\d+)?e[-+]\d\d")  # Python's 1e-05, which in LaTeX is e - 5
_ROUNDED = re.compile(r"-?\d\.\d{5}E\+\d\d")  # how a spreadsheet saves a long number


class DataRow:
    """Fields by name, whatever their letter case. Given several names, the first present is used."""

    def __init__(self, fields: Any, source: str, delimiter: str = "", padded: Collection[str] = ()) -> None:
        if not isinstance(fields, dict):
            raise InputError(f"{source}: expected an object with named fields, found {reprlib.repr(fields)}")
        self.source, self._written, self._delimiter, self._padded = source, fields, delimiter, padded
        self.fields = {_key(name): value for name, value in fields.items()}
        require(len(self.fields) == len(fields), f"{source}: two fields have the same name")

    def as_written(self) -> dict[str, Any]:
        """Every field, under its name in the file's own letter case."""
        return {str(name).strip(): value for name, value in self._written.items()}

    def lists(self, *names: str) -> bool:
        """Whether there is such a field, even an empty one."""
        return any(_key(name) in self.fields for name in names)

    def has(self, *names: str) -> bool:
        return any(not _is_blank(self.fields.get(_key(name))) for name in names)

    def get(self, *names: str) -> Any:
        return self.fields[self._name(names)]

    def text(self, *names: str) -> str:
        """A text or a number, as text without outer spaces and with plain line ends."""
        value = self.get(*names)
        if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
            raise self.error(names, "text")
        if isinstance(value, float) and not math.isfinite(value):
            raise self.error(names, "text or a finite number")
        text = str(value).replace("\r\n", "\n").strip()
        if len(text) > MAX_FIELD_CHARS:
            raise self.error(names, f"at most {MAX_FIELD_CHARS:,} characters")
        self.check_unicode(names, text)
        return text

    def numeral(self, *names: str) -> str:
        """The text of a field that holds a number, unless a spreadsheet has left its value in doubt."""
        text = self.text(*names)
        if self._delimiter == ";" and _EITHER_MARK.fullmatch(text):
            raise self.error(
                names,
                "a number that reads one way, since files with semicolons often mark decimals with a comma: "
                "write 1234 or 1.2340",
            )
        if self._delimiter and _ROUNDED.fullmatch(text):
            raise self.error(
                names, "every digit; a spreadsheet keeps them if the column is formatted as text"
            )
        return f"{Decimal(text):f}" if _SCIENTIFIC.fullmatch(text) else text

    def structure(self, name: str) -> Any:
        """A field that may hold objects, unless a table has left their keys in doubt."""
        if _key(name) in self._padded and _has_null_entry(self.get(name)):
            raise self.error(
                name, "JSON as text, since a table gives each object the keys of all the others, as nulls"
            )
        return self.get(name)

    def check_unicode(self, names: str | tuple[str, ...], text: str) -> None:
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
        message += " (by the file's first line)" if self._delimiter else ""
        return InputError(f"{message}; {advice}" if advice else message)

    def _name(self, names: tuple[str, ...]) -> str:
        for name in map(_key, names):
            if not _is_blank(self.fields.get(name)):
                return name
        if present := [name for name in names if self.lists(name)]:
            raise InputError(f"{self.source}: field {present[0]!r} is empty")
        raise self.missing(names)


def read_rows(location: str | Path, split: str = "train") -> Iterator[DataRow]:
    """Rows of a JSON Lines, JSON, CSV or Parquet file, or of "folder or hub id[:config[:split]]"."""
    if isinstance(location, Given):
        if isinstance(location.value, list):
            return (
                DataRow(fields, f"{location}:{number}") for number, fields in enumerate(location.value, 1)
            )
        return _table_rows(location.value, location.value.data.schema, location)  # a datasets.Dataset
    require(not str(location).startswith("<"), f"{location} was passed from Python; pass it again, or a file")
    path = Path(location).expanduser()
    readers = {
        ".jsonl": _json_rows,
        ".ndjson": _json_rows,
        ".json": _json_rows,
        ".csv": _csv_rows,
        ".tsv": _csv_rows,
        ".parquet": _parquet_rows,
    }
    if (reader := readers.get(path.suffix.lower())) and not path.is_dir():
        return reader(path)
    require(not path.is_file(), f"{path}: unknown kind of file; its name must end in {', '.join(readers)}")
    return _data_set_rows(str(path), split)


def _key(name: Any) -> str:
    return str(name).strip().lower()


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _has_null_entry(value: Any) -> bool:
    if isinstance(value, dict):
        return any(item is None or _has_null_entry(item) for item in value.values())
    return isinstance(value, list) and any(map(_has_null_entry, value))


def _json_rows(path: Path) -> Iterator[DataRow]:
    """One array of objects, or objects one after another: published files use both under either suffix."""
    text = read_text(path).rstrip()
    if text.lstrip().startswith("["):
        require(text.endswith("]"), f"{path}: the list of rows is not closed; is the file cut short?")
        text = text[:-1].replace("[", " ", 1)
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            fields, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{line}: this row is not valid JSON ({error})") from None
        require(end - start <= MAX_ROW_CHARS, f"{path}:{line}: a row may have {MAX_ROW_CHARS:,} characters")
        yield DataRow(fields, f"{path}:{line}")


def _csv_rows(path: Path) -> Iterator[DataRow]:
    """Every cell stays text, since guessing types would drop a Sudoku's leading zeros."""
    text = _SEPARATOR_LINE.sub("", read_text(path))
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # StringIO would take four bytes a character
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            source, line = f"{path}:{line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                named = [name.lower() for name in header if name]
                require(len(set(named)) == len(named), f"{source}: two columns have the same name")
                continue
            require(
                not any(cell.strip() for cell in cells[len(header) :]),
                f"{source}: {len(cells)} cells under {len(header)} column names; "
                f"the names belong on the first line, and a cell that holds {delimiter!r} needs quotes",
            )
            cells += [""] * (len(header) - len(cells))
            yield DataRow(
                {name: cell for name, cell in zip(header, cells, strict=False) if name}, source, delimiter
            )
    except csv.Error as error:
        raise InputError(f"{path}:{line}: not valid CSV ({error})") from None


def _parquet_rows(path: Path) -> Iterator[DataRow]:
    import pyarrow.parquet

    require(path.exists(), f"{path}: No such file or directory")
    try:
        file = pyarrow.parquet.ParquetFile(path)
        rows: Iterable[dict[str, Any]]
        rows = (fields for batch in file.iter_batches(_BATCH_ROWS) for fields in batch.to_pylist())
        if "arrow.json" in str(file.schema_arrow):  # how datasets stores values of mixed shapes
            from datasets import Features

            rows = map(Features.from_arrow_schema(file.schema_arrow).decode_example, rows)
        yield from _table_rows(rows, file.schema_arrow, str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({first_line(error)})") from None


def _data_set_rows(location: str, split: str) -> Iterator[DataRow]:
    name, configs, named_split = [*location.split(":", 2), "", ""][:3]
    require(
        Path(name).is_dir() or _HUB_ID.fullmatch(name), f"{name}: no such file or folder, and not a hub id"
    )
    for config in configs.split("+"):
        try:
            data = _load_data_set(name, config or None, named_split or split)
        except Exception as error:  # the library reports network, format and naming faults with many types
            raise InputError(
                f"{location}: cannot load this data set ({first_line(error)}); "
                "give a local file, or owner/name:config:split"
            ) from None
        rows = (
            dict(zip(batch, values, strict=True))
            for batch in data.with_format(None).iter(_BATCH_ROWS)
            for values in zip(*batch.values(), strict=True)
        )
        yield from _table_rows(rows, data.data.schema, f"{name}:{config}:{named_split or split}")


def _load_data_set(name: str, config: str | None, split: str) -> Any:
    import datasets

    if (Path(name) / "state.json").is_file():  # one split, written by save_to_disk
        return datasets.load_from_disk(name)
    data = datasets.load_dataset(name, config, split=split)
    if data.info.builder_name != "csv":
        return data
    # Left to guess, the library reads 007 as 7.0 and NA as nothing.
    text = datasets.Features(dict.fromkeys(data.column_names, datasets.Value("string")))
    return datasets.load_dataset(name, config, split=split, features=text, na_filter=False)


def _table_rows(rows: Iterable[dict[str, Any]], schema: Any, place: str) -> Iterator[DataRow]:
    """Rows under an Arrow schema, whose 32-bit 0.1 reaches Python as 0.10000000149011612."""
    from numpy import float32

    narrow = [column.name for column in schema if str(column.type) == "float"]
    padded = {_key(column.name) for column in schema if "struct<" in str(column.type)}
    for number, fields in enumerate(rows, 1):
        for name in narrow:
            if isinstance(fields.get(name), float):
                fields[name] = float(str(float32(fields[name])))
        yield DataRow(fields, f"{place}:{number}", padded=padded)
