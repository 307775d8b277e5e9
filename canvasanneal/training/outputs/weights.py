"""What a finished run leaves: its weights, and a record of what made them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from canvasanneal import distributed
from canvasanneal.evaluation.subject import describe_environment
from canvasanneal.models.peft_format import write_adapter
from canvasanneal.models.saving import write_model
from canvasanneal.runs.export import is_adapter
from canvasanneal.storage import replacing
from canvasanneal.training.config import RunConfig
from canvasanneal.training.engines.base import WEIGHTS, Engine


def save_result(engine: Engine, config: RunConfig, folder: Path, writes_model: bool) -> str:
    """Writes adapter/, model/ or both, and returns the name of the main one."""
    as_adapter = is_adapter(config.finetune, engine.origin)
    if as_adapter:
        _save(engine, config, write_adapter, replacing(folder / "adapter"))
    if writes_model:
        _save(engine, config, write_model, replacing(folder / "model"))
    return "adapter" if as_adapter else "model"


def save_best(engine: Engine, config: RunConfig, target: AbstractContextManager[Path]) -> None:
    """Write best/, in the form of the main result."""
    write = write_adapter if is_adapter(config.finetune, engine.origin) else write_model
    _save(engine, config, write, target)


def _save(
    engine: Engine, config: RunConfig, write: Callable[..., None], target: AbstractContextManager[Path]
) -> None:
    masters = {name: engine.read(WEIGHTS, name) for name in engine.trained if config.finetune == "lora"}
    with engine.whole_policy() as policy:
        if distributed.rank() == 0:
            with target as draft:
                write(policy, draft, masters)


def describe_run(engine: Engine, config: RunConfig) -> dict[str, Any]:
    with engine.whole_policy() as policy:
        environment = describe_environment(policy, config.sampling)
    environment["backends"]["engine"] = engine.description
    return environment
