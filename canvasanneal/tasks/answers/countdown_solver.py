"""An exhaustive Countdown solver."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import combinations
from math import gcd
from typing import NamedTuple


class Node(NamedTuple):
    """An expression worth top / bottom, in lowest terms. Plain integers search quicker than Fraction."""

    top: int
    bottom: int = 1
    operator: str = ""
    left: "Node | None" = None
    right: "Node | None" = None

    @property
    def value(self) -> Fraction:
        return Fraction(self.top, self.bottom)

    def __str__(self) -> str:
        if self.left is None or self.right is None:
            return str(self.top)
        left, right = (f"({side})" if side.operator else str(side) for side in (self.left, self.right))
        return f"{left} {self.operator} {right}"


def solve(numbers: Sequence[int], target: int) -> Node | None:
    """An expression for the target that uses each number once, with whole steps wherever that is possible."""
    leaves = [Node(number) for number in numbers]
    return _search(leaves, target, False, set()) or _search(leaves, target, True, set())


def _search(nodes: list[Node], target: int, fractions: bool, dead_ends: set[tuple]) -> Node | None:
    if len(nodes) == 2:
        return next((node for node in _joins(*nodes) if node.top == target and node.bottom == 1), None)
    values = tuple(sorted(node[:2] for node in nodes))
    if values in dead_ends:
        return None
    for i, j in combinations(range(len(nodes)), 2):
        others = nodes[:i] + nodes[i + 1 : j] + nodes[j + 1 :]
        for node in _joins(nodes[i], nodes[j]):
            if (fractions or node.bottom == 1) and (
                root := _search([node, *others], target, fractions, dead_ends)
            ):
                return root
    dead_ends.add(values)
    return None


def _joins(a: Node, b: Node) -> Iterator[Node]:
    """No negative step is needed, since swapping the sides of a subtraction undoes it."""
    if a.top * b.bottom < b.top * a.bottom:
        a, b = b, a
    large, small, common = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
    for top, bottom, operator, left, right in (
        (large + small, common, "+", a, b),
        (large - small, common, "-", a, b),
        (a.top * b.top, common, "*", a, b),
        (large, small, "/", a, b),
        (small, large, "/", b, a),
    ):
        if bottom:
            divisor = gcd(top, bottom)
            yield Node(top // divisor, bottom // divisor, operator, left, right)
