"""Items gathered into lists, by a key or by their size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items of each key, adjacent or not. Keys and items keep their order."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def batched(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive items whose sizes sum to at most `limit`. A larger item is a batch of its own."""
    batch: list[Item] = []
    total = 0
    for item in items:
        if (total := total + (own := size(item))) > limit and batch:
            yield batch
            batch, total = [], own
        batch.append(item)
    if batch:
        yield batch
