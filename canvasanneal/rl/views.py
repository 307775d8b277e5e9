"""The maskings under which a group is scored, and what becomes of the teacher's tokens in them.

Shapes: G completions a group, N canvas positions, P prompt tokens.
"""

from typing import NamedTuple

import numpy as np

from canvasanneal.rl.config import ObjectiveConfig
from canvasanneal.rl.likelihood import IGNORED, View
from canvasanneal.rl.objectives import get_objective
from canvasanneal.rl.objectives._parts import Maskable


class Completions(NamedTuple):
    """A group's rollouts."""

    tokens_GN: np.ndarray
    live_GN: np.ndarray
    """Up to and including the first end token."""
    teacher_GN: np.ndarray
    """Written by the teacher."""
    counted_GN: np.ndarray
    """False where the guidance keeps a token out of the objective."""

    def maskable(self, config: ObjectiveConfig) -> np.ndarray:
        return ~self.teacher_GN if config.prefix == "visible" else np.ones_like(self.teacher_GN)

    def covered(self, config: ObjectiveConfig) -> np.ndarray:
        """The live tokens that the objective covers."""
        return self.live_GN & self.counted_GN & self.maskable(config)


def objective_views(
    prompt_P: np.ndarray,
    group: Completions,
    config: ObjectiveConfig,
    block_length: int,
    mask_id: int,
    rng: np.random.Generator,
    block_size: int | None = None,
) -> list[View]:
    """The objective's views of a group, each under its own perturbed prompt q′."""
    objective, open_GN = get_objective(config.name), group.maskable(config)
    block_N, ended_GN = np.arange(open_GN.shape[1]) // block_length, np.zeros_like(open_GN)
    if block_size:  # its blocks count from the prompt's start, and it writes nothing after an end token
        block_N, ended_GN = (len(prompt_P) + np.arange(open_GN.shape[1])) // block_size, ~group.live_GN
        open_GN = open_GN & group.live_GN
    counted_GN = group.counted_GN & (group.live_GN | objective.scores_past_end)
    return [
        View(
            np.where(rng.random(len(prompt_P)) < config.prompt_mask_rate, mask_id, prompt_P),
            np.where(masked_GN | ended_GN, mask_id, group.tokens_GN),
            np.where(masked_GN & counted_GN, group.tokens_GN, IGNORED),
            group.tokens_GN,
            rate,
        )
        for masked_GN, rate in objective.draw(
            Maskable(open_GN, open_GN & group.live_GN, block_N), config, rng
        )
    ]


def distillation_view(
    prompt_P: np.ndarray, group: Completions, mask_id: int, rng: np.random.Generator
) -> View:
    """The teacher's tokens masked at a uniform rate, as in Eq. 2, on a canvas that is otherwise blank."""
    noise_GN = np.where(group.teacher_GN, rng.random(group.tokens_GN.shape[1]), np.inf)
    hidden_GN = group.teacher_GN & (noise_GN <= np.maximum(rng.random(), noise_GN.min(axis=1, keepdims=True)))
    return View(
        prompt_P,
        np.where(group.teacher_GN & ~hidden_GN, group.tokens_GN, mask_id),
        np.where(hidden_GN, group.tokens_GN, IGNORED),
        group.tokens_GN,
    )
