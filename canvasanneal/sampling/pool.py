"""Which cells of a block model's cache are free."""

from bisect import bisect


class Pool:
    """Hands out the lowest runs of cells that fit. Cell 0 is kept for what padding writes."""

    def __init__(self, cells: int) -> None:
        self.size = cells + 1
        self.reached = 1
        """The first cell of those never handed out, which need no memory yet."""
        self._gaps = [range(1, self.size)]

    @property
    def held(self) -> int:
        """How many cells are handed out."""
        return self.size - 1 - sum(map(len, self._gaps))

    def copy(self) -> "Pool":
        pool = Pool(self.size - 1)
        pool.reached, pool._gaps = self.reached, self._gaps.copy()
        return pool

    def take(self, *counts: int) -> list[range] | None:
        """A run of each length, or none at all."""
        runs: list[range] = []
        for count in counts:
            place = next((i for i, gap in enumerate(self._gaps) if len(gap) >= count), None)
            if count and place is None:
                for run in runs:
                    self.give_back(run)
                return None
            runs.append(self._cut(place, count) if count and place is not None else range(0))
        self.reached = max(self.reached, *(run.stop for run in runs))
        return runs

    def give_back(self, run: range) -> None:
        if not run:
            return
        gaps = self._gaps
        place = bisect(gaps, run.start, key=lambda gap: gap.start)
        if place < len(gaps) and gaps[place].start == run.stop:
            run = range(run.start, gaps.pop(place).stop)
        if place and gaps[place - 1].stop == run.start:
            place -= 1
            run = range(gaps.pop(place).start, run.stop)
        gaps.insert(place, run)

    def _cut(self, place: int, count: int) -> range:
        gap = self._gaps[place]
        self._gaps[place : place + 1] = [gap[count:]] if len(gap) > count else []
        return gap[:count]
