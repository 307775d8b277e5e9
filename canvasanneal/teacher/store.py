"""The trace file while it is being written, and the list of examples that got no trace."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from canvasanneal.errors import InputError, require
from canvasanneal.storage import RERUN, read_text, reporting_disk_errors, sole_writer
from canvasanneal.tasks.data.trace_file import Trace, encode_record, parse_traces, torn_end
from canvasanneal.teacher.replies import TraceOutcome


@dataclass
class TraceStore:
    path: Path
    task: str
    traces: dict[str, Trace]
    file: BinaryIO

    @property
    def failures_path(self) -> Path:
        return self.path.with_suffix(".failed.jsonl")

    def add(self, outcome: TraceOutcome, teacher: str) -> None:
        """Write at once, so that a killed job loses only its open requests."""
        key, source = outcome.example.key, outcome.example.source
        if outcome.trace is None:
            entry = {"key": key, "source": source, "problem": outcome.problem, "detail": outcome.detail}
            with self.failures_path.open("a") as failures:
                print(json.dumps({"version": 1, **entry}), file=failures)
            return
        spent = {"prompt_tokens": outcome.prompt_tokens, "completion_tokens": outcome.completion_tokens}
        self.file.write(encode_record(self.task, key, outcome.trace, teacher=teacher, source=source, **spent))
        self.file.flush()
        self.traces[key] = outcome.trace


@contextmanager
def open_store(path: Path, task: str) -> Iterator[TraceStore]:
    """Lock the file and mend a torn last line. A file that is not this task's traces is left untouched."""
    with sole_writer(path, is_file=True):
        try:
            file = path.open("a+b")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        with reporting_disk_errors(path, RERUN), file:
            text = read_text(path)
            require(not text.lstrip().startswith("["), f"{path} is a JSON array; give JSON Lines to add to")
            store = TraceStore(path, task, parse_traces(text, path, task), file)
            if torn := torn_end(text):
                file.truncate(file.tell() - len(torn.encode()))
            elif text and not text.endswith("\n"):
                file.write(b"\n")
            store.failures_path.unlink(missing_ok=True)
            yield store
