"""The maskings under which a group is scored, and what becomes of the teacher's tokens in them.

Shapes: B groups, G completions a group, N canvas positions, P prompt tokens.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from canvasanneal.rl.config import ObjectiveConfig
from canvasanneal.rl.likelihood import IGNORED, View
from canvasanneal.rl.objectives.parts import Maskable, Objective
from canvasanneal.rl.rollouts import Rollouts


@dataclass(frozen=True)
class Viewer:
    """Turns an objective's maskings into what a model is shown, so that neither knows the other."""

    objective: Objective
    config: ObjectiveConfig
    mask_id: int
    block_length: int
    block_size: int | None
    """Of a block model."""

    def covered(self, rollouts: Rollouts) -> Tensor:
        """[B, G, N]: the live tokens that the objective covers."""
        return rollouts.live_BGN & rollouts.counted_BGN & ~(rollouts.teacher_BGN & self._shows_teacher)

    @property
    def _shows_teacher(self) -> bool:
        return self.config.prefix == "visible"

    def views(self, rollouts: Rollouts, group: int, rng: np.random.Generator) -> list[View]:
        """The objective's views of one group, each under its own perturbed prompt q′."""
        prompt_P, tokens_GN = rollouts.starts[group].prompt.numpy(), rollouts.tokens_BGN[group].numpy()
        live_GN, position_N = rollouts.live_BGN[group].numpy(), np.arange(tokens_GN.shape[1])
        counted_GN = rollouts.counted_BGN[group].numpy() & (live_GN | self.objective.scores_past_end)
        size = self.block_size
        block_N = (len(prompt_P) + position_N) // size if size else position_N // self.block_length
        unwritten_GN = ~live_GN & bool(size)  # a block model writes nothing after an end token
        step_GN = rollouts.commit_step_BGN[group].numpy()
        open_GN = ~((step_GN < 0) & self._shows_teacher) & ~unwritten_GN
        maskable = Maskable(open_GN, open_GN & live_GN, block_N, step_GN)
        return [
            View(
                np.where(rng.random(len(prompt_P)) < self.config.prompt_mask_rate, self.mask_id, prompt_P),
                np.where(masking.masked_GN | unwritten_GN, self.mask_id, tokens_GN),
                np.where(masking.scored() & counted_GN, tokens_GN, IGNORED),
                tokens_GN,
                masking.rate,
            )
            for masking in self.objective.draw(maskable, self.config, rng)
        ]

    def lesson(self, rollouts: Rollouts, group: int, rng: np.random.Generator) -> View:
        """The teacher's tokens masked at a uniform rate, as in Eq. 2, on a canvas that is otherwise blank."""
        tokens_GN, teacher_GN = (
            rollouts.tokens_BGN[group].numpy(),
            rollouts.commit_step_BGN[group].numpy() < 0,
        )
        noise_GN = np.where(teacher_GN, rng.random(tokens_GN.shape[1]), np.inf)
        hidden_GN = teacher_GN & (noise_GN <= np.maximum(rng.random(), noise_GN.min(axis=1, keepdims=True)))
        return View(
            rollouts.starts[group].prompt.numpy(),
            np.where(teacher_GN & ~hidden_GN, tokens_GN, self.mask_id),
            np.where(hidden_GN, tokens_GN, IGNORED),
            tokens_GN,
        )
