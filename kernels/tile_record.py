"""The tuned tiles that this process knows, in the form in which a run records them. It imports no Triton.

A key names the GPU, Triton's version, the kernel, its widths and a band of rows. A value is a tile's fields.
"""

from collections.abc import Iterable
from typing import Any

Record = dict[str, list[int]]

in_use: dict[str, Any] = {}
"""The tiles that were checked in this process. CUDA graphs may hold them, so they stay as they are."""
offered: Record = {}
"""The tiles of other ranks and of a resumed run, which tuning.py checks on first use but does not time."""


def known() -> Record:
    return offered | {key: list(tile) for key, tile in in_use.items()}


def share(records: Iterable[Record]) -> Record:
    """Take up what each rank knows, and return it as one record. Where they differ, the first rank wins."""
    merged: Record = {}
    for record in records:
        merged = record | merged
    offered.update(merged)
    return dict(sorted(merged.items()))


def restore(record: Record) -> None:
    """Go on with a run's tiles, even where others are in use. Call it before any graph is captured."""
    offered.update(record)
    for key in record:
        in_use.pop(key, None)
