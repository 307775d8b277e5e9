"""Tiles of the grouped products: a fixed table, so that nothing is tuned or timed inside a step.

The entries come from arithmetic and from the compiler's output, not from timings.
`pytest benches/test_tiles.py` times them against their neighbours on a GPU.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor


class Tile(NamedTuple):
    m: int
    """Rows of the result."""
    n: int
    """Columns of the result; gate and up together where both are computed."""
    k: int
    """Terms of the sum taken at a time."""
    warps: int
    stages: int
    tma: bool = False
    """Whether Hopper's copy engine loads the operands that are not gathered."""

    def options(self) -> dict[str, int]:
        return {"BM": self.m, "BN": self.n, "BK": self.k, "num_warps": self.warps, "num_stages": self.stages}


# "few" serves passes that are bound by reading weights, where smaller tiles keep more loads in flight.
# It has 64 rows or more, so that Hopper runs the same instruction as for "many" and a token's sum is
# rounded alike in any batch. "weights" gathers inside its loop, so half its stages go to the indices.
TILES = {
    "hopper": {
        "many": Tile(128, 256, 64, 8, 4, tma=True),
        "few": Tile(64, 128, 64, 4, 4, tma=True),
        "weights": Tile(128, 128, 64, 8, 5),
        "many int8": Tile(128, 256, 128, 8, 4, tma=True),
        "few int8": Tile(64, 128, 128, 4, 4, tma=True),
    },
    "ampere": {
        "many": Tile(128, 128, 64, 4, 3),
        "few": Tile(64, 128, 64, 4, 4),
        "weights": Tile(128, 128, 64, 8, 5),
        "many int8": Tile(128, 256, 128, 8, 3),
        "few int8": Tile(64, 128, 128, 4, 4),
    },
    "compact": {
        "many": Tile(128, 128, 32, 4, 3),
        "few": Tile(64, 128, 32, 4, 4),
        "weights": Tile(64, 128, 32, 4, 5),
        "many int8": Tile(128, 128, 64, 4, 3),
        "few int8": Tile(64, 128, 64, 4, 4),
    },
}
FP32_TILE = Tile(64, 64, 16, 8, 2)  # true fp32 runs outside the tensor cores, with operands in registers


@functools.cache
def card(device: torch.device) -> str:
    """The entry of `TILES` for a device."""
    if device.type != "cuda":
        return "compact"
    properties = torch.cuda.get_device_properties(device)
    if properties.major == 9:
        return "hopper"
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # not in the stubs
    return "ampere" if shared_bytes >= 160 * 1024 else "compact"


def _fit(block: int, size: int) -> int:
    return min(block, max(32, triton.next_power_of_2(size)))


def _lookup(like: Tensor, role: str) -> Tile:
    return FP32_TILE if like.dtype == torch.float32 else TILES[card(like.device)][role]


def product_tile(weight_EOI: Tensor, rows: int) -> Tile:
    experts, outputs, inputs = weight_EOI.shape
    role = "few" if rows <= 64 * experts else "many"
    if weight_EOI.dtype == torch.int8:  # a step of k always divides its rows, which are whole rotations
        tile = _lookup(weight_EOI, f"{role} int8")
        return tile._replace(n=_fit(tile.n, outputs), k=math.gcd(tile.k, inputs))
    tile = _lookup(weight_EOI, role)
    return tile._replace(n=_fit(tile.n, outputs), k=_fit(tile.k, inputs))


def weight_gradient_tile(dweight_EOI: Tensor) -> Tile:
    tile = _lookup(dweight_EOI, "weights")
    return tile._replace(n=_fit(tile.n, dweight_EOI.shape[2]))
