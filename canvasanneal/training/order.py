"""Which examples make up each batch, when sources are mixed by weight."""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from canvasanneal.tasks.config import SourceConfig, TaskConfig
from canvasanneal.training.keyed import Stream


class Order:
    """The sources take turns in proportion to their weights, each through shuffled epochs of its own.

    A batch depends only on its number, so a run can be resumed or made longer.
    """

    def __init__(self, stream: Stream, seed: int, subsets: Iterable[str], task: TaskConfig) -> None:
        """`subsets` holds each example's label."""
        self._stream, self._seed = stream, seed
        members: dict[str, list[int]] = {}
        for index, label in enumerate(subsets):
            members.setdefault(label, []).append(index)
        self._members = list(members.values())
        self._weights = [
            Fraction(str(task.sources.get(each, SourceConfig()).weight or 1)) for each in members
        ]
        self._epochs: dict[int, tuple[int, np.ndarray]] = {}

    def batch(self, number: int, size: int) -> list[int]:
        """Indices of batch `number`, from 0."""
        if len(self._members) == 1:
            return self._stream.batch(self._seed, number, size, len(self._members[0]))
        return [self._draw(*self._turn(place)) for place in range(number * size, (number + 1) * size)]

    def _turn(self, place: int) -> tuple[int, int]:
        """The source whose turn it is, and its turns so far. Each takes its share of those left to it."""
        for source, weight in enumerate(self._weights):
            share = weight / sum(self._weights[source:])
            had, has = (int(count * share + Fraction(1, 2)) for count in (place, place + 1))
            if has > had:
                break
            place -= had
        return source, had

    def _draw(self, source: int, turn: int) -> int:
        epoch, offset = divmod(turn, len(self._members[source]))
        if source not in self._epochs or self._epochs[source][0] != epoch:
            rng = self._stream.rng(self._seed, epoch, source)
            self._epochs[source] = epoch, rng.permutation(self._members[source])
        return int(self._epochs[source][1][offset])
