"""Whether PyTorch can use this machine's NVIDIA cards."""

import logging
import os
import shutil
import subprocess

import torch

from canvasanneal.errors import InputError, one_line, require

_FIRST_CARD = "/dev/nvidia0"
_OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version, from the toolkit's release notes
_OR_THE_CPU = "or choose the CPU with --model.device cpu"

logger = logging.getLogger(__name__)


def has_gpu() -> bool:
    """Whether there is a GPU to run on. A card that PyTorch cannot reach is an error, unless it is hidden."""
    if torch.cuda.is_available():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    listing = _nvidia_smi("-L")
    if listing.startswith("GPU "):
        card = listing.splitlines()[0].partition(" (UUID")[0]
        raise InputError(f"PyTorch cannot use {card}, with {_driver()}: {_remedy()}, {_OR_THE_CPU}")
    require(
        not os.access(_FIRST_CARD, os.R_OK | os.W_OK),
        f"there is a card at {_FIRST_CARD}, but neither PyTorch nor nvidia-smi reaches its NVIDIA driver "
        f"({one_line(listing) or 'nvidia-smi is missing'}): {_remedy()}, {_OR_THE_CPU}",
    )
    return False


def check_card(device: torch.device) -> None:
    """Refuse a CUDA device that is absent or too old for this PyTorch, and warn of one that will be slow."""
    count = torch.cuda.device_count() if has_gpu() else 0
    require((device.index or 0) < count, f"cannot use {device}: PyTorch sees {count} CUDA devices here")
    major, minor = torch.cuda.get_device_capability(device)
    card = f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    built_for = torch.cuda.get_arch_list() if torch.version.cuda else []
    oldest = min((int(name.partition("_")[2].rstrip("af")) for name in built_for if "_" in name), default=0)
    if 10 * major + minor < oldest:
        raise InputError(
            f"PyTorch cannot use {card}, with {_driver()}: torch {torch.__version__} has kernels from "
            f"sm_{oldest} on. Install a build for an older CUDA, {_OR_THE_CPU}"
        )
    if major < 8:
        logger.warning("%s has no bf16 tensor cores and no flash attention, so it will be slow", card)


def _remedy() -> str:
    cuda = torch.version.cuda
    if cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
    oldest = _OLDEST_DRIVER.get(cuda.partition(".")[0])
    return (
        f"torch {torch.__version__} was built for CUDA {cuda}, which needs a working driver"
        f"{f' of version {oldest} or later' if oldest else ''}. "
        "Update the driver, install a build of torch for an older CUDA (see docs/install.md)"
    )


def _driver() -> str:
    version = _nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0]
    return f"NVIDIA driver {version or 'of unknown version'}"


def _nvidia_smi(*arguments: str) -> str:
    """What it prints, errors included. Nothing where it is not installed."""
    if not shutil.which("nvidia-smi"):
        return ""
    try:
        answer = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return "nvidia-smi does not answer"
    return (answer.stdout + answer.stderr).strip()
