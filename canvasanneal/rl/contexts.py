"""What precedes each turn's canvas. An episode's turns lie end to end, and a reply is an episode of one.

Shapes: G episodes a group, T turns an episode, L canvas positions, N = T * L, C tokens of context.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Contexts:
    """A group's contexts. Each of an episode's is a beginning of its last, since ids are only appended."""

    history_GC: np.ndarray
    length_GT: np.ndarray
    """-1 for a turn that its episode never reached."""

    @classmethod
    def shared(cls, prompt_C: np.ndarray, size: int) -> Self:
        """The contexts of `size` replies to one prompt."""
        return cls(np.broadcast_to(prompt_C, (size, len(prompt_C))), np.full((size, 1), len(prompt_C)))

    def __getitem__(self, turn: int) -> np.ndarray:
        """The context of a turn, counted through the group."""
        return self._each[turn]

    @cached_property
    def _each(self) -> list[np.ndarray]:
        episodes = zip(self.history_GC, self.length_GT.tolist(), strict=True)
        return [history_C[: max(0, length)] for history_C, lengths in episodes for length in lengths]

    @cached_property
    def first_equal(self) -> list[int]:
        """For each turn, the first one that has the same context."""
        firsts: dict[bytes, int] = {}
        return [firsts.setdefault(context.tobytes(), turn) for turn, context in enumerate(self._each)]

    @cached_property
    def _common(self) -> int:
        """How many leading tokens all the episodes have alike."""
        return int(np.append((self.history_GC != self.history_GC[0]).any(axis=0), True).argmax())

    def distinct_tokens(self, length_G: np.ndarray) -> int:
        """The tokens in so much of each episode's history, with the beginning that all share counted once."""
        return int(min(self._common, length_G.max()) + (length_G - self._common).clip(min=0).sum())

    def by_turn(self, values_GN: np.ndarray) -> np.ndarray:
        """The values as [G * T, L]."""
        return values_GN.reshape(self.length_GT.size, -1)

    def spread(self, values_GT: np.ndarray, positions: int) -> np.ndarray:
        """Each turn's value at all its positions [G, N]."""
        return values_GT.repeat(positions // self.length_GT.shape[1], axis=1)

    def perturbed(self, rate: float, mask_id: int, rng: np.random.Generator) -> Self:
        """The contexts with Eq. 3's q′ for their prompt. Earlier turns and tools' results stay whole."""
        prompt_G1 = self.length_GT[:, :1]
        masked_C = np.zeros(self.history_GC.shape[1], dtype=bool)
        longest = max(0, int(prompt_G1.max()))
        masked_C[:longest] = rng.random(longest) < rate
        if not masked_C.any():
            return self
        masked_GC = masked_C & (np.arange(len(masked_C)) < prompt_G1)
        return replace(self, history_GC=np.where(masked_GC, mask_id, self.history_GC))
