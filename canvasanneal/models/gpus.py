"""Whether PyTorch can use this machine's NVIDIA GPUs."""

import logging
import os
from pathlib import Path

import torch

from canvasanneal.errors import require

_ROOT = Path("/")
_SIGNS_OF_A_GPU = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/nvidia-smi")  # WSL has no such device files

logger = logging.getLogger(__name__)


def has_gpu() -> bool:
    """Whether there is a GPU to run on. One that PyTorch cannot use is an error, unless it is hidden."""
    if torch.cuda.is_available():
        return True
    found = (path for sign in _SIGNS_OF_A_GPU for path in _ROOT.glob(sign) if os.access(path, os.R_OK))
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    require(
        os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not any(found),
        f"torch {torch.__version__}, built {build}, cannot use this machine's GPU: install a build for the "
        "driver that nvidia-smi shows (see docs/install.md), or choose the CPU with --model.device cpu",
    )
    return False


def check_gpu(device: torch.device) -> None:
    """Refuse a CUDA device that is absent, and warn of one that will be slow."""
    count = torch.cuda.device_count() if has_gpu() else 0
    require((device.index or 0) < count, f"cannot use {device}: PyTorch sees {count} CUDA devices here")
    if torch.cuda.get_device_capability(device)[0] < 8:
        name = torch.cuda.get_device_name(device)
        logger.warning("%s has no bf16 tensor cores and no flash attention, so it will be slow", name)
