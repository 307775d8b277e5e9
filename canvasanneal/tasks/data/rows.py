"""Rows of a data file, a folder or a data set."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, first_line, require
from canvasanneal.plugins import Given
from canvasanneal.storage import read_saved_text
from canvasanneal.tasks.data.row import MAX_FIELD_CHARS, DataRow, field_key
from canvasanneal.tasks.data.text_rows import MAX_ROW_CHARS, csv_rows, json_rows

__all__ = ["MAX_FIELD_CHARS", "MAX_ROW_CHARS", "DataRow", "read_rows"]

_BATCH_ROWS = 4096
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_JSON, _CSV = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_COMPRESSED = (".gz", ".bz2", ".zst")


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
    if _text_kind(path) and not path.is_dir():
        return _text_rows(path)
    if path.suffix.lower() == ".parquet" and not path.is_dir():
        return _parquet_rows(path)
    require(
        not path.is_file(),
        f"{path}: unknown kind of file; its name must end in {', '.join(_JSON + _CSV)}, perhaps with .gz, "
        "or in .parquet. Save a workbook as CSV",
    )
    return _data_set_rows(str(path), split)


def _text_kind(path: Path) -> str | None:
    suffix = (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()
    return suffix if suffix in _JSON + _CSV else None


def _text_rows(path: Path) -> Iterator[DataRow]:
    yield from (json_rows if _text_kind(path) in _JSON else csv_rows)(read_saved_text(path), path)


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
    is_folder, split = Path(name).is_dir(), named_split or split
    require(is_folder or _HUB_ID.fullmatch(name), f"{name}: no such file or folder, and not a hub id")
    for config in configs.split("+"):
        with _explaining(location):
            files = _text_files(name, config or None, split) if is_folder else {}
            data: Any = None if files else _load_data_set(name, config or None, split)
        if files:
            yield from _folder_rows(files, split, location)
            continue
        rows = (
            dict(zip(batch, values, strict=True))
            for batch in data.with_format(None).iter(_BATCH_ROWS)
            for values in zip(*batch.values(), strict=True)
        )
        for row in _table_rows(rows, data.data.schema, f"{name}:{config}:{split}"):
            row.is_users = is_folder
            yield row


@contextmanager
def _explaining(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library reports network, format and naming faults with many types
        advice = "give a local file, or owner/name:config:split"
        if re.search(r"\bgated (dataset|repo)", str(error)):
            advice = (
                f"accept its terms at https://huggingface.co/datasets/{location.partition(':')[0]}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        raise InputError(f"{location}: cannot load this data set ({first_line(error)}); {advice}") from None


def _text_files(folder: str, config: str | None, split: str) -> dict[str, list[Path]]:
    """The files of each split that `split` names, if we can read them all. The library would guess types."""
    import datasets

    if (Path(folder) / "state.json").is_file():
        return {}
    settings = datasets.load_dataset_builder(folder, config).config
    if any(getattr(settings, option, None) for option in ("field", "names", "column_names", "skiprows")):
        return {}  # the folder's card says how to read them
    names = [part.partition("[")[0].strip() for part in split.split("+")]
    files = {name: list(map(Path, (settings.data_files or {}).get(name, ()))) for name in names}
    return files if all(paths and all(map(_text_kind, paths)) for paths in files.values()) else {}


def _folder_rows(files: dict[str, list[Path]], split: str, location: str) -> Iterator[DataRow]:
    from datasets import ReadInstruction

    rows = {name: [row for path in paths for row in _text_rows(path)] for name, paths in files.items()}
    with _explaining(location):
        parts = ReadInstruction.from_spec(split).to_absolute({name: len(rows[name]) for name in rows})
    for part in parts:
        yield from rows[part.splitname][part.from_ : part.to]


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
    padded = {field_key(column.name) for column in schema if "struct<" in str(column.type)}
    for number, fields in enumerate(rows, 1):
        for name in narrow:
            if isinstance(fields.get(name), float):
                fields[name] = float(str(float32(fields[name])))
        yield DataRow(fields, f"{place}:{number}", padded=padded)
