"""Autotuning: the first launch of its kind times a few tiles on its own arguments, and the fastest is kept.

Triton's benchmark and its cache folder serve here. `triton.autotune` does not: it never compares results,
keys its cache without the GPU's name, and fails on a damaged entry. No rank waits for another, since a rank
may be inside a forward pass whose collectives the others have yet to join.
"""

import hashlib
import json
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import triton
from torch import Tensor
from triton.errors import TritonError
from triton.runtime.cache import CacheManager, get_cache_manager
from triton.testing import do_bench

from canvasanneal.errors import RunError, one_line, require
from canvasanneal.kernels import tile_record, tiles
from canvasanneal.kernels.launch import on_device
from canvasanneal.kernels.tiles import Tile

Launch = Callable[[Tile], object]
Outcome = Literal["equal", "close", "wrong", "failed"]

_LEAST_GAIN = 1.03  # over the default. Less may be noise
_ROUNDINGS = 8  # of the results' dtype, by which two right results may differ
_LEAST_ROUNDING = 2**-13  # an fp32 result here is a long sum from the tensor cores
_PIECE = 2**24  # elements compared at a time, which bounds the temporaries
_FILE = "canvasanneal_tile.json"

# A fault that the self-check's random inputs show may hide behind a new adapter's zeros, so it counts for
# every band of that kernel.
_wrong: defaultdict[str, set[Tile]] = defaultdict(set)

logger = logging.getLogger(__name__)


def band(count: int, least: int, most: int) -> int:
    """The power of two up to which counts share a tile."""
    return min(most, max(least, 1 << (count - 1).bit_length()))


def launch_tuned(
    kernel: str,
    sizes: str,
    candidates: list[Tile],
    launch: Launch,
    outputs: Sequence[Tensor],
    same_bits: bool = True,
) -> None:
    """Call `launch` with the fastest of `candidates`, of which the first is the default.

    `kernel` names all that the kernel is compiled for, and `sizes` the band of this launch. `launch` may be
    called many times, so it must write `outputs`, which are contiguous, and read none of them. A tile is
    chosen only if it gives the default's very bits, or without `same_bits` differs only by rounding.
    """
    with on_device(outputs[0]):
        launch(_choose(kernel, sizes, candidates, launch, outputs, same_bits))


def _choose(
    kernel: str,
    sizes: str,
    candidates: list[Tile],
    launch: Launch,
    outputs: Sequence[Tensor],
    same_bits: bool,
) -> Tile:
    if len(candidates) == 1 or not _is_enabled(outputs[0].device):
        return candidates[0]
    gpu = tiles.card(outputs[0].device)
    binary = f"{gpu.name}, {gpu.multiprocessors} multiprocessors; Triton {triton.__version__}; {kernel}"
    if (key := f"{binary}; {sizes}") in tile_record.in_use:
        return tile_record.in_use[key]
    candidates = [tile for tile in candidates if tile not in _wrong[binary]]
    if _is_capturing():
        return candidates[0]
    _run_afresh(launch, candidates[0], outputs)
    # Zeros, as in an adapter's first gradient, would pass any tile. So would the NaN of an overflow.
    if not any(piece.nan_to_num(0, 0, 0).any() for piece in outputs[0].view(-1).split(_PIECE)):
        return candidates[0]
    try:
        outcomes = _compare(candidates, launch, outputs)
        _wrong[binary].update(_wrong_tiles(key, outcomes))
        accepted = ("equal",) if same_bits else ("equal", "close")
        sound = [tile for tile in candidates if outcomes[tile] in accepted]
        tile_record.in_use[key] = _earlier_choice(key, sound) or _fastest(key, sound, launch)
    except torch.OutOfMemoryError:
        logger.warning("there is no memory to spare for tuning, so the default tile serves %s", key)
        tile_record.in_use[key] = candidates[0]
    return tile_record.in_use[key]


def _is_enabled(device: torch.device) -> bool:
    switch = os.environ.get("CANVASANNEAL_TUNE") or "1"
    require(switch in ("0", "1"), f"CANVASANNEAL_TUNE is {switch!r}: set it to 0 or 1")
    return switch == "1" and _can_time(device)


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not triton.knobs.runtime.interpret


def _is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def _milliseconds(launch: Callable[[], object]) -> float:
    """The median time on the GPU. L2 is emptied before each launch, as a model's other layers empty it."""
    return do_bench(launch, warmup=5, rep=25, return_mode="median")


def _run_afresh(launch: Launch, tile: Tile, outputs: Sequence[Tensor]) -> None:
    for output in outputs:
        output.zero_()  # or a tile that leaves a part unwritten would pass on the last one's result
    launch(tile)


def _compare(candidates: list[Tile], launch: Launch, outputs: Sequence[Tensor]) -> dict[Tile, Outcome]:
    """How each tile's results compare with the default's, which `outputs` hold."""
    expected = [output.clone() for output in outputs]

    def outcome(tile: Tile) -> Outcome:
        try:
            _run_afresh(launch, tile, outputs)
        except (TritonError, RuntimeError) as error:  # it lacks shared memory, or the compiler fails on it
            logger.info("%s cannot run: %s", tile, one_line(error))
            return "failed"
        if all(map(partial(_agree, roundings=0), outputs, expected)):
            return "equal"
        return "close" if all(map(partial(_agree, roundings=_ROUNDINGS), outputs, expected)) else "wrong"

    return {tile: "equal" if tile == candidates[0] else outcome(tile) for tile in candidates}


def _fastest(key: str, candidates: list[Tile], launch: Launch) -> Tile:
    times = {tile: _milliseconds(partial(launch, tile)) for tile in candidates}
    times[candidates[0]] /= _LEAST_GAIN
    if earlier := _earlier_choice(key, candidates):  # another rank has finished meanwhile
        return earlier
    _write_cache(key, fastest := min(candidates, key=times.__getitem__))
    return fastest


def _wrong_tiles(key: str, outcomes: dict[Tile, Outcome]) -> list[Tile]:
    """The tiles that disagree with the default. Unless they are few, it may be the one at fault."""
    wrong = [tile for tile, outcome in outcomes.items() if outcome == "wrong"]
    if len(wrong) >= max(2, sum(outcome in ("equal", "close") for outcome in outcomes.values())):
        raise RunError(
            f"too few tiles give the default tile's result for {key}. "
            "Set CANVASANNEAL_BACKEND=reference to run without kernels"
        )
    for tile in wrong:
        logger.warning("%s disagrees with the default tile, and is left out, for %s", tile, key)
    return wrong


def _agree(got: Tensor, expected: Tensor, roundings: int) -> bool:
    """Whether each element is within so many roundings of its own size plus the mean size."""
    tolerance = roundings * max(torch.finfo(got.dtype).eps, _LEAST_ROUNDING)
    for mine, theirs in zip(got.view(-1).split(_PIECE), expected.view(-1).split(_PIECE), strict=True):
        typical = theirs.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float32).item() if roundings else 0.0
        if not torch.allclose(mine, theirs, tolerance, tolerance * typical, equal_nan=True):
            return False
    return True


def _earlier_choice(key: str, candidates: list[Tile]) -> Tile | None:
    """The candidate that the run's record or another rank names, or else the one that the cache does."""
    by_fields = [(list(tile), tile) for tile in candidates]
    named = tile_record.offered.get(key), _read_cache(key)
    return next((tile for name in named for fields, tile in by_fields if fields == name), None)


def _cache(key: str) -> CacheManager:
    return get_cache_manager(hashlib.sha256(key.encode()).hexdigest())


def _read_cache(key: str) -> object:
    try:
        path = _cache(key).get_file(_FILE)
        return path and json.loads(Path(path).read_bytes())
    except (OSError, ValueError):
        return None


def _write_cache(key: str, tile: Tile) -> None:
    try:
        _cache(key).put(json.dumps(tile), _FILE, binary=False)
    except OSError as error:
        message = f"tuned tiles cannot be cached, so each run times them again: {error.strerror}"
        warnings.warn(message, stacklevel=1)
