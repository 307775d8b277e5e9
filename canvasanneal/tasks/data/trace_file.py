"""Stored traces: JSON Lines, one self-contained record a line, described in docs/formats.md."""

import json
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError
from canvasanneal.storage import read_saved_text
from canvasanneal.tasks.data.text_rows import json_rows

VERSION = 1
_RECORD_START = '{"version"'


def encode_record(task: str, key: str, trace: str, **details: Any) -> bytes:
    record = {"version": VERSION, "task": task, "key": key, "trace": trace, **details}
    return json.dumps(record).encode() + b"\n"


def read_traces(path: str | Path, task: str) -> dict[str, str]:
    return parse_traces(read_saved_text(Path(path).expanduser()), path, task)


def parse_traces(text: str, path: str | Path, task: str) -> dict[str, str]:
    """A file's traces by `Example.key`. Of two for one example, the later counts."""
    traces = {}
    for row in json_rows(text.removesuffix(torn_end(text)), path, "not a trace record in JSON"):
        if not row.has("version"):
            raise InputError(f"{row.source}: no field 'version'; expected a file from the traces command")
        if row.text("version") != str(VERSION):
            raise row.error("version", f"{VERSION}, the only version that this release reads")
        if row.text("task") != task:
            raise row.error("task", f"{task!r}, the task of this run")
        traces[row.text("key")] = row.text("trace")
    return traces


def torn_end(text: str) -> str:
    """The half-written line that a kill can leave. It gets deleted, so it must begin like a record."""
    line = text.rpartition("\n")[2]
    if _RECORD_START.startswith(line[: len(_RECORD_START)]):
        try:
            json.JSONDecoder().raw_decode(line)
        except ValueError:
            return line
    return ""
