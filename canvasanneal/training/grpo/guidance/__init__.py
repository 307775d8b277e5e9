"""How the teacher's traces reach a round's canvases. Each choice is a file that defines GUIDANCE."""

import copy
from importlib import import_module

from canvasanneal.errors import require
from canvasanneal.plugins import import_object, is_own
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.guidance.base import Guidance


def get_guidance(config: TrainConfig, mask_id: int) -> Guidance:
    """A copy for this run, so that one run's state does not reach the next."""
    name = config.guidance.name
    found = (
        import_object(name, "guidance.name") if is_own(name) else import_module(f"{__name__}.{name}").GUIDANCE
    )
    guidance = found() if isinstance(found, type) and issubclass(found, Guidance) else copy.copy(found)
    require(isinstance(guidance, Guidance), f"guidance.name: {name} is not a canvasanneal.Guidance")
    guidance.config, guidance.mask_id, guidance.state = config, mask_id, copy.deepcopy(guidance.state)
    return guidance
