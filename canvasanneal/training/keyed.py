"""Randomness as a function of where it is used, so that ranks, batching and restarts change no draw."""

import enum
import functools

import numpy as np


class Stream(enum.IntEnum):
    """Runs resume on these numbers: add to them, never renumber."""

    VALIDATION = 0
    RL_ORDER = 1
    CURRICULUM = 2
    VIEWS = 3
    SFT_ORDER = 4
    SFT_MASK = 5
    HINTS = 6
    DISTILLATION = 7
    MASKED_LOSS = 8

    def rng(self, seed: int, *place: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self.value, *place)))

    def batch(self, seed: int, number: int, size: int, examples: int) -> list[int]:
        """Indices of batch `number`, from 0, in an endless run of shuffled epochs."""
        places = (divmod(place, examples) for place in range(number * size, (number + 1) * size))
        return [int(_epoch(self, seed, epoch, examples)[offset]) for epoch, offset in places]


@functools.lru_cache(maxsize=2)
def _epoch(stream: Stream, seed: int, epoch: int, examples: int) -> np.ndarray:
    return stream.rng(seed, epoch).permutation(examples)
