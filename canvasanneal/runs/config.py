"""Settings that name a training run's weights."""

from dataclasses import dataclass

from canvasanneal.errors import require


@dataclass(frozen=True, kw_only=True)
class RunChoice:
    run: str | None = None
    """The folder of a train or sft run, whose weights are the model. Its task and canvas are the defaults,
    unless a recipe or file names a task."""
    checkpoint: str | int | None = None
    """Which of the run's weights: a step, best or last. By default a finished run's result."""


@dataclass(frozen=True)
class ExportConfig(RunChoice):
    output: str | None = None
    """A new folder for the model or adapter."""
    merge: bool = False
    """Write a whole model, with the run's adapter merged in."""

    def __post_init__(self) -> None:
        require(self.run, "name the run's folder with --run")
        require(self.output, "name a new folder with --output")
