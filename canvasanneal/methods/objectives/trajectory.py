"""Eq. 6 on the sampler's own states, so that every denoising step is trained and not only the first."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from canvasanneal.methods import Config, Maskable, Masking, choose, merge_steps, require, steps_of
from canvasanneal.methods.objectives import diffu_grpo


@dataclass
class Options:
    states: int | None = 8
    """The most states scored for a turn, or for a block of a block model. null is all."""
    thinning: Literal["merge", "sample"] = "merge"
    """The way to fit more steps than `states`: merge neighbours, or score a sample of them. The steps of a
    sampler that rewrites tokens are always sampled, since no one state stands for two of them. Under
    uniform noise a canvas's last step is always among them."""

    def __post_init__(self) -> None:
        require(
            self.states is None or self.states > 0, f"objective.states must be positive, not {self.states}"
        )


def draw(group: Maskable, config: Config, rng: np.random.Generator) -> list[Masking]:
    step_GN, live_GN = group.commit_step_GN, group.live_GN
    if group.steps_GS is not None:
        return [Masking(group.open_GN, steps_GS=_sampled(group.steps_GS, config, rng))]
    if config.states and config.thinning == "merge":
        return [Masking(group.open_GN, order_GN=merge_steps(step_GN, live_GN, config.states))]
    kept_GS = _sampled(steps_of(step_GN, live_GN), config, rng)
    return [Masking(group.open_GN, np.take_along_axis(kept_GS, step_GN.clip(min=0), 1), order_GN=step_GN)]


def _sampled(steps_GS: np.ndarray, config: Config, rng: np.random.Generator) -> np.ndarray:
    return choose(steps_GS, np.full(len(steps_GS), config.states), rng) if config.states else steps_GS


OBJECTIVE = replace(diffu_grpo.OBJECTIVE, draw=draw, options=Options, replays=True)
