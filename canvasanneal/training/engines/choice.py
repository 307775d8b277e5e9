"""Which engine a run gets."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

from canvasanneal import distributed
from canvasanneal.errors import require
from canvasanneal.models.policy import Policy
from canvasanneal.training.config import RunConfig
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.engines.plain import TorchEngine
from canvasanneal.training.engines.zero_settings import zero_settings


class EnginePlan(NamedTuple):
    start: Callable[[Policy], Engine]
    zero_stage: int = 0
    offload: bool = False


def plan_engine(config: RunConfig, device: torch.device, dtype: torch.dtype) -> EnginePlan:
    """The engine to start. Its settings are checked here, before any weights are loaded."""
    wanted = config.engine.needs_deepspeed or distributed.launched()
    if config.engine.name == "torch" or (config.engine.name == "auto" and not wanted):
        require(distributed.size() == 1, f"engine.name torch is for one process, not {distributed.size()}")
        return EnginePlan(partial(TorchEngine, config=config.optimizer))

    require(find_spec("deepspeed"), "this run needs DeepSpeed: DS_BUILD_OPS=0 pip install deepspeed")
    settings = zero_settings(config.engine, dtype)

    def start(policy: Policy) -> Engine:
        # DeepSpeed takes its device from these, and would otherwise move the model to the first GPU.
        os.environ["DS_ACCELERATOR"] = device.type
        os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
        from canvasanneal.training.engines.zero import DeepSpeedEngine

        return DeepSpeedEngine(policy, config.optimizer, settings)

    zero = settings["zero_optimization"]
    return EnginePlan(start, zero["stage"], zero.get("offload_optimizer", {}).get("device", "none") != "none")
