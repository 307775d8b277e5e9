"""Settings that name a training run's weights."""

from dataclasses import dataclass, field

from canvasanneal.errors import require
from canvasanneal.settings.traits import FREE, OF_ONE_CALL, PATH


@dataclass(frozen=True, kw_only=True)
class RunChoice:
    run: str | None = field(default=None, metadata=FREE | OF_ONE_CALL | PATH)
    """The folder of a train or sft run, whose weights are the model. Its task and canvas are the defaults,
    unless a recipe or file names a task."""
    checkpoint: str | int | None = field(default=None, metadata=FREE | OF_ONE_CALL)
    """Which of the run's weights: a step, best or last. By default a finished run's result."""


@dataclass(frozen=True)
class ExportConfig(RunChoice):
    output: str | None = field(default=None, metadata=PATH)
    """A new folder for the model or adapter."""
    merge: bool = False
    """Write a whole model, with the run's adapter merged in."""

    def __post_init__(self) -> None:
        require(self.run, "name the run's folder with --run")
        require(self.output, "name a new folder with --output")
