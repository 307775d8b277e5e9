"""A run's folder: who may write it, and its settings, logs and summary."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from canvasanneal import recipes
from canvasanneal.errors import require
from canvasanneal.storage import RESUME, remove_drafts, reporting_disk_errors, sole_writer, write_text
from canvasanneal.training.config import RunConfig
from canvasanneal.training.outputs.checkpoints import Checkpoints

LOGS = ("metrics.jsonl", "warmup.jsonl", "samples.jsonl")
_CONTENTS = ("config.yaml", "summary.json", "checkpoints", "adapter", "model", "best", *LOGS)


class RunFolder:
    """Only the leading rank calls the methods that write."""

    def __init__(self, config: RunConfig) -> None:
        assert config.output is not None
        self.path = Path(config.output)
        self.checkpoints = Checkpoints(self.path / "checkpoints", config.keep_checkpoints)
        self._config = config

    def check(self) -> None:
        """Refuse a folder that holds a run, unless it is this very run being resumed."""
        require(self.path.is_dir() or not self.path.exists(), f"--output {self.path} is a file, not a folder")
        found = [name for name in _CONTENTS if (self.path / name).exists()]
        if not found:
            return
        require(
            self._config.resume,
            f"{self.path} already holds a run ({found[0]}): "
            "add --resume to continue it, or choose another --output",
        )
        require(
            "config.yaml" in found,
            f"{self.path} holds {found[0]} but no config.yaml, so it cannot be resumed",
        )
        saved = recipes.deciding(recipes.read(self.path / "config.yaml"))
        now = recipes.deciding(recipes.as_stored(self._config))
        changed = [
            f"{name} was {value} and is now {now.get(name, 'not a setting')}"
            for name, value in saved.items()
            if now.get(name, ...) != value
        ]
        require(not changed, f"{self.path} cannot be resumed with other settings: {'; '.join(changed)}")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Become the folder's only writer."""
        with sole_writer(self.path):
            self.check()  # again: a job may have come and gone since the first look
            remove_drafts(self.path)
            remove_drafts(self.path / "checkpoints")
            yield

    def write(self, name: str, text: str) -> None:
        write_text(self.path / name, text, RESUME)

    def summary(self) -> dict[str, Any] | None:
        """Written last, so only a finished run has one."""
        path = self.path / "summary.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None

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
        for log, size in self.log_sizes().items():
            os.truncate(self.path / log, min(size, sizes.get(log, 0)))


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
