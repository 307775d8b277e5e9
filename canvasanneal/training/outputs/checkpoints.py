"""Writing checkpoints, each whole or not at all, and finding the one to resume from."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.saved.checkpoint import (
    INDEX,
    VERSION,
    Checkpoint,
    Damaged,
    checkpoint_name,
    file_sha256,
    json_sha256,
    oldest_first,
)
from canvasanneal.storage import discard, replacing

_SHARD_BYTES = 2**30

logger = logging.getLogger(__name__)


class Checkpoints:
    """A run's checkpoints/ folder, which only the leading rank changes."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep

    def save(
        self, stage: str, step: int, record: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]
    ) -> None:
        with replacing(self._folder / checkpoint_name(stage, step)) as draft:
            draft.mkdir(parents=True)
            shard_of: dict[str, str] = {}
            digests = {}
            for number, shard in enumerate(_shards(tensors)):
                path = draft / f"state-{number:05d}.safetensors"
                save_file(shard, path)
                shard_of |= dict.fromkeys(shard, path.name)
                digests[path.name] = file_sha256(path)
            state = {"stage": stage, "step": step, "record": record, "shard_of": shard_of, "sha256": digests}
            index = {"version": VERSION, "state_sha256": json_sha256(state), "state": state}
            (draft / INDEX).write_text(json.dumps(index), encoding="utf-8")
        for old in oldest_first(self._folder)[: -self._keep]:
            discard(old)

    def newest(self) -> Checkpoint | None:
        """The newest intact checkpoint. Damaged newer ones are reported, and renamed to *.damaged."""
        damaged: dict[Path, str] = {}
        for folder in reversed(oldest_first(self._folder)):
            try:
                checkpoint = Checkpoint.open(folder).verified()
            except Damaged as error:
                damaged[folder] = str(error)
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
        """Of every checkpoint that a run might yet resume from."""
        for folder in oldest_first(self._folder):
            with suppress(Damaged):
                yield Checkpoint.open(folder).record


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
