"""An exhaustive Countdown solver."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import combinations, product
from math import gcd
from typing import NamedTuple

Value = tuple[int, int]  # a fraction in lowest terms
Values = tuple[Value, ...]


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
    return _search(leaves, target, _Reach(fractions=False)) or _search(leaves, target, _Reach(fractions=True))


class _Reach:
    """What some numbers can make, found backwards from a target, which keeps the search out of dead ends."""

    def __init__(self, fractions: bool) -> None:
        self.fractions = fractions
        self._made: dict[Values, set[Value]] = {}

    def allows(self, numbers: Values, target: Value, most_listed: int) -> bool:
        """Whether the numbers can make the target. The values of up to `most_listed` of them are memoised."""
        if len(numbers) <= most_listed:
            return target in self._values(numbers)
        for few, rest in _splits(numbers):
            for value in self._values(few):
                if not value[0] and not target[0]:  # zero times anything
                    return True
                # The operations undo one another, so the rest must make one of these.
                if any(self.allows(rest, needed, most_listed) for needed in self._results(value, target)):
                    return True
        return False

    def _values(self, numbers: Values) -> set[Value]:
        if len(numbers) == 1:
            return set(numbers)
        if numbers not in self._made:
            self._made[numbers] = {
                result
                for few, rest in _splits(numbers)
                for a, b in product(self._values(few), self._values(rest))
                for result in self._results(a, b)
            }
        return self._made[numbers]

    def _results(self, a: Value, b: Value) -> list[Value]:
        left, right, common = a[0] * b[1], b[0] * a[1], a[1] * b[1]
        ratios = (
            (left + right, common),
            (abs(left - right), common),
            (a[0] * b[0], common),
            (left, right),
            (right, left),
        )
        return [
            (top // divisor, bottom // divisor)
            for top, bottom in ratios
            if bottom and ((divisor := gcd(top, bottom)) == bottom or self.fractions)
        ]


def _splits(numbers: Values) -> Iterator[tuple[Values, Values]]:
    for size in range(1, len(numbers) // 2 + 1):
        # The complements of the combinations are the larger ones, in reverse.
        rests = reversed(list(combinations(numbers, len(numbers) - size)))
        yield from zip(combinations(numbers, size), rests, strict=True)


def _search(nodes: list[Node], target: int, reach: _Reach) -> Node | None:
    if len(nodes) == 2:
        return next((node for node in _joins(*nodes) if node.top == target and node.bottom == 1), None)
    values = tuple(sorted((node.top, node.bottom) for node in nodes))
    if len(values) > 3 and not reach.allows(values, (target, 1), max(3, len(values) - 2)):
        return None
    for i, j in combinations(range(len(nodes)), 2):
        others = nodes[:i] + nodes[i + 1 : j] + nodes[j + 1 :]
        for node in _joins(nodes[i], nodes[j]):
            if (reach.fractions or node.bottom == 1) and (root := _search([node, *others], target, reach)):
                return root
    return None


def _joins(a: Node, b: Node) -> Iterator[Node]:
    """Each way to join two expressions. None is negative, since swapping a subtraction undoes that."""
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
