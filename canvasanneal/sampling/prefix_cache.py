"""Automatic prefix caching: which cells of a block model's KV cache hold which text.

Text whose keys are final forms a radix tree, and each node has one run of cells. A row holds a path from the
root, and a run of its own for what it is writing. Text that no row holds stays until its room is needed, and
the least recently used goes first. Nothing here touches the device: the caller makes the `moves`.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from canvasanneal.sampling.pool import Pool
from canvasanneal.sampling.schedule import Ints

_MOST_TEXT_RANGES = 5  # a row's text is gathered if it would lie in more


@dataclass(eq=False)
class _Node:
    ids: Ints
    cells: range
    end: int
    """The position after its last token."""
    parent: "_Node" = field(init=False, repr=False)
    key: Hashable = None
    """Its name among its parent's children."""
    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    rows: int = 1
    """How many rows hold it."""


class _Seat(NamedTuple):
    leaf: _Node
    own: range


class PrefixCache:
    """Shares `cells` cells among rows. Equal text has equal keys up to a multiple of `unit` tokens."""

    is_on = True
    """Benchmarks turn this off. Then only the rows of a group share text, and none is kept."""

    def __init__(self, cells: int, unit: int) -> None:
        self.pool, self.unit = Pool(cells), unit
        self.most_in_use = cells
        """How many cells rows may hold at once. Any more of the pool is for idle text alone."""
        self._source_C = np.arange(0)  # each cell itself, except within `moves`
        self._root = _Node(np.empty(0, np.int64), range(0), 0)
        self._seats: dict[int, _Seat] = {}
        self._idle: dict[_Node, int] = {}  # lengths, least recently used first: a child before its parent
        self._unwritten: set[_Node] = set()  # the next step computes their keys
        self._moves: list[tuple[list[range], int]] = []  # runs, and where they go, end to end
        self._changed: set[int] = set()

    def emptied(self, spare: int | None = None) -> "PrefixCache":
        """A cache that holds nothing: as large as this one, or with `spare` cells for idle text alone."""
        cache = PrefixCache(self.pool.size - 1 if spare is None else self.most_in_use + spare, self.unit)
        cache.most_in_use = self.most_in_use
        return cache

    def seat(self, slot: int, text: Ints, room: int, group: Hashable) -> range | None:
        """Hold `text` for a row. Returns `room` cells of its own, or None if it must wait for other rows."""
        owner = None if self.is_on else group
        leaf = self._hold(self._root, text, owner)
        path, new = self._path(leaf), text[leaf.end :]
        in_use = self.pool.held - sum(self._idle.values()) + len(new) + room
        taken = self._take(_scattered(path), len(new), room) if in_use <= self.most_in_use else None
        if taken is None and not self._seats:  # only its own text is in the way
            taken = self._take(path, len(new), room)
        if taken is None:
            self._let_go(leaf)
            return None
        cells, own = taken
        if len(new):
            leaf = self._attach(leaf, new, cells, owner)
            self._unwritten.add(leaf)
        self._seats[slot] = _Seat(leaf, own)
        self._changed.add(slot)
        return own

    def keep(self, slot: int, text: Ints) -> None:
        """Add to the tree what a row that is about to leave has written. All of `text` has final keys."""
        shared, own = self._seats[slot]
        text = text[: len(text) - len(text) % self.unit]
        if len(text) <= shared.end or self._unwritten or not self.is_on:
            return
        leaf = self._hold(shared, text, None)
        self.pool.give_back(own)
        if len(new := text[leaf.end :]):
            # Left in place, each reply would leave a gap just too short for the next canvas.
            taken = self.pool.take(len(new))
            assert taken
            self._moves.append(([own[leaf.end - shared.end : len(text) - shared.end]], taken[0].start))
            leaf = self._attach(leaf, new, taken[0], None)
        self._seats[slot] = _Seat(leaf, range(0))

    def leave(self, slot: int) -> None:
        leaf, own = self._seats.pop(slot)
        self._changed.discard(slot)
        self.pool.give_back(own)
        self._let_go(leaf)

    def changed_ranges(self) -> dict[int, list[range]]:
        """The cells, in their text's order, of each row that was seated or moved since the last call."""
        seats, self._changed = {slot: self._seats[slot] for slot in self._changed}, set()
        return {
            slot: _joined([*(node.cells for node in self._path(leaf)), own])
            for slot, (leaf, own) in seats.items()
        }

    def share_out(self, slots: Iterable[int]) -> list[int]:
        """The first position that each of these new rows runs, so that one step computes each key once.

        A layer stores all of a step's keys before it attends, so a row can read what another is computing.
        """
        left, firsts = set(self._unwritten), []
        for slot in slots:
            node = self._seats[slot].leaf
            while node in left:
                left.remove(node)
                node = node.parent
            firsts.append(node.end)
        return firsts

    def mark_written(self) -> None:
        self._unwritten.clear()

    def moves(self) -> tuple[Ints, Ints]:
        """Cells, and where each is to be copied, all at once and before a newly seated row's first step."""
        if len(self._source_C) < self.pool.reached:
            self._source_C = np.arange(2 * self.pool.reached)
        source_C, written = self._source_C, [np.empty(0, np.int64)]
        for runs, first in self._moves:
            sources = np.concatenate([source_C[run.start : run.stop] for run in runs])
            source_C[first : first + len(sources)] = sources
            written.append(np.arange(first, first + len(sources)))
        self._moves.clear()
        targets = np.unique(np.concatenate(written))
        sources, source_C[targets] = source_C[targets], targets
        return sources[sources != targets], targets[sources != targets]

    def _hold(self, node: _Node, text: Ints, owner: Hashable) -> _Node:
        """The last node of the longest stored beginning of `text`. Those below `node` gain a row."""
        while child := node.children.get(self._key(text[node.end :], owner)):
            ids = text[node.end : child.end]
            equal = int(np.append(ids != child.ids[: len(ids)], True).argmax())
            equal -= equal % self.unit
            node = child if equal == len(child.ids) else self._split(child, equal, owner)
            node.rows += 1
            self._idle.pop(node, None)
        return node

    def _let_go(self, leaf: _Node) -> None:
        for node in reversed(self._path(leaf)):
            node.rows -= 1
            if node.rows:
                continue
            if self.is_on and node not in self._unwritten:
                self._idle[node] = len(node.ids)
            else:
                self._unwritten.discard(node)
                self.pool.give_back(node.parent.children.pop(node.key).cells)

    def _split(self, node: _Node, count: int, owner: Hashable) -> _Node:
        """A new parent for a node, which takes over its first `count` tokens."""
        upper = self._attach(node.parent, node.ids[:count], node.cells[:count], owner)
        upper.rows = node.rows
        node.ids, node.cells = node.ids[count:], node.cells[count:]
        self._link(upper, node, owner)
        if node in self._idle:
            self._idle[node] -= count
        if node in self._unwritten:
            self._unwritten.add(upper)
        return upper

    def _attach(self, parent: _Node, ids: Ints, cells: range, owner: Hashable) -> _Node:
        node = _Node(ids.copy(), cells, parent.end + len(ids))
        self._link(parent, node, owner)
        return node

    def _link(self, parent: _Node, node: _Node, owner: Hashable) -> None:
        node.parent, node.key = parent, self._key(node.ids, owner)
        parent.children[node.key] = node

    def _key(self, ids: Ints, owner: Hashable) -> Hashable:
        return owner, ids[: self.unit].tobytes()

    def _path(self, node: _Node) -> list[_Node]:
        path = []
        while node is not self._root:
            path.append(node)
            node = node.parent
        return path[::-1]

    def _take(self, moving: list[_Node], new: int, room: int) -> tuple[range, range] | None:
        """Cells for `new` tokens, with the `moving` nodes gathered just before them, and `room` cells more.

        Idle text is evicted only if that makes the room.
        """
        pool, idle, evicted = self.pool.copy(), iter(self._idle), []
        for node in moving:
            pool.give_back(node.cells)
        while not (taken := pool.take(sum(len(node.ids) for node in moving) + new, room)):
            if (oldest := next(idle, None)) is None:
                return None
            pool.give_back(oldest.cells)
            evicted.append(oldest)
        self.pool, (cells, own) = pool, taken
        for node in evicted:
            del self._idle[node], node.parent.children[node.key]
        if moving:
            self._gather(moving, cells)
        return cells[len(cells) - new :], own

    def _gather(self, nodes: list[_Node], cells: range) -> None:
        if nodes[0].rows > 1:
            self._changed.update(self._seats)
        self._moves.append(([node.cells for node in nodes], cells.start))
        for node in nodes:
            node.cells, cells = cells[: len(node.ids)], cells[len(node.ids) :]


def _joined(runs: Iterable[range]) -> list[range]:
    """The same cells in the same order, with runs that touch made one."""
    joined: list[range] = []
    for run in runs:
        if joined and joined[-1].stop == run.start:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return joined


def _scattered(path: list[_Node]) -> list[_Node]:
    """The last nodes of a path, which are to be gathered so that one more range may follow; often none.

    Gathering starts at a range no longer than all that follow it, so a long system prompt seldom moves.
    """
    sizes = list(map(len, _joined(node.cells for node in path)))
    if len(sizes) < _MOST_TEXT_RANGES:
        return []
    kept = 0
    for size, end in zip(sizes[: _MOST_TEXT_RANGES - 2], accumulate(sizes), strict=False):
        if size <= path[-1].end - end:
            break
        kept = end
    return [node for node in path if node.end > kept]
