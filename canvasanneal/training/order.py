"""Which examples make up each batch, when sources are mixed by weight."""

from collections.abc import Sequence
from fractions import Fraction

from canvasanneal.grouping import grouped
from canvasanneal.tasks.config import SourceConfig, TaskConfig
from canvasanneal.training.keyed import Stream


class Order:
    """The sources take turns in proportion to their weights, each through shuffled epochs of its own.

    A batch depends only on its number, so a run can be resumed or made longer.
    """

    def __init__(self, stream: Stream, seed: int, subsets: Sequence[str], task: TaskConfig) -> None:
        """`subsets` holds each example's label."""
        self._stream, self._seed = stream, seed
        members = grouped(range(len(subsets)), subsets.__getitem__)
        self._members = list(members.values())
        self._weights = [
            Fraction(str(task.sources.get(each, SourceConfig()).weight or 1)) for each in members
        ]

    def batch(self, number: int, size: int) -> list[int]:
        """Indices of batch `number`, from 0."""
        if len(self._members) == 1:
            return self._stream.batch(self._seed, number, size, len(self._members[0]))
        turns = map(self._turn, range(number * size, (number + 1) * size))
        members, draw = self._members, self._stream.draw
        return [members[each][draw(self._seed, turn, len(members[each]), each)] for each, turn in turns]

    def _turn(self, place: int) -> tuple[int, int]:
        """The source whose turn it is, and its turns so far. Each takes its share of those left to it."""
        for source, weight in enumerate(self._weights):
            share = weight / sum(self._weights[source:])
            had, has = (int(count * share + Fraction(1, 2)) for count in (place, place + 1))
            if has > had:
                break
            place -= had
        return source, had
