"""Reading and writing safetensors checkpoints, without ever holding a second copy of the weights."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from canvasanneal.errors import InputError, first_line, require
from canvasanneal.grouping import batched
from canvasanneal.models.files import INDEX, SINGLE, weight_files, write_json

SHARD_BYTES = 2**30
_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
_MAPPED_BYTES = 2**28  # pages read through a mapping count as resident until it is closed


@dataclass(frozen=True)
class Stored:
    file: Path
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _FLOAT_BYTES[self.dtype]


def read_header(file: Path) -> dict[str, Stored]:
    """The tensors of one file. Opening it also checks that it is as long as its header says."""
    require(file.is_file(), f"{file} is missing")
    try:
        with safe_open(file, "pt") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            return {
                name: Stored(file.absolute(), tuple(s.get_shape()), s.get_dtype())
                for name, s in slices.items()
            }
    except SafetensorError as error:
        raise InputError(f"{file} is truncated or damaged ({error}): download or copy it again") from error


def _fetch_header(repository: str, file: Path) -> dict[str, Stored]:
    """The tensors of a file that is not yet downloaded. Its snapshot folder is named after its revision."""
    from huggingface_hub import parse_safetensors_file_metadata

    try:
        header = parse_safetensors_file_metadata(repository, file.name, revision=file.parent.name)
    except Exception as error:  # the hub's errors, and its HTTP client's, share no other base
        raise InputError(f"cannot read {file.name} of {repository}: {first_line(error)}") from error
    return {name: Stored(file, tuple(entry.shape), entry.dtype) for name, entry in header.tensors.items()}


def read_headers(folder: Path, repository: str | None = None) -> dict[str, Stored]:
    """The tensors of every shard, which need not have been downloaded if the hub's `repository` is given."""
    found = repository or (folder / INDEX).exists() or (folder / SINGLE).exists()
    require(found, f"{folder} has no weights: it needs {SINGLE} or {INDEX}")
    stored: dict[str, Stored] = {}
    for file in (folder / name for name in weight_files(folder)):
        header = _fetch_header(repository, file) if repository and not file.exists() else read_header(file)
        for name, entry in header.items():
            require(name not in stored, f"{folder}: tensor {name} is in more than one shard")
            stored[name] = entry
    return stored


def check_tensors(stored: Mapping[str, Stored], wanted: Mapping[str, Tensor], source: Path) -> None:
    for names, problem in (
        (wanted.keys() - stored.keys(), "is missing"),
        (stored.keys() - wanted.keys(), "has no place in this model"),
    ):
        if names:
            others = f", and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(f"{source}: tensor {min(names)} {problem}{others}")
    for name, tensor in wanted.items():
        entry = stored[name]
        if entry.shape != tensor.shape:
            raise InputError(f"{entry.file}: {name} has shape {list(entry.shape)}, not {list(tensor.shape)}")
        if entry.dtype not in _FLOAT_BYTES:
            raise InputError(f"{entry.file}: {name} is {entry.dtype}; quantised weights are not supported")


def read_tensor(stored: Mapping[str, Stored], name: str) -> Tensor:
    try:
        with safe_open(stored[name].file, "pt") as opened:
            return opened.get_tensor(name)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {name} from {stored[name].file}: {error}") from error


def read_tensors(stored: Mapping[str, Stored]) -> Iterator[tuple[str, Tensor]]:
    """Each name and tensor, shard by shard. Let go of each tensor before asking for the next."""
    for file in sorted({entry.file for entry in stored.values()}):
        names = (name for name, entry in stored.items() if entry.file == file)
        for run in batched(names, lambda name: stored[name].nbytes, _MAPPED_BYTES):
            with safe_open(file, "pt") as opened:
                for name in run:
                    yield name, opened.get_tensor(name)


def write_shards(folder: Path, layout: Mapping[str, Tensor], values: Iterable[Tensor]) -> None:
    """Write `values`, which are made one shard at a time, under the names and dtypes of `layout`."""
    runs, remaining = list(batched(layout, lambda name: layout[name].nbytes, SHARD_BYTES)), iter(values)
    files: dict[str, str] = {}
    for number, run in enumerate(runs, 1):
        file = SINGLE if len(runs) == 1 else f"model-{number:05d}-of-{len(runs):05d}.safetensors"
        write_file(
            folder / file, {name: next(remaining).to("cpu", layout[name].dtype, copy=True) for name in run}
        )
        files |= dict.fromkeys(run, file)
    if len(runs) > 1:
        total = sum(tensor.nbytes for tensor in layout.values())
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def write_file(file: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    save_file(tensors, file, metadata={"format": "pt", **metadata})
    if metadata:
        _sort_metadata(file)


def _sort_metadata(file: Path) -> None:
    """The library writes the keys in a random order, and the same weights must have the same hash."""
    with file.open("r+b") as opened:
        size = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        opened.seek(8)
        opened.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(size))
