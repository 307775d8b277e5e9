"""A stretch of updates of one kind: supervised or RL."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from canvasanneal.runs.checkpoint import Checkpoint
from canvasanneal.training.engines.base import Engine


class Logs(NamedTuple):
    """What one update adds to the run's logs. It is the same on every rank."""

    metrics: dict[str, Any]
    samples: Sequence[dict[str, Any]] = ()


class Stage(ABC):
    """A source of updates. It is built before weights are loaded, so that it can refuse bad data early."""

    label: str
    steps: int
    steps_per_round = 1
    reward_faults: Mapping[str, str | None] = {}
    """The reason that a source got no reward in the latest round, by source; None if it got one."""

    @abstractmethod
    def updates(self, engine: Engine, done: int) -> Iterator[Logs]:
        """Make the updates after the first `done`, one for each item."""

    def begin(self, engine: Engine, checkpoint: Checkpoint | None) -> None:  # noqa: B027
        """Start afresh, or from what `tensors` and `record` gave a checkpoint."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return iter(())

    def record(self) -> Any:
        return None
