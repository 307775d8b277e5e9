"""What is called after each update: the user's own functions, then TensorBoard and Weights & Biases."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, RunError, Stopped, require
from canvasanneal.models.policy import Policy
from canvasanneal.plugins import import_object
from canvasanneal.training.config import RunConfig

Callback = Callable[[int, dict[str, Any], Policy], bool | None]
"""Gets the step, its metrics, to which it may add, and the model. True saves the run and stops it."""


def own_callbacks(config: RunConfig) -> list[Callback]:
    """The user's callbacks. Also refuses TensorBoard or Weights & Biases if it is not installed."""
    for package in ("tensorboard", "wandb"):
        require(
            not getattr(config, package) or find_spec(package), f"--{package} needs: pip install {package}"
        )
    callbacks = []
    for path in [config.callbacks] if isinstance(config.callbacks, str) else config.callbacks:
        callbacks.append(import_object(path, "callbacks"))
        try:
            inspect.signature(callbacks[-1]).bind("step", "metrics", "model")
        except TypeError as error:
            raise InputError(f"callbacks: {path} must take (step, metrics, model): {error}") from None
    return callbacks


def call_back(callbacks: list[Callback], step: int, metrics: dict[str, Any], model: Policy) -> bool:
    """Whether one of them returned True. The tensors and arrays that they add to `metrics` become numbers."""
    stops = False
    for callback in callbacks:
        stops |= _plain(callback(step, metrics, model)) is True
        for name, value in metrics.items():
            metrics[name] = _plain(value)
            try:
                json.dumps(metrics[name])
            except (TypeError, ValueError) as error:
                raise RunError(
                    f"a callback added {name} to the metrics, which cannot be logged: {error}"
                ) from None
    return stops


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


@contextmanager
def built_in_callbacks(config: RunConfig, folder: Path, run_id: str, done: int) -> Iterator[list[Callback]]:
    """The callbacks that log metrics. A resumed run continues the same curves after step `done`."""
    callbacks: list[Callback] = []
    with ExitStack() as stack:
        if config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(SummaryWriter(folder / "tensorboard", purge_step=done + 1))

            def plot(step: int, metrics: dict[str, Any], _: Policy) -> None:
                for name, value in _numbers(metrics).items():
                    board.add_scalar(name, value, step)

            callbacks.append(plot)
        if config.wandb:
            import wandb

            place: dict[str, Any] = {"project": config.wandb, "name": folder.name, "dir": folder}
            run = stack.enter_context(wandb.init(id=run_id, resume="allow", config=asdict(config), **place))
            callbacks.append(lambda step, metrics, _: run.log(_numbers(metrics), step=step))
        try:
            yield callbacks
        except Stopped:
            stack.close()  # or Weights & Biases would print a traceback and mark the run as failed
            raise


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
