"""What a finished run leaves: its weights, and a record of what made them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from canvasanneal import distributed
from canvasanneal.evaluation.subject import describe_environment
from canvasanneal.models.saving import save_adapter, save_model
from canvasanneal.storage import replacing
from canvasanneal.training.config import RunConfig
from canvasanneal.training.engines.base import WEIGHTS, Engine


def save_result(engine: Engine, config: RunConfig, folder: Path) -> str:
    """Writes adapter/, model/ or both, and returns the name of the main one."""
    is_adapter = _is_adapter(engine, config)
    if is_adapter:
        _save(engine, config, save_adapter, folder / "adapter")
    if config.merge or not is_adapter:
        _save(engine, config, save_model, folder / "model")
    return "adapter" if is_adapter else "model"


def save_best(engine: Engine, config: RunConfig, folder: Path) -> None:
    """Writes best/, in the form of the main result."""
    _save(engine, config, save_adapter if _is_adapter(engine, config) else save_model, folder / "best")


def _is_adapter(engine: Engine, config: RunConfig) -> bool:
    """A model that was built or converted on the spot has no base that an adapter could name."""
    return config.finetune == "lora" and engine.origin.path is not None and not engine.origin.converted


def _save(engine: Engine, config: RunConfig, write: Callable[..., None], target: Path) -> None:
    masters = {name: engine.read(WEIGHTS, name) for name in engine.trained if config.finetune == "lora"}
    with engine.whole_policy() as policy:
        if distributed.rank() == 0:
            with replacing(target) as draft:
                write(policy, draft, masters)


def describe_run(engine: Engine, config: RunConfig) -> dict[str, Any]:
    with engine.whole_policy() as policy:
        environment = describe_environment(policy, config.sampling)
    environment["backends"]["engine"] = engine.description
    return environment
