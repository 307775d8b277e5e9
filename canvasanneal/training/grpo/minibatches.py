"""Which completions an update learns from, in pieces that fit a micro-batch. B groups, G completions each."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from canvasanneal.models.blocks import Blocks
from canvasanneal.rl.likelihood import View
from canvasanneal.training.config import TrainConfig


class Piece(NamedTuple):
    """Some rows of a group, which one micro-batch scores."""

    group: int
    rows_G: np.ndarray
    views: list[View]
    term: str | None = None
    """The setting that weighs it, if it is for a supervised term and not for the objective."""
    weight: float = 1.0
    """The weight of each of its rows within that term."""

    def tokens(self, blocks: Blocks) -> int:
        return sum(view.tokens(blocks) for view in self.views)


def minibatch(config: TrainConfig, step: int) -> np.ndarray:
    """The completions [B, G] of the whole round that an update learns from."""
    rows = config.batch_size * config.group_size
    part_BG = np.arange(rows).reshape(config.batch_size, -1) * config.parts // rows
    return part_BG == (step - 1) % config.parts


def cut(whole: Piece, budget: int, blocks: Blocks) -> Iterator[Piece]:
    """Pieces of at most `budget` tokens. Rows that share their forwards always stay together."""
    if whole.tokens(blocks) <= budget:
        yield whole
        return
    row_G = np.arange(len(whole.rows_G))

    def piece(first: int, end: int) -> Piece:
        rows_G = (row_G >= first) & (row_G < end) & whole.rows_G
        return whole._replace(rows_G=rows_G, views=[view.only(rows_G) for view in whole.views])

    first, *others = row_G[whole.rows_G].tolist()
    for end in others:
        if piece(first, end + 1).tokens(blocks) > max(budget, piece(first, end).tokens(blocks)):
            yield piece(first, end)
            first = end
    yield piece(first, len(row_G))
