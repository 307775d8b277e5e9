"""Stored traces: JSON Lines, one self-contained record a line, described in docs/formats.md."""

import json
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError
from canvasanneal.storage import read_saved_text
from canvasanneal.tasks.data.chats import Message
from canvasanneal.tasks.data.text_rows import json_rows
from canvasanneal.tasks.data.transcripts import read_transcript

Trace = str | list[Message]
"""A teacher's reasoning, or its transcript."""

# A record has the earliest version that can hold it, so that a file of texts stays readable by every release.
_TEXT_VERSION, _TRANSCRIPT_VERSION = 1, 2
_RECORD_START = '{"version"'


def encode_record(task: str, key: str, trace: Trace, **details: Any) -> bytes:
    version = _TEXT_VERSION if isinstance(trace, str) else _TRANSCRIPT_VERSION
    record = {"version": version, "task": task, "key": key, "trace": trace, **details}
    return json.dumps(record).encode() + b"\n"


def read_traces(path: str | Path, task: str) -> dict[str, Trace]:
    return parse_traces(read_saved_text(Path(path).expanduser()), path, task)


def parse_traces(text: str, path: str | Path, task: str) -> dict[str, Trace]:
    """A file's traces by `Example.key`. Of two for one example, the later counts."""
    traces: dict[str, Trace] = {}
    for row in json_rows(text.removesuffix(torn_end(text)), path, "not a trace record in JSON"):
        if not row.has("version"):
            raise InputError(f"{row.source}: no field 'version'; expected a file from the traces command")
        is_transcript = row.has("trace") and isinstance(row.get("trace"), list)
        if row.text("version") != str(_TRANSCRIPT_VERSION if is_transcript else _TEXT_VERSION):
            known = f"{_TEXT_VERSION} for a text or {_TRANSCRIPT_VERSION} for a transcript"
            raise row.error("version", f"{known}, the only versions that this release reads")
        if row.text("task") != task:
            raise row.error("task", f"{task!r}, the task of this run")
        transcript = read_transcript(row, "trace") if is_transcript else None
        traces[row.text("key")] = transcript or row.text("trace")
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
