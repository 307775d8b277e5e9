"""Reading checkpoints, which are checksummed and independent of the engine and the number of ranks."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from canvasanneal.errors import require

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 3
STAGES = ("warmup", "step")
INDEX = "checkpoint.json"
# Version 1 kept only who wrote each token and which rewards failed, which is all that its objectives read.
_FROM_EARLIER: dict[str, Callable[[Callable[[str], Tensor]], Tensor]] = {
    "round/commit_step_BGN": lambda stored: -stored("round/teacher_BGN").long(),
    "round/logprobs_BGN": lambda stored: stored("round/teacher_BGN").float().zero_(),
    "round/rewards_BG": lambda stored: (ok := stored("round/graded_BG")).double().zero_().where(ok, math.nan),
    # Version 2 kept no verdicts, which none of its settings read.
    "round/verdicts_BG": lambda stored: stored("round/rewards_BG").fill_(math.nan),
}


class Damaged(Exception):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    stage: str
    step: int
    record: dict[str, Any]
    """The run's state other than tensors."""
    shard_of: dict[str, str]
    sha256: dict[str, str]
    """Of each shard."""

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        """Reads and checks the index alone."""
        try:
            index = json.loads((folder / INDEX).read_text(encoding="utf-8"))
            version = int(index["version"])
            if version <= VERSION:
                if json_sha256(index["state"]) != index["state_sha256"]:
                    raise ValueError(f"{INDEX} does not match its checksum")
                checkpoint = cls(folder, **index["state"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise Damaged(f"checkpoint {folder} is damaged ({error})") from error
        require(
            version <= VERSION, f"{folder} has format {version}; upgrade CanvasAnneal, which reads {VERSION}"
        )
        return checkpoint

    def verified(self, prefix: str = "") -> Checkpoint:
        """Checks the shards that hold tensors whose names begin so."""
        for shard in sorted({shard for name, shard in self.shard_of.items() if name.startswith(prefix)}):
            try:
                if file_sha256(self.folder / shard) != self.sha256[shard]:
                    raise ValueError(f"{shard} does not match its checksum")
            except (OSError, ValueError) as error:
                raise Damaged(f"checkpoint {self.folder} is damaged ({error})") from error
        return self

    def tensor(self, name: str) -> Tensor:
        if name not in self.shard_of and name in _FROM_EARLIER:
            return _FROM_EARLIER[name](self.tensor)
        with safe_open(self.folder / self.shard_of[name], "pt") as shard:
            return shard.get_tensor(name).clone()  # a view would keep the file mapped after it is pruned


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
