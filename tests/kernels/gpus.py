"""GPUs as NVIDIA's data sheets describe them, for the tests that choose tiles without one."""

import pytest
import torch

from canvasanneal.kernels import tiles
from canvasanneal.kernels.tiles import Gpu
from tests.kernels.sanitizer import DEVICE, INTERPRETED

GPUS = {
    "h100": Gpu("H100 SXM", 9, 132, 227 * 1024),
    "a100": Gpu("A100", 8, 108, 163 * 1024),
    "rtx4090": Gpu("RTX 4090", 8, 128, 99 * 1024),
    "rtx3090": Gpu("RTX 3090", 8, 82, 99 * 1024),
}
KINDS = "h100", "a100", "rtx4090"  # one GPU for each set of tiles


def use_tiles(monkeypatch, name):
    """Launch with that GPU's tiles for a large grid, untuned."""
    gpu = GPUS[name]
    if not INTERPRETED:
        real = tiles.card(torch.device(DEVICE))
        if name != "rtx4090" and (gpu.major, gpu.shared_bytes) != (real.major, real.shared_bytes):
            pytest.skip("the tiles of another GPU")
    monkeypatch.setattr(tiles, "card", lambda device: gpu._replace(multiprocessors=0))
    monkeypatch.setenv("CANVASANNEAL_TUNE", "0")
