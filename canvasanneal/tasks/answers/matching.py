"""Whether the items of an answer pair up with the gold ones."""

from collections.abc import Callable, Sequence
from typing import Any


def in_order(golds: Sequence[Any], items: Sequence[Any], same: Callable[[Any, Any], bool]) -> bool:
    return len(golds) == len(items) and all(map(same, golds, items))


def in_any_order(golds: Sequence[Any], items: Sequence[Any], same: Callable[[Any, Any], bool]) -> bool:
    """Whether a greedy matching uses every item: each gold one takes the first unused item that fits it."""
    if len(golds) != len(items):
        return False
    unused = list(items)
    for gold in golds:
        if (match := next((i for i, item in enumerate(unused) if same(gold, item)), None)) is None:
            return False
        del unused[match]
    return True
