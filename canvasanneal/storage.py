"""Writing a file or folder so that a kill or a full disk leaves either all of it or none."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from canvasanneal.errors import RunError


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` once it is whole and on disk."""
    draft = target.with_name(f".{target.name}.partial")
    with reporting_disk_errors(target):
        try:
            yield draft
            for path in (*draft.rglob("*"), draft):
                _sync(path)
            if target.is_dir():
                shutil.rmtree(target)
            draft.replace(target)
            _sync(target.parent)
        finally:
            _remove(draft)


@contextmanager
def reporting_disk_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"could not write {target}: {error}. Earlier checkpoints are intact: make room, then add --resume"
        ) from error


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed job was writing."""
    for draft in folder.glob(".*.partial"):
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
