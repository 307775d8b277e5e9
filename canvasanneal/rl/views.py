"""The maskings under which a group is scored, and what becomes of the teacher's tokens in them.

Shapes: B groups, G completions a group, T turns a completion, L canvas positions, N = T * L.
"""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.blocks import Blocks
from canvasanneal.models.tokenizer import NO_MASK
from canvasanneal.rl.config import ObjectiveConfig
from canvasanneal.rl.likelihood import IGNORED, View
from canvasanneal.rl.objective import Maskable, Masking, Objective
from canvasanneal.rl.replay import recorded_steps, replay
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.rl.trajectory import in_own_state, number_steps, steps_of


@dataclass(frozen=True)
class Viewer:
    """Turns an objective's maskings into what a model is shown, so that neither knows the other."""

    objective: Objective
    config: ObjectiveConfig
    mask_id: int
    block_length: int
    blocks: Blocks
    """The model's own."""
    temperature: float
    """The sampling temperature."""
    causal: bool = False
    """Whether the sampler writes causally. Its states are then those of a model with blocks of one."""

    def covered(self, rollouts: Rollouts) -> Tensor:
        """The live tokens [B, G, N] that the objective covers."""
        return rollouts.live_BGN & rollouts.counted_BGN & ~(rollouts.teacher_BGN & self._shows_teacher)

    @property
    def _shows_teacher(self) -> bool:
        return self.config.prefix == "visible" or self.objective.replays

    def views(self, rollouts: Rollouts, group: int, rng: np.random.Generator) -> list[View]:
        """The objective's views of one group, each under its own perturbed prompt q′."""
        contexts, tokens_GN, commit_step_GN, live_GN = rollouts.arrays(group)
        positions = tokens_GN.shape[1]
        counted_GN = rollouts.counted_BGN[group].numpy() & (live_GN | self.objective.scores_past_end)
        size = 1 if self.causal else self.blocks.size
        block_GN = self._blocks(contexts.length_GT, positions, size)
        replays = self.objective.replays
        # What a block model has after an end token is mostly filler, and would give the end away.
        hidden_GN = ~live_GN & bool(size) & (not replays)
        step_GN = number_steps(commit_step_GN, block_GN if size else np.arange(positions) // rollouts.length)
        played_GN = contexts.spread(contexts.length_GT >= 0, positions)
        open_GN = played_GN & ~((step_GN < 0) & self._shows_teacher) & ~hidden_GN
        prompt_mask_rate = 0.0 if replays else self.config.prompt_mask_rate
        writes = rollouts.writes_of(group) if replays else {}
        steps_GS = recorded_steps(contexts, writes) if replays and rollouts.writes else None

        def masked(masking: Masking) -> View:
            require(
                self.mask_id != NO_MASK or not masking.masked_GN.any(),
                "the objective masks positions, and this model has no mask token: follow the recorded steps",
            )
            return View(
                contexts.perturbed(prompt_mask_rate, self.mask_id, rng),
                np.where(masking.masked_GN | hidden_GN, self.mask_id, tokens_GN),
                np.where(masking.scored() & counted_GN & played_GN, tokens_GN, IGNORED),
                tokens_GN,
                masking.rate,
                masking.order_GN,
                self.temperature if replays else 1.0,
                in_own_state(step_GN, masking.order_GN)
                if replays and masking.order_GN is not None
                else False,
                self.causal,
                rollouts.logprobs_BGN[group].numpy(),
            )

        def recorded(masking: Masking) -> View:
            # Draws after the end token count too, since later steps saw them as they rewrote the text.
            in_live_block_GN = np.take_along_axis(steps_of(block_GN, live_GN), block_GN, 1)
            wanted_GN = masking.scored() & rollouts.counted_BGN[group].numpy() & in_live_block_GN
            view = replay(contexts, tokens_GN, wanted_GN, writes, masking.steps_GS)
            return replace(view, rate=masking.rate)

        maskable = Maskable(open_GN, open_GN & live_GN, block_GN, step_GN, steps_GS)
        return [
            recorded(masking) if steps_GS is not None and masking.follows_steps() else masked(masking)
            for masking in self.objective.draw(maskable, self.config, rng)
        ]

    def _blocks(self, context_GT: np.ndarray, positions: int, size: int | None) -> np.ndarray:
        """Each position's block [G, N]. No two turns have one in common."""
        position_L = np.arange(positions // context_GT.shape[1])
        first_GT1 = context_GT.clip(min=0)[..., None] * bool(size and not self.blocks.from_reply)
        block_GTL = (first_GT1 + position_L) // (size or self.block_length)
        block_GTL[:, 1:] -= block_GTL[:, 1:, :1]
        block_GTL[:, 1:] += (block_GTL[:, :-1, -1:] + 1).cumsum(axis=1)
        return block_GTL.reshape(len(context_GT), positions)
