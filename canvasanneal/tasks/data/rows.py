"""Rows of whatever a setting names: a data file, a folder, a hub data set or rows from Python."""

from collections.abc import Iterator
from pathlib import Path

from canvasanneal.errors import require
from canvasanneal.plugins import Given
from canvasanneal.tasks.data.data_sets import data_set_rows
from canvasanneal.tasks.data.files import KINDS, arrow_rows, file_rows, kind_of
from canvasanneal.tasks.data.row import DataRow


def read_rows(location: str | Path, split: str = "train", every_file: bool = True) -> Iterator[DataRow]:
    """The rows at a location. `split` is the one to read of a data set whose location names none."""
    if isinstance(location, Given):
        rows = location.value
        if isinstance(rows, list):
            return (DataRow(fields, f"{location}:{number}") for number, fields in enumerate(rows, 1))
        return arrow_rows(rows, rows.data.schema, location)  # a datasets.Dataset
    require(not str(location).startswith("<"), f"{location} was passed from Python; pass it again, or a file")
    path = Path(location).expanduser()
    if kind_of(path) and not path.is_dir():
        return file_rows(path)
    require(not path.is_file(), f"{path}: unknown kind of file; its name must end in {KINDS}")
    return data_set_rows(str(path), split, every_file)
