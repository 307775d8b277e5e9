"""Which settings belong to which sampler."""

import math
from dataclasses import replace

from canvasanneal.errors import require
from canvasanneal.models.policy import Policy
from canvasanneal.sampling.config import SamplingConfig

_OWN = "steps_per_canvas", "entropy_bound", "stop_entropy", "temperature_schedule"
_OF_UNMASKING = "tokens_per_step", "threshold", "editing_threshold", "remasking", "causal", "top_p", "top_k"


def fit_noise(model: Policy, config: SamplingConfig) -> SamplingConfig:
    """The settings with `steps_per_canvas`, if the noise is uniform. The other sampler's are refused."""
    if model.has_mask:
        _refuse(config, _OWN, "is only for a model with uniform noise, such as DiffusionGemma")
        return config
    assert model.block_size
    if config.top_k and config.top_k >= model.vocab_size:
        config = replace(config, top_k=None)
    _refuse(config, _OF_UNMASKING, "cannot be used with this model, whose sampler has no masks")
    steps = math.ceil(config.steps / math.ceil(config.length / model.block_size))
    return replace(config, steps_per_canvas=config.steps_per_canvas or steps)


def _refuse(config: SamplingConfig, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        require(
            getattr(config, name) == getattr(SamplingConfig, name),
            f"sampling.{name} {reason}: leave it unset",
        )
