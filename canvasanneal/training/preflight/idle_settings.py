"""Settings that were changed, and that the run's other choices leave without effect."""

from collections.abc import Iterator
from operator import attrgetter

from canvasanneal.plugins import is_own
from canvasanneal.rl.objectives import get_objective
from canvasanneal.tasks.base import Task
from canvasanneal.training.config import RunConfig, TrainConfig

_BETA = ["curriculum.alpha", "curriculum.beta"]
_HINTS = ["guidance.hint_share", "guidance.hint_length"]
_UNREAD_BY_GUIDANCE = {
    "canvasanneal": ["guidance.fade", *_HINTS],
    "adaptive": [*_BETA, "curriculum.uniform", *_HINTS],
    "igpo": [*_BETA, "curriculum.uniform", "curriculum.p_pure", "curriculum.masking", "guidance.fade"],
}


def idle_settings(config: RunConfig, task: Task, block_size: int | None) -> list[str]:
    """A sentence for each. They are no error, since recipes that are joined may bring them."""
    default = type(config)()
    return [
        f"{name} has no effect with {cause}"
        for cause, names in _unread(config, task, block_size)
        for name in names
        if attrgetter(name)(config) != attrgetter(name)(default)
    ]


def _unread(config: RunConfig, task: Task, block_size: int | None) -> Iterator[tuple[str, list[str]]]:
    if not task.has_brief_form:
        yield f"the {task.name} task", ["task.brief"]
    if block_size and config.sampling.block_length != block_size:
        yield f"a block model, whose blocks have {block_size} tokens", ["sampling.block_length"]
    if config.sampling.tokens_per_step:
        yield "sampling.tokens_per_step", ["sampling.steps"]
    if config.finetune == "full":
        yield "finetune full", ["lora.rank", "lora.alpha", "lora.targets"]
    if config.model.path:
        yield "model.path", ["small_model"]
    if not config.validation.every:
        yield "validation.every 0", ["validation.size"]
    if not isinstance(config, TrainConfig):
        return
    yield f"guidance.name {config.guidance.name}", _UNREAD_BY_GUIDANCE.get(config.guidance.name, [])
    if config.guidance.name == "canvasanneal" and config.curriculum.uniform:
        yield "curriculum.uniform", _BETA
    name = config.objective.name
    if is_own(name):
        return
    if not get_objective(name).has_ratio:
        yield f"objective.name {name}", ["objective.clip", "objective.clip_high"]
    if name == "wd1":
        yield "objective.name wd1", ["objective.average"]
    if name != "trajectory":
        yield f"objective.name {name}", ["objective.states", "objective.thinning", "objective.correction"]
    elif config.objective.prompt_mask_rate:
        yield "objective.name trajectory, which shows the whole prompt", ["objective.prompt_mask_rate"]
    if name not in ("espo", "spg"):
        yield f"objective.name {name}", ["objective.draws"]
    if name != "spg":
        yield f"objective.name {name}", ["objective.bound_power", "objective.bound_share"]
