"""Self-conditioning signals, laid out as the pass that takes them.

Shapes: T tokens, R positions that are read, L block length, P tokens with a signal, D hidden size.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.models.blocks import Layout

Signals: TypeAlias = Sequence[Mapping[int, Tensor]]
"""For each sequence, the signals [L, D] of its open blocks, by the position of a block's first token."""


def place_signals(signal_TD: Tensor, signals: Signals, layout: Layout, reads: Sequence[int]) -> None:
    """Write each block's signal at its tokens. Sequence i has `reads[i]` reads, and shares no state."""
    require(len(signals) == len(reads), "give signals for each sequence")
    places, blocks = [], []
    for own, read_R in zip(signals, np.split(layout.read_R, np.cumsum(reads)[:-1]), strict=True):
        for first, index in zip(*np.unique(layout.canvas_from_T[read_R], return_index=True), strict=True):
            if first in own:
                token = read_R[index]
                places.append(token - (layout.positions_T[token] - first) + np.arange(len(own[first])))
                blocks.append(own[first])
    if blocks:
        place_P = torch.from_numpy(np.concatenate(places)).to(signal_TD.device)
        signal_TD.index_copy_(0, place_P, torch.cat(blocks).to(signal_TD))
