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

_PROMPT_NAMES = {"prompt", "question", "problem", "instruction", "input"}
_USUAL_NAMES = _PROMPT_NAMES | {"answer", "solution", "trace", "output"}
_NAME = re.compile(r"[^\W\d][\w .-]{0,39}")
_TOTAL = re.compile(r"(?i)(?:grand |sub)?(?:totals?|sum|average|mean):?")
_LABEL = re.compile(r"[^\W\d]+(?: [^\W\d]+)?:?")
_EXACT_DIGITS = 15  # all that a spreadsheet keeps of a number


def under_headers(records: Records, place: str | Path) -> Iterator[tuple[int, list[str], list[Any]]]:
    """Each row's line, column names and cells. Tables that were joined bring further lines of names."""
    header: list[str] = []
    for line, cells in records:
        names = [field_key(cell) for cell in cells if str(cell).strip()]
        if header and not _is_header(names, [field_key(name) for name in header if name]):
            yield line, header, cells
        else:
            require(len(set(names)) == len(names), f"{place}:{line}: two columns have the same name")
            header = [str(cell).strip() for cell in cells]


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
    """The rows of every visible sheet. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except Exception as error:  # from the archive, its XML or the library's own checks
        raise InputError(f"{path}: not a readable workbook ({first_line(error)})") from None
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        lines = enumerate(([_shown(cell) for cell in cells] for cells in sheet.iter_rows()), 1)
        records = [(line, cells) for line, cells in lines if any(str(cell).strip() for cell in cells)]
        place = f"{path}:{sheet.title}"
        yield from table_rows(list(under_headers(records, place)), place, WORKBOOK)


def _is_header(names: list[str], known: list[str]) -> bool:
    """Whether a row's cells are all names, and some are the table's own. A letter may be a choice."""
    if sorted(names) == sorted(known):
        return True
    if len(set(names)) < max(2, len(names)) or not all(map(_NAME.fullmatch, names)):
        return False
    repeated = [name for name in names if name in known and len(name) > 1]
    return len(repeated) > 1 or names[0] == known[0] or set(names) <= {*repeated, *_USUAL_NAMES}


def _shown(cell: Any) -> Any:
    """A cell's text, as in a CSV file. A date stays one, and so is refused: it may have been typed as 1/2."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return "" if value is None else value
    if abs(value) >= 10**_EXACT_DIGITS:
        return f"{value:.5E}"
    if "%" in cell.number_format:
        is_scaled = "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)  # a quoted sign is only shown
        return f"{100 * value if is_scaled else value:.{_EXACT_DIGITS}g}%"
    width = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
    return f"{value:.{_EXACT_DIGITS}g}".zfill(width)


def _is_total(cells: list[Any], above: list[list[Any]]) -> bool:
    """Whether a row is a label beside numbers, and says "Total" or sums a column of the rows `above`."""
    filled = {place: str(cell).strip() for place, cell in enumerate(cells) if str(cell).strip()}
    labels = [filled.pop(place) for place in list(filled) if math.isnan(_number(filled[place]))]
    if not filled or len(labels) != 1:
        return False
    if _TOTAL.fullmatch(label := labels[0]):
        return True
    is_label = _TOTAL.match(label) or _LABEL.fullmatch(label)
    if len(above) < 2 or not is_label or any(_resembles(label, cell) for row in above for cell in row[:2]):
        return False
    sums = (sum(_number(row[place]) for row in above if place < len(row)) for place in filled)
    return any(map(math.isclose, sums, map(_number, filled.values())))


def _resembles(label: str, cell: Any) -> bool:
    """Whether another row's cell has the label's form, which is then that of the table's prompts."""
    text = str(cell).strip()
    return bool(_TOTAL.match(text) if _TOTAL.match(label) else _LABEL.fullmatch(text))


def _number(cell: Any) -> float:
    try:
        return float(str(cell).strip("$€£% ").replace(",", ""))
    except ValueError:
        return math.nan
