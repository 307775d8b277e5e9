"""Writing a run's folder: who may, and its logs. A run replaces and removes only what it wrote."""

import json
import logging
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, require
from canvasanneal.models.config import ModelConfig
from canvasanneal.runs.best import BestFolder
from canvasanneal.runs.checkpoint import STAGES, Checkpoints
from canvasanneal.runs.folder import BEST, LOGS, RECORD, REPLACED, SUMMARY, SavedRun, has_record, is_run
from canvasanneal.runs.upgrade import LaterFormat
from canvasanneal.storage import RESUME, remove_drafts, reporting_disk_errors, sole_writer, write_text

logger = logging.getLogger(__name__)


class RunFolder:
    """The folder of the run in progress. Only the leading rank calls the methods that write."""

    def __init__(self, path: Path, keep_checkpoints: int) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints", keep_checkpoints)
        self.best = BestFolder(path)

    def begun(self, resume: bool) -> SavedRun | None:
        """The run to go on with, if there is one. Refuses a folder in which anything else would be lost."""
        require(self.path.is_dir() or not self.path.exists(), f"--output {self.path} is a file, not a folder")
        found = [name for name in REPLACED if (self.path / name).exists()]
        # A run writes its record first, and may be killed before its next file.
        if not found or (found == [RECORD] and has_record(self.path)):
            return None
        require(
            is_run(self.path),
            f"{self.path} holds {found[0]}, which a run would replace, and no run that can be resumed: "
            "choose another --output",
        )
        require(
            resume,
            f"{self.path} already holds a run ({found[0]}): "
            "add --resume to continue it, or choose another --output",
        )
        return SavedRun.open(self.path)

    def check_sources(self, model: ModelConfig) -> None:
        for setting in ("path", "adapter"):
            if source := getattr(model, setting):
                for name in REPLACED:
                    require(
                        not Path(source).resolve().is_relative_to((self.path / name).resolve()),
                        f"model.{setting} {source} lies in {self.path / name}, which this run would replace: "
                        "choose another --output",
                    )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Become the folder's only writer."""
        with sole_writer(self.path):
            remove_drafts(self.path, [*REPLACED, f".{BEST}-*"])
            remove_drafts(self.path / "checkpoints", [f"{stage}-*" for stage in STAGES])
            yield

    def write(self, name: str, text: str) -> None:
        write_text(self.path / name, text, RESUME)

    def summary(self) -> dict[str, Any] | None:
        """The summary of a finished run, unless it is damaged."""
        try:
            return SavedRun.open(self.path).summary() if self.has_ended else None
        except LaterFormat:
            raise
        except InputError as error:
            logger.warning("%s", error)
            return None

    @property
    def has_ended(self) -> bool:
        return (self.path / SUMMARY).exists()

    def append(self, log: str, rows: Iterable[dict[str, Any]]) -> None:
        with reporting_disk_errors(self.path / log), (self.path / log).open("a", encoding="utf-8") as file:
            for row in rows:
                file.write(json.dumps({key: _finite_or_none(value) for key, value in row.items()}) + "\n")

    def log_sizes(self) -> dict[str, int]:
        """Bytes in each log, forced to disk so that no checkpoint is ahead of them."""
        sizes = {}
        for path in filter(Path.exists, (self.path / log for log in LOGS)):
            with reporting_disk_errors(path), path.open("ab") as file:
                os.fsync(file.fileno())
                sizes[path.name] = file.tell()
        return sizes

    def rewind_logs(self, sizes: dict[str, int]) -> None:
        """Drop the lines that were written after a checkpoint, since those steps will run again."""
        found = self.log_sizes()
        for log in (log for log in sizes if sizes[log] > found.get(log, 0)):
            logger.warning("%s has lost lines, whose steps will be missing from it", self.path / log)
        for log, size in found.items():
            with (self.path / log).open("rb+") as file:
                end = min(size, sizes.get(log, 0))
                if end and os.pread(file.fileno(), 1, end - 1) != b"\n":  # what follows must begin a line
                    end = os.pread(file.fileno(), end, 0).rfind(b"\n") + 1
                file.truncate(end)


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
