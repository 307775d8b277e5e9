"""Optional copies of the metrics, for TensorBoard and Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from canvasanneal import distributed
from canvasanneal.errors import Stopped, require
from canvasanneal.training.config import RunConfig

Sink = Callable[[int, dict[str, Any]], None]


def check_sinks(config: RunConfig) -> None:
    for package in ("tensorboard", "wandb"):
        require(
            not getattr(config, package) or find_spec(package), f"--{package} needs: pip install {package}"
        )


@contextmanager
def open_sinks(config: RunConfig, folder: Path, run_id: str, done: int) -> Iterator[Sink]:
    """A resumed run continues the same curves after step `done`."""
    with ExitStack() as stack:
        board = tracker = None
        if config.tensorboard and distributed.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(SummaryWriter(folder / "tensorboard", purge_step=done + 1))
        if config.wandb and distributed.rank() == 0:
            import wandb

            tracker = stack.enter_context(
                wandb.init(
                    project=config.wandb,
                    name=folder.name,
                    id=run_id,
                    resume="allow",
                    dir=folder,
                    config=asdict(config),
                )
            )

        def write(step: int, metrics: dict[str, Any]) -> None:
            known = {name: value for name, value in metrics.items() if value is not None}
            if board:
                for name, value in known.items():
                    board.add_scalar(name, value, step)
            if tracker:
                tracker.log(known, step=step)

        try:
            yield write
        except Stopped:
            stack.close()  # or Weights & Biases would print a traceback and mark the run as failed
            raise
