"""Files: read as text in one way, and written by one job at a time, either whole or not at all."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from canvasanneal.errors import InputError, RunError, require

# What to do after a failed write.
RESUME = "Earlier checkpoints are intact: make room, then add --resume"
RERUN = "The same command goes on from here"

logger = logging.getLogger(__name__)


def decode(content: bytes) -> str:
    """UTF-8 text, without the byte-order mark that Windows programs put first. Raises UnicodeDecodeError."""
    return content.decode("utf-8-sig")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with plain line ends."""
    try:
        return decode(read_bytes(path)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def read_saved_text(path: Path) -> str:
    """The text of a data file as people save one, compressed or not, with plain line ends."""
    import pyarrow
    from bs4 import UnicodeDammit

    try:
        with pyarrow.input_stream(path) as stream:  # which unpacks by the name's suffix
            content = stream.read()
    except OSError as error:
        raise InputError(f"{path}: {os.strerror(error.errno) if error.errno else error}") from None
    if not content:
        return ""
    # It goes by a byte-order mark, then tries UTF-8, and only then lets chardet guess a code page.
    read = UnicodeDammit(content, user_encodings=["utf-8"])
    if not str(read.original_encoding).startswith("utf"):
        message = "%s is not UTF-8, so it was read as %s. If that is wrong, save the file as UTF-8"
        logger.warning(message, path, read.original_encoding)
    return (read.unicode_markup or "").replace("\r\n", "\n").replace("\r", "\n")


def json_object(content: bytes, place: str | Path, advice: str = "", **options: Any) -> dict[str, Any]:
    """The object that a file, or one line of it, holds. `options` are those of `json.loads`."""
    try:
        value = json.loads(decode(content), **options)
    except ValueError as error:
        raise InputError(f"{place} is not valid JSON ({error}){advice}") from None
    require(isinstance(value, dict), f"{place} must hold a JSON object{advice}")
    return value


def write_text(target: Path, text: str, advice: str) -> None:
    with replacing(target, advice) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def replacing(target: Path, advice: str = RESUME, *, keep_as: Path | None = None) -> Iterator[Path]:
    """An atomic write: a path, for a file or a folder, which becomes `target` once whole and on disk.

    A folder that it replaces is first moved to `keep_as`, or else discarded.
    """
    draft = target.with_name(f".{target.name}.partial")
    with reporting_disk_errors(target, advice):
        try:
            _remove(draft)  # a killed job's
            yield draft
            for path in (*draft.rglob("*"), draft):
                _sync(path)
            if draft.is_dir() and target.is_dir():
                if keep_as:
                    target.rename(keep_as)
                discard(target)
            draft.replace(target)
            _sync(target.parent)
        finally:
            _remove(draft)


@contextmanager
def reporting_disk_errors(target: Path, advice: str = RESUME) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"could not write {target}: {error}. {advice}") from error


@contextmanager
def sole_writer(output: Path, *, is_file: bool = False) -> Iterator[None]:
    """Create the output's folder and hold its lock, which the system frees if this process dies."""
    import filelock  # not at the top, where every grading process would wait for it

    real = Path(os.path.realpath(output))  # so that a link to a file leads to the same lock
    lock_file = real.parent / f".{real.name}.lock" if is_file else output / ".lock"
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another job is writing {output}: stop it, or choose another --output") from None
    except OSError as error:
        raise InputError(f"--output {output} cannot be written: {error}") from error
    with lock:
        try:
            yield
        finally:
            if is_file:  # the folder is the user's
                lock_file.unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Remove a folder, if it is there. It is renamed first, so that a kill cannot leave half of it."""
    if folder.exists():
        _remove(doomed := folder.with_name(f".{folder.name}.old.partial"))
        _remove(folder.rename(doomed))


def remove_drafts(folder: Path, names: Iterable[str]) -> None:
    """Clear away what a killed job was writing or removing under those names, which may be patterns."""
    for name in names:
        for draft in (*folder.glob(f".{name}.partial"), *folder.glob(f".{name}.old.partial")):
            _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
