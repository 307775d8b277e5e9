"""Rows of one data file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, first_line, require
from canvasanneal.storage import read_saved_text
from canvasanneal.tasks.data.row import DataRow, field_key
from canvasanneal.tasks.data.tables import workbook_rows
from canvasanneal.tasks.data.text_rows import csv_rows, json_rows

BATCH_ROWS = 4096
_JSON, _CSV, _BINARY = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".zst")
KINDS = f"{', '.join(_JSON + _CSV)}, perhaps with .gz, or in {' or '.join(_BINARY)}"


def kind_of(path: Path) -> str | None:
    """The suffix by which a data file is read, or None for any other file."""
    suffix = (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()
    return suffix if suffix in _JSON + _CSV or path.suffix.lower() in _BINARY else None


def file_rows(path: Path) -> Iterator[DataRow]:
    require(path.exists(), f"{path}: No such file or directory")
    kind = kind_of(path)
    if kind in _BINARY:
        yield from (_parquet_rows if kind == ".parquet" else workbook_rows)(path)
        return
    text = read_saved_text(path)
    require(not text.startswith("PK\3\4"), f"{path} is a workbook or an archive: give it its true suffix")
    yield from (json_rows if kind in _JSON else csv_rows)(text, path)


def arrow_rows(rows: Iterable[dict[str, Any]], schema: Any, place: str) -> Iterator[DataRow]:
    narrow = [column for column in schema if "float" in str(column.type)]  # 64 bits are called double
    padded = {field_key(column.name) for column in schema if "struct<" in str(column.type)}
    for number, fields in enumerate(rows, 1):
        for column in narrow:
            if column.name in fields:
                fields[column.name] = _as_typed(fields[column.name], column.type)
        yield DataRow(fields, f"{place}:{number}", padded=padded)


def _as_typed(value: Any, kind: Any) -> Any:
    """The value with its shortest spelling: a 32-bit 0.1 reaches Python as 0.10000000149011612."""
    import pyarrow.types

    if value is not None and pyarrow.types.is_floating(kind):
        return float(str(kind.to_pandas_dtype()(value)))
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {name: _as_typed(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_typed(item, kind.value_type) for item in value]
    return value


def _parquet_rows(path: Path) -> Iterator[DataRow]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        rows: Iterable[dict[str, Any]]
        rows = (fields for batch in file.iter_batches(BATCH_ROWS) for fields in batch.to_pylist())
        if "arrow.json" in str(file.schema_arrow):  # how datasets stores values of mixed shapes
            from datasets import Features

            rows = map(Features.from_arrow_schema(file.schema_arrow).decode_example, rows)
        yield from arrow_rows(rows, file.schema_arrow, str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({first_line(error)})") from None
