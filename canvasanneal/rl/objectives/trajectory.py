"""Eq. 6 on the sampler's own states, so that every denoising step is trained and not only the first."""

import numpy as np

from canvasanneal.rl.config import ObjectiveConfig
from canvasanneal.rl.objectives.diffu_grpo import loss
from canvasanneal.rl.objectives.parts import Maskable, Masking, Objective, choose
from canvasanneal.rl.trajectory import merge_steps, steps_of


def draw(group: Maskable, config: ObjectiveConfig, rng: np.random.Generator) -> list[Masking]:
    step_GN, live_GN = group.commit_step_GN, group.live_GN
    if config.states and config.thinning == "merge":
        return [Masking(group.open_GN, order_GN=merge_steps(step_GN, live_GN, config.states))]
    kept_GS = steps_of(step_GN, live_GN)
    if config.states:
        kept_GS = choose(kept_GS, np.full(len(kept_GS), config.states), rng)
    return [Masking(group.open_GN, np.take_along_axis(kept_GS, step_GN.clip(min=0), 1), order_GN=step_GN)]


OBJECTIVE = Objective(loss, draw, replays=True, skips_tied_groups=True)
