"""Stored traces: JSON Lines, one self-contained record a line, described in docs/formats.md."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, require
from canvasanneal.storage import decode, read_bytes, read_saved_text
from canvasanneal.tasks.data.row import DataRow
from canvasanneal.tasks.data.text_rows import json_rows

VERSION = 1
_RECORD_START = b'{"version"'


def encode_record(task: str, key: str, trace: str, **details: Any) -> bytes:
    return (
        json.dumps({"version": VERSION, "task": task, "key": key, "trace": trace, **details}).encode() + b"\n"
    )


def read_records(path: str | Path, task: str) -> tuple[list[DataRow], int]:
    """The records, and the number of bytes before the half-written line that a killed job can leave."""
    lines = _whole_lines(path)
    return list(_records(lines, path, task)), sum(map(len, lines))


def read_traces(path: str | Path, task: str) -> dict[str, str]:
    """Traces by `Example.key`. Of two for one example, the later counts."""
    text = read_saved_text(Path(path).expanduser())
    whole, _, last = text.rpartition("\n")
    records = json_rows(whole if _is_torn(last.encode()) else text, path, "not a trace record in JSON")
    return {record.text("key"): record.text("trace") for record in (_checked(row, task) for row in records)}


def _whole_lines(path: str | Path) -> list[bytes]:
    lines = read_bytes(Path(path).expanduser()).splitlines(keepends=True)
    return lines[:-1] if lines and _is_torn(lines[-1]) else lines


def _records(lines: list[bytes], path: str | Path, task: str) -> Iterator[DataRow]:
    for number, line in enumerate(lines, 1):
        try:
            if not (text := decode(line).strip()):
                continue
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{number}: not a trace record in UTF-8 JSON ({error})") from None
        yield _checked(DataRow(fields, f"{path}:{number}"), task)


def _checked(record: DataRow, task: str) -> DataRow:
    require(
        record.has("version"), f"{record.source}: no field 'version'; expected a file from the traces command"
    )
    if record.text("version") != str(VERSION):
        raise record.error("version", f"{VERSION}, the only version that this release reads")
    if record.text("task") != task:
        raise record.error("task", f"{task!r}, the task of this run")
    record.text("key")
    record.text("trace")
    return record


def _is_torn(line: bytes) -> bool:
    """Only the beginning of one of our records counts, since a torn line is deleted."""
    if line.endswith((b"\n", b"\r")) or not _RECORD_START.startswith(line[: len(_RECORD_START)]):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
    except ValueError:
        return True
    return False
