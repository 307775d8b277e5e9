"""Checkpoints: atomic, checksummed, and independent of the engine and the number of ranks."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.storage import replacing

VERSION = 2
STAGES = ("warmup", "step")
_SHARD_BYTES = 2**30
_INDEX = "checkpoint.json"
# Version 1 kept only who wrote each token and which rewards failed, which is all that its objectives read.
_FROM_VERSION_1: dict[str, Callable[[Callable[[str], Tensor]], Tensor]] = {
    "round/commit_step_BGN": lambda stored: -stored("round/teacher_BGN").long(),
    "round/logprobs_BGN": lambda stored: torch.zeros(stored("round/teacher_BGN").shape),
    "round/rewards_BG": lambda stored: torch.where(stored("round/graded_BG"), 0, torch.nan).double(),
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    stage: str
    step: int
    record: dict[str, Any]
    """The run's state other than tensors."""
    shard_of: dict[str, str]

    def tensor(self, name: str) -> Tensor:
        if name not in self.shard_of and name in _FROM_VERSION_1:
            return _FROM_VERSION_1[name](self.tensor)
        with safe_open(self.folder / self.shard_of[name], "pt") as shard:
            return shard.get_tensor(name).clone()  # a view would keep the file mapped after it is pruned


class Checkpoints:
    """A run's checkpoints/ folder, which only the leading rank changes."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep

    def save(
        self, stage: str, step: int, record: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]
    ) -> None:
        with replacing(self._folder / f"{stage}-{step:06d}") as draft:
            draft.mkdir(parents=True)
            shard_of: dict[str, str] = {}
            digests = {}
            for number, shard in enumerate(_shards(tensors)):
                path = draft / f"state-{number:05d}.safetensors"
                save_file(shard, path)
                shard_of |= dict.fromkeys(shard, path.name)
                digests[path.name] = _digest(path)
            state = {"stage": stage, "step": step, "record": record, "shard_of": shard_of, "sha256": digests}
            index = {"version": VERSION, "state_sha256": _json_digest(state), "state": state}
            (draft / _INDEX).write_text(json.dumps(index), encoding="utf-8")
        for old in self._oldest_first()[: -self._keep]:
            # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))

    def newest(self) -> Checkpoint | None:
        """The newest intact checkpoint. Damaged newer ones are reported, and renamed to *.damaged."""
        damaged: dict[Path, str] = {}
        for folder in reversed(self._oldest_first()):
            try:
                checkpoint = _open(folder)
            except InputError:
                raise
            except (OSError, ValueError, LookupError, TypeError) as error:
                damaged[folder] = f"checkpoint {folder} is damaged ({error})"
                continue
            for bad, finding in damaged.items():
                logger.warning("%s; going on from %s", finding, folder.name)
                shutil.rmtree(bad.with_suffix(".damaged"), ignore_errors=True)
                bad.rename(bad.with_suffix(".damaged"))
            return checkpoint
        if damaged:
            raise InputError(f"{'; '.join(damaged.values())}. None is intact: remove them to start again")
        return None

    def _oldest_first(self) -> list[Path]:
        names = (re.fullmatch(rf"({'|'.join(STAGES)})-(\d+)", path.name) for path in self._folder.glob("*"))
        order = sorted((STAGES.index(name[1]), int(name[2]), name[0]) for name in names if name)
        return [self._folder / name for *_, name in order]


def _open(folder: Path) -> Checkpoint:
    index = json.loads((folder / _INDEX).read_text(encoding="utf-8"))
    if index["version"] > VERSION:
        raise InputError(
            f"{folder} has format {index['version']}; upgrade CanvasAnneal, which reads {VERSION}"
        )
    state = index["state"]
    if _json_digest(state) != index["state_sha256"]:
        raise ValueError(f"{_INDEX} does not match its checksum")
    for name, digest in state.pop("sha256").items():
        if _digest(folder / name) != digest:
            raise ValueError(f"{name} does not match its checksum")
    return Checkpoint(folder, **state)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        shard[name] = tensor.detach().to("cpu", copy=True).contiguous()
        size += tensor.nbytes
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
