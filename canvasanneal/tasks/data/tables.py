"""Rows of cells under a line of column names, as CSV files and workbooks hold them."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, first_line, require
from canvasanneal.tasks.data.row import WORKBOOK, DataRow, field_key

Records = Sequence[tuple[int, list[Any]]]
"""The first line and the cells of each row that is not blank."""

_USUAL_NAMES = {"prompt", "question", "problem", "answer", "solution", "trace"}
_TOTAL = re.compile(r"(?i)(?:grand |sub)?(?:totals?|sum|average|mean):?")
_LABEL = re.compile(r"[^\W\d]+(?: [^\W\d]+)?:?")
_EXACT_DIGITS = 15  # all that a spreadsheet keeps of a number


def under_headers(records: Records, place: str | Path) -> Iterator[tuple[int, list[str], list[Any]]]:
    """Each row's line, column names and cells. Tables that were joined bring further lines of names."""
    header: list[str] = []
    known: set[str] = set()
    for line, cells in records:
        names = [field_key(cell) for cell in cells if str(cell).strip()]
        is_named = len(known.intersection(names)) >= min(2, len(known)) or (
            len(names) > 1 and set(names) <= known | _USUAL_NAMES
        )
        if header and not (is_named and len(set(names)) == len(names)):
            yield line, header, cells
        else:
            require(len(set(names)) == len(names), f"{place}:{line}: two columns have the same name")
            header, known = [str(cell).strip() for cell in cells], set(names)


def table_rows(
    rows: Sequence[tuple[int, list[str], list[Any]]], place: str | Path, delimiter: str
) -> Iterator[DataRow]:
    for index, (line, header, cells) in enumerate(rows):
        padded = [*cells, *[""] * (len(header) - len(cells))]
        fields = {name: cell for name, cell in zip(header, padded, strict=False) if name}
        row = DataRow(fields, f"{place}:{line}", delimiter)
        row.is_total = _is_total(cells, [each for *_, each in rows[:-1]] if index == len(rows) - 1 else [])
        yield row


def workbook_rows(path: Path) -> Iterator[DataRow]:
    """Those of every visible sheet. A formula gives the value that was saved with it."""
    import openpyxl

    require(path.exists(), f"{path}: No such file or directory")
    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except Exception as error:  # from the archive, its XML or the library's own checks
        raise InputError(f"{path}: not a readable workbook ({first_line(error)})") from None
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        lines = enumerate(([_shown(cell) for cell in cells] for cells in sheet.iter_rows()), 1)
        records = [(line, cells) for line, cells in lines if any(str(cell).strip() for cell in cells)]
        place = f"{path}:{sheet.title}"
        yield from table_rows(list(under_headers(records, place)), place, WORKBOOK)


def _shown(cell: Any) -> Any:
    """Text, as in a CSV file. A date stays one, and so is refused: it may have been typed as 1/2."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return "" if value is None else value
    if abs(value) >= 10**_EXACT_DIGITS:
        return f"{value:.5E}"
    if "%" in cell.number_format:
        return f"{100 * value:.{_EXACT_DIGITS}g}%"
    width = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
    return f"{value:.{_EXACT_DIGITS}g}".zfill(width)


def _is_total(cells: list[Any], above: list[list[Any]]) -> bool:
    """A label beside numbers. It says "Total" or, in the last row, one of them sums those `above`."""
    filled = {place: str(cell).strip() for place, cell in enumerate(cells) if str(cell).strip()}
    label = filled.pop(min(filled))
    if (
        not filled
        or not _LABEL.fullmatch(label)
        or any(math.isnan(_number(each)) for each in filled.values())
    ):
        return False
    if _TOTAL.fullmatch(label):
        return True
    if len(above) < 2 or any(_LABEL.fullmatch(str(row[0]).strip()) for row in above):
        return False
    sums = (sum(_number(row[place]) for row in above if place < len(row)) for place in filled)
    return any(map(math.isclose, sums, map(_number, filled.values())))


def _number(cell: Any) -> float:
    try:
        return float(str(cell).strip("$€£% ").replace(",", ""))
    except ValueError:
        return math.nan
