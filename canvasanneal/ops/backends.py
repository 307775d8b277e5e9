"""Which implementation runs an op.

An op has one module per back end, all with the same name and the same functions.
"""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from canvasanneal.errors import require

_PACKAGES = {
    "triton": "canvasanneal.kernels",
    "native": "canvasanneal.ops.native",
    "reference": "canvasanneal.ops.reference",
}
_NOT_COMPILED = (
    "csrc/ was not compiled. Install the package again with a C++ compiler on the path, "
    "and with `pip install -e .` if you run it from its checkout"
)
_forced = os.environ.get("CANVASANNEAL_BACKEND") or None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every op of this process on one back end: "triton", "native" or "reference"."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def backend_for(device: torch.device) -> str:
    """The back end that serves tensors on `device`."""
    if _forced is None:
        return _fastest(device.type)
    require(_forced in _PACKAGES, f"unknown back end {_forced!r}: choose from {', '.join(_PACKAGES)}")
    require(_forced != "native" or device.type == "cpu", f"the native back end cannot run on {device}")
    return _forced


def implementation(op: str, device: torch.device) -> ModuleType:
    return _module(backend_for(device), op)


@functools.cache
def _module(backend: str, op: str) -> ModuleType:
    return import_module(f"{_PACKAGES[backend]}.{op}")


@functools.cache
def _fastest(device_type: str) -> str:
    if device_type == "cuda":
        return "triton"
    if device_type == "cpu" and find_spec("canvasanneal._native"):
        return "native"
    reason = _NOT_COMPILED if device_type == "cpu" else f"there are no kernels for {device_type}"
    warnings.warn(f"CanvasAnneal's ops run on their slow PyTorch reference: {reason}", stacklevel=2)
    return "reference"
