"""The default tiles, on the grids that real models give."""

import math
from unittest import mock

import pytest
import torch
import triton

from canvasanneal.kernels import block_attention, int8, tiles
from tests.kernels import launches
from tests.kernels.gpus import GPUS
from tests.kernels.launches import PROJECTIONS, meta


def launch_of(module, kernel, gpu, call):
    """The programs and the options with which `call` launches that kernel."""
    with (
        mock.patch.object(tiles, "card", return_value=gpu),
        mock.patch.object(module, kernel, mock.MagicMock()) as spy,
    ):
        call()
    return math.prod(spy.__getitem__.call_args.args[0]), spy.__getitem__.return_value.call_args.kwargs


def projection(gpu, tokens, widths):
    return launch_of(int8, "_int8_linear_kernel", gpu, lambda: launches.int8_projection(tokens, *widths))


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("model", PROJECTIONS)
def test_an_int8_projection_of_384_tokens_fills_the_multiprocessors(name, model):
    for widths in PROJECTIONS[model]:
        programs, _ = projection(GPUS[name], 384, widths)
        assert programs >= 0.9 * GPUS[name].multiprocessors, widths


@pytest.mark.parametrize("name", GPUS)
def test_a_large_step_keeps_large_tiles(name):
    _, options = projection(GPUS[name], 96 * 456, (2048, 2048))
    assert options["BM"] * options["BN"] >= 128 * 128


def test_attention_takes_small_tiles_until_large_ones_would_fill_the_gpu():
    def rows_of_a_tile(multiprocessors):
        q, k, spans = meta(384, 32, 128), meta(65536, 8, 128), meta(384, 2, 2, dtype=torch.int32)
        gpu = GPUS["a100"]._replace(multiprocessors=multiprocessors)
        kernel = block_attention, "_block_attention_kernel"
        return launch_of(*kernel, gpu, lambda: block_attention.block_attention(q, k, k, spans, 0.1))[1]["BM"]

    assert (rows_of_a_tile(108), rows_of_a_tile(42)) == (16, 128)  # the second is a slice of it under MIG


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize(("major", "kib"), [(7, 64), (8, 99), (8, 163), (9, 227), (10, 227), (12, 99)])
def test_every_tile_suits_the_shared_memory_of_any_gpu(major, kib, dtype):
    with mock.patch.object(tiles, "card", return_value=tiles.Gpu("any", major, 100, kib * 1024)):
        candidates = tiles.product_tiles(meta(64, 2048, 2048, dtype=dtype), 43776 * 8)
    for tile in candidates:
        buffers = tile.stages if major in (9, 10) else tile.stages - 1
        assert buffers >= 1 and buffers * (tile.m + tile.n) * tile.k * dtype.itemsize <= kib * 1024, tile
        assert all(size == triton.next_power_of_2(size) >= 32 for size in tile[:3]), tile
