"""The rows in the text of a JSON, JSON Lines, CSV or TSV file."""

import csv
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, require
from canvasanneal.tasks.data.row import DataRow, Spelled, distinct_keys
from canvasanneal.tasks.data.tables import Records, table_rows, under_headers

MAX_ROW_CHARS = 20_000_000

_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]|\][\s\ufeff]*\[)*+")  # as joined files leave it
_SEPARATOR_LINE = re.compile(r'\A"?sep=[,;\t]"?(?=\n)')  # Excel's hint, above the column names
_SPLIT_NUMBER = re.compile(r"(?:^|,)\D?\d{1,3},\d{3}(?:\.\d+)?(?:,|$)")

logger = logging.getLogger(__name__)


def json_rows(text: str, path: str | Path, fault: str = "this row is not valid JSON") -> Iterator[DataRow]:
    """The rows of a JSON array, or of objects one after another: files use both under either suffix."""
    text = text.rstrip()
    if text.lstrip().startswith("["):
        require(text.endswith("]"), f"{path}: the list of rows is not closed; is the file cut short?")
        text = text[:-1].replace("[", " ", 1)
    decoder = json.JSONDecoder(parse_float=Spelled, object_pairs_hook=distinct_keys)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            fields, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            advice = "; LaTeX needs two backslashes in JSON" if "escape" in str(error) else ""
            raise InputError(f"{path}:{line}: {fault} ({error}){advice}") from None
        require(end - start <= MAX_ROW_CHARS, f"{path}:{line}: a row may have {MAX_ROW_CHARS:,} characters")
        yield DataRow(fields, f"{path}:{line}")


def csv_rows(text: str, path: Path) -> Iterator[DataRow]:
    """The rows of a table. Cells stay text, since guessing types would drop a Sudoku's leading zeros."""
    text = _SEPARATOR_LINE.sub("", text).replace("\n\ufeff", "\n")
    delimiters = "\t,;" if ".tsv" in path.name.lower() else ",;\t"
    delimiter = max(delimiters, key=text.lstrip().partition("\n")[0].count)
    records = _tab_records(text, path) if delimiter == "\t" else _records(text, path, delimiter)
    rows = list(under_headers(records, path))
    if not rows:
        return
    body, width = [cells for *_, cells in rows], len(rows[0][1])
    ends_with_delimiter = len(rows) > 1 and _has_even_surplus(body, width, delimiter)
    lines = text.split("\n") if delimiter == "," else []
    for line, header, cells in rows:
        last_name = max(place for place, name in enumerate(header) if name)
        fits = len(cells) <= len(header) or ends_with_delimiter
        last_two = cells[last_name : last_name + 2]
        spills = delimiter == "," and len(last_two) == 2 and _SPLIT_NUMBER.fullmatch(",".join(last_two))
        require(
            fits and not spills,
            f"{path}:{line}: {len(cells)} cells under {sum(map(bool, header))} column names; "
            f"the names belong on the first line, and a cell that holds {delimiter!r} needs quotes",
        )
        require(
            not (lines and len(cells) == len(header) and cells[-1] and _has_prose_comma(lines, line)),
            f"{path}:{line}: only some of this row's commas have a space after them, so one may be part of "
            "a text: put that cell in quotes, or remove the space",
        )
    yield from table_rows(rows, path, delimiter)


def _has_prose_comma(lines: list[str], number: int) -> bool:
    """Whether a space follows some of the line's commas but not all, unlike in the file's first line."""
    line, spaced = lines[number - 1], lines[number - 1].count(", ")
    return '"' not in line and 0 < spaced < line.count(",") and spaced != lines[0].count(", ")


def _has_even_surplus(rows: list[list[str]], width: int, delimiter: str) -> bool:
    """Whether every row ends with a delimiter, as some programs write. Otherwise a cell has been split."""
    return (
        len({len(cells) for cells in rows}) == 1
        and not any(cell.strip() for cells in rows for cell in cells[width:])
        and not (delimiter == "," and all(_SPLIT_NUMBER.search(",".join(cells)) for cells in rows))
    )


def _records(text: str, path: Path, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # StringIO would take four bytes a character
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    records, line = [], 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: not valid CSV ({error})") from None
    return records


def _tab_records(text: str, path: Path) -> Records:
    """The records of a TSV file: quoted as in CSV, or plain, where a line is a row and a quote is text."""
    plain = _records(text, path, "\t", csv.QUOTE_NONE)
    width = len(plain[0][1]) if plain else 0
    is_plain = all(min(2, width) <= len(cells) <= width and cells[0].strip() for _, cells in plain)
    try:
        quoted = _records(text, path, "\t")
    except InputError:
        if is_plain or all(len(cells) == width for _, cells in plain):
            return plain
        raise
    swallowing = (line for line, cells in quoted for cell in cells if "\t" in cell and "\n" in cell)
    if is_plain and (line := next(swallowing, None)):
        logger.warning(
            "%s:%d: a quote spans several rows, so this file's quotes are read as text", path, line
        )
        return plain
    return quoted
