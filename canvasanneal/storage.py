"""Files: read as text in one way, and written by one job at a time, either whole or not at all."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from canvasanneal.errors import InputError, RunError

# What to do after a failed write.
RESUME = "Earlier checkpoints are intact: make room, then add --resume"
RERUN = "The same command goes on from here"
# Unicode, and the code pages in which Windows programs save text. Rarer ones only lead the guess astray.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5"),
)

logger = logging.getLogger(__name__)


def decode(content: bytes) -> str:
    """UTF-8, without the byte-order mark that Windows programs put first. Raises UnicodeDecodeError."""
    return content.decode("utf-8-sig")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """With plain line ends."""
    try:
        return decode(read_bytes(path)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def read_saved_text(path: Path) -> str:
    """A data file as people save one, compressed or not, with plain line ends."""
    import chardet
    import pyarrow

    try:
        with pyarrow.input_stream(path) as stream:  # which unpacks by the name's suffix
            content = stream.read()
    except OSError as error:
        raise InputError(f"{path}: {os.strerror(error.errno) if error.errno else error}") from None
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    encoding = found["encoding"] or "utf-8"  # control characters leave it without an opinion
    try:
        text = content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not {encoding.upper()} text; save the file as UTF-8") from None
    if not encoding.lower().startswith("utf") and (sample := re.search(r"[^\0-\x7f].{0,40}", text)):
        line, shown = (
            text.count("\n", 0, sample.start()) + 1,
            text[max(0, sample.start() - 20) : sample.end()],
        )
        message = (
            "%s is not UTF-8, and was read as %s, which is a guess: line %d has %r. If that is wrong, %s"
        )
        logger.warning(message, path, encoding, line, shown, "save the file as UTF-8")
    return text


def write_text(target: Path, text: str, advice: str) -> None:
    with replacing(target, advice) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def replacing(target: Path, advice: str = RESUME, *, keep_as: Path | None = None) -> Iterator[Path]:
    """A path to write, as a file or a folder, which becomes `target` once it is whole and on disk.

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
    """Remove it, if it is there. It is renamed first, so that a kill cannot leave half of it in its place."""
    if folder.exists():
        _remove(doomed := folder.with_name(f".{folder.name}.old.partial"))
        _remove(folder.rename(doomed))


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed job was writing."""
    for draft in folder.glob(".*.partial"):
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
