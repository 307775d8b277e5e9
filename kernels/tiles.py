"""The tiles that suit a GPU and a launch, derived from its shared memory, its multiprocessors and the grid.

Each function lists the default first, and then the alternatives that tuning.py times against it.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor


class Gpu(NamedTuple):
    name: str
    major: int
    """The major compute capability: 8 for Ampere and Ada, 9 for Hopper."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one program may use."""


class Tile(NamedTuple):
    m: int
    """Rows of the result."""
    n: int
    """Columns of the result; gate and up together where both are computed. In attention, keys at a time."""
    k: int
    """Terms of the sum taken at a time. In attention, the padded width of a head."""
    warps: int
    stages: int
    tma: bool = False
    """Whether Hopper's copy engine (TMA) loads the operands that are not gathered."""

    def options(self) -> dict[str, int]:
        return {"BM": self.m, "BN": self.n, "BK": self.k, "num_warps": self.warps, "num_stages": self.stages}


_NO_GPU = Gpu("Triton's interpreter", 8, 1, 99 * 1024)
_RESERVED_BYTES = 1024  # of shared memory, that CUDA keeps for each resident program
_BARRIER_BYTES = 256  # that a pipeline needs beside its operands
_FILLED = 0.9  # the share of multiprocessors with a program at which a smaller tile gains nothing

# Rows and columns, largest first. Two programs share a multiprocessor, so that one multiplies while the other
# is in its epilogue or, with int8 on Hopper, waits for its products. From 64 rows on, Hopper runs the same
# instruction for every tile, so that a token's sum is rounded alike in any batch.
_SHAPES = ((128, 128), (64, 128), (64, 64), (64, 32))
_WIDEST = (128, 256)  # loads least for each product, but has a multiprocessor to itself
_FP32_TILE = Tile(64, 64, 16, 8, 2)  # true fp32 runs outside the tensor cores, with operands in registers

# Up to each head width: rows, keys, warps and stages, about the largest that spill no register.
_ATTENTION = {
    "few": {128: (16, 64, 4, 3), 256: (16, 32, 4, 3), 512: (16, 32, 8, 2)},
    "some": {128: (32, 64, 4, 3), 256: (32, 32, 8, 3), 512: (16, 32, 8, 2)},
    "compact": {128: (64, 32, 4, 3), 256: (32, 32, 8, 3), 512: (16, 32, 8, 2)},
    "ampere": {64: (64, 64, 4, 3), 128: (128, 32, 8, 4), 256: (32, 32, 8, 3), 512: (32, 32, 8, 2)},
    "hopper": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 32, 8, 2), 512: (32, 32, 8, 2)},
    "dq": {128: (64, 32, 4, 3), 256: (32, 32, 8, 2), 512: (16, 16, 8, 2)},
    "dkv": {64: (32, 64, 4, 3), 128: (16, 128, 8, 3), 256: (32, 32, 8, 2), 512: (16, 16, 8, 2)},
    "fp32": {
        128: (16, 16, 8, 2),
        256: (8, 16, 8, 2),
        512: (4, 16, 8, 2),
    },  # outside the tensor cores, operands fill registers
    "fp32 dkv": {128: (16, 16, 8, 2), 256: (16, 8, 8, 2), 512: (16, 4, 8, 2)},
}


@functools.cache
def card(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return _NO_GPU
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # not in the stubs
    return Gpu(properties.name, properties.major, properties.multi_processor_count, shared_bytes)


def product_tiles(weight_EOI: Tensor, rows: int) -> list[Tile]:
    """Tiles for `rows` rows in all, shared among E experts. A dense product has one expert.

    The default is the largest that an expert's rows fill and that leaves hardly a multiprocessor idle.
    """
    gpu, (experts, outputs, inputs) = card(weight_EOI.device), weight_EOI.shape
    if weight_EOI.dtype == torch.float32:
        return [_fitted(_FP32_TILE, outputs, inputs, torch.float32)]
    *tiles, widest = _product_tiles(gpu, outputs, inputs, weight_EOI.dtype)

    def suits(tile: Tile) -> bool:
        programs = max(min(experts, rows), math.ceil(rows / tile.m)) * math.ceil(outputs / tile.n)
        return (tile.m == 64 or rows > 64 * experts) and programs >= _FILLED * gpu.multiprocessors

    return _distinct(next(filter(suits, tiles), tiles[-1]), *tiles, widest)


def weight_gradient_tiles(dweight_EOI: Tensor) -> list[Tile]:
    """Tiles of a weight's gradient. Its loop gathers, so half of the stages go to the indices."""
    if dweight_EOI.dtype == torch.float32:
        tiles = [_FP32_TILE]
    elif _is_roomy(card(dweight_EOI.device)):
        tiles = [Tile(128, 128, 64, 8, 5), Tile(128, 128, 32, 4, 7), Tile(64, 128, 32, 4, 5)]
    else:
        tiles = [Tile(64, 128, 32, 4, 5), Tile(128, 128, 32, 4, 5)]
    return _distinct(*(tile._replace(n=_fit(tile.n, dweight_EOI.shape[2])) for tile in tiles))


def attention_tiles(q_THK: Tensor) -> list[Tile]:
    """Tiles of the forward pass. Under two programs a multiprocessor, the smallest spreads the loads."""
    if q_THK.dtype == torch.float32:
        return [_attention_tile("fp32", q_THK)]
    gpu = card(q_THK.device)
    largest = "hopper" if gpu.major == 9 else "ampere" if _is_roomy(gpu) else "compact"
    tiles = [_attention_tile(name, q_THK) for name in ("few", "some", "compact", largest)]
    is_busy = q_THK.shape[0] * q_THK.shape[1] >= 2 * gpu.multiprocessors * tiles[-1].m
    return _distinct(tiles[-1] if is_busy else tiles[0], *tiles)


def attention_backward_tiles(q_THK: Tensor) -> tuple[Tile, Tile]:
    """The tile of the queries' gradient, and the tile of the keys' and values'. Neither is tuned."""
    by_rows, by_keys = ("fp32", "fp32 dkv") if q_THK.dtype == torch.float32 else ("dq", "dkv")
    return _attention_tile(by_rows, q_THK), _attention_tile(by_keys, q_THK)


@functools.cache
def _product_tiles(gpu: Gpu, outputs: int, inputs: int, dtype: torch.dtype) -> tuple[Tile, ...]:
    # All take the same terms at a time: a cache line of each row, if the largest can have three stages of it.
    row_bytes = 128 if _stages(gpu, sum(_SHAPES[0]) * 128, resident=2) >= 3 else 64

    def tile(m: int, n: int, resident: int) -> Tile:
        stages = min(4, _stages(gpu, (m + n) * row_bytes, resident))
        whole = Tile(m, n, row_bytes // dtype.itemsize, 8 // resident, stages, tma=gpu.major == 9)
        return _fitted(whole, outputs, inputs, dtype)

    return *(tile(m, n, resident=2) for m, n in _SHAPES), tile(*_WIDEST, resident=1)


def _stages(gpu: Gpu, stage_bytes: int, resident: int) -> int:
    """The depth of the deepest software pipeline with which `resident` programs fit a multiprocessor."""
    room = (gpu.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES - _BARRIER_BYTES
    # Hopper and its successors in data centres multiply from shared memory; others hold a stage in registers.
    return room // stage_bytes + (gpu.major not in (9, 10, 11))


def _fitted(tile: Tile, outputs: int, inputs: int, dtype: torch.dtype) -> Tile:
    # In int8 a step of k always divides the rows, which are whole rotations.
    k = math.gcd(tile.k, inputs) if dtype == torch.int8 else _fit(tile.k, inputs)
    return tile._replace(n=_fit(tile.n, outputs), k=k)


def _fit(block: int, size: int) -> int:
    return min(block, max(32, triton.next_power_of_2(size)))


def _attention_tile(name: str, q_THK: Tensor) -> Tile:
    width = q_THK.shape[2]
    rows, keys, warps, stages = next(tile for widest, tile in _ATTENTION[name].items() if width <= widest)
    return Tile(rows, keys, max(16, triton.next_power_of_2(width)), warps, stages)


def _is_roomy(gpu: Gpu) -> bool:
    return gpu.shared_bytes >= 160 * 1024


def _distinct(*tiles: Tile) -> list[Tile]:
    return list(dict.fromkeys(tiles))
