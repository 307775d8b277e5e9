"""Checkpoints: checksummed, written whole or not at all, and independent of the engine and of the ranks."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from canvasanneal.errors import InputError
from canvasanneal.grouping import batched
from canvasanneal.runs.upgrade import CHECKPOINT_TENSORS
from canvasanneal.storage import discard, replacing

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 3
STAGES = ("warmup", "step")
INDEX = "checkpoint.json"
_SHARD_BYTES = 2**30

logger = logging.getLogger(__name__)


class Damaged(InputError):
    """A checkpoint is not as it was written."""

    def __str__(self) -> str:
        return f"{self.args[0]}: choose another step as --checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    stage: str
    step: int
    record: dict[str, Any]
    """The run's state other than tensors."""
    shard_of: dict[str, str]
    sha256: dict[str, str]
    """The checksum of each shard."""

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        """The checkpoint in a folder, of which only the index is read and checked."""
        try:
            index = json.loads((folder / INDEX).read_text(encoding="utf-8"))
            if (version := int(index["version"])) <= VERSION:
                if json_sha256(index["state"]) != index["state_sha256"]:
                    raise ValueError(f"{INDEX} does not match its checksum")
                return cls(folder, **index["state"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise Damaged(f"checkpoint {folder} is damaged ({error})") from error
        raise InputError(f"{folder} has format {version}; upgrade CanvasAnneal, which reads {VERSION}")

    def verified(self, prefix: str = "") -> Checkpoint:
        """The checkpoint, once the shards of the tensors whose names begin with `prefix` are checked."""
        for shard in sorted({shard for name, shard in self.shard_of.items() if name.startswith(prefix)}):
            try:
                if file_sha256(self.folder / shard) != self.sha256[shard]:
                    raise ValueError(f"{shard} does not match its checksum")
            except (OSError, ValueError) as error:
                raise Damaged(f"checkpoint {self.folder} is damaged ({error})") from error
        return self

    def tensor(self, name: str) -> Tensor:
        if name not in self.shard_of and name in CHECKPOINT_TENSORS:
            return CHECKPOINT_TENSORS[name](self.tensor)
        with safe_open(self.folder / self.shard_of[name], "pt") as shard:
            return shard.get_tensor(name).clone()  # a view would keep the file mapped after it is pruned


@dataclass(frozen=True)
class Checkpoints:
    """A run's checkpoints/ folder, which only the leading rank changes."""

    folder: Path
    keep: int = 1

    def save(
        self, stage: str, step: int, record: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]
    ) -> None:
        from safetensors.torch import save_file  # it needs torch, which --help does not wait for

        with replacing(self.folder / checkpoint_name(stage, step)) as draft:
            draft.mkdir(parents=True)
            shard_of: dict[str, str] = {}
            digests = {}
            copies = ((name, tensor.detach().to("cpu", copy=True).contiguous()) for name, tensor in tensors)
            for number, shard in enumerate(map(dict, batched(copies, lambda x: x[1].nbytes, _SHARD_BYTES))):
                path = draft / f"state-{number:05d}.safetensors"
                save_file(shard, path)
                shard_of |= dict.fromkeys(shard, path.name)
                digests[path.name] = file_sha256(path)
            state = {"stage": stage, "step": step, "record": record, "shard_of": shard_of, "sha256": digests}
            index = {"version": VERSION, "state_sha256": json_sha256(state), "state": state}
            (draft / INDEX).write_text(json.dumps(index), encoding="utf-8")
        for old in oldest_first(self.folder)[: -self.keep]:
            discard(old)

    def newest(self) -> Checkpoint | None:
        """The newest intact checkpoint. Damaged newer ones are reported, and renamed to *.damaged."""
        damaged: dict[Path, str] = {}
        for folder in reversed(oldest_first(self.folder)):
            try:
                checkpoint = Checkpoint.open(folder).verified()
            except Damaged as error:
                damaged[folder] = error.args[0]
                continue
            for bad, finding in damaged.items():
                logger.warning("%s; going on from %s", finding, folder.name)
                discard(bad.with_suffix(".damaged"))
                bad.rename(bad.with_suffix(".damaged"))
            return checkpoint
        if damaged:
            raise InputError(f"{'; '.join(damaged.values())}. None is intact: remove them to start again")
        return None

    def records(self) -> Iterator[dict[str, Any]]:
        """The record of every checkpoint that a run might yet resume from, the newest first."""
        for folder in reversed(oldest_first(self.folder)):
            with suppress(Damaged):  # a job may be removing it, and a damaged one is for --resume to name
                yield Checkpoint.open(folder).record


def checkpoint_name(stage: str, step: int) -> str:
    return f"{stage}-{step:06d}"


def oldest_first(checkpoints: Path) -> list[Path]:
    names = (re.fullmatch(rf"({'|'.join(STAGES)})-(\d+)", path.name) for path in checkpoints.glob("*"))
    order = sorted((STAGES.index(name[1]), int(name[2]), name[0]) for name in names if name)
    return [checkpoints / name for *_, name in order]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
