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
        return [self.draw(seed, place, examples) for place in range(number * size, (number + 1) * size)]

    def draw(self, seed: int, place: int, examples: int, *source: int) -> int:
        """The index at one place of that run. Each `source` of a mixture has epochs of its own."""
        return int(_epoch(self, seed, examples, place // examples, *source)[place % examples])


@functools.lru_cache(maxsize=64)
def _epoch(stream: Stream, seed: int, examples: int, *place: int) -> np.ndarray:
    return stream.rng(seed, *place).permutation(examples)
