"""Calls the kernels of csrc/, in their build for the best instruction set that this processor has."""

import ctypes
import functools
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError, require

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # csrc/simd.h's Dtype
_forced = os.environ.get("CANVASANNEAL_ISA") or None


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(import_module("canvasanneal._native").__file__)
    check_build(library, Path(__file__).parents[3])
    return library


def check_build(library: ctypes.CDLL, checkout: Path) -> None:
    """Refuse an editable install's build of other sources, since ctypes checks no kernel's arguments."""
    if not (checkout / "csrc/kernel.h").exists():
        return
    sources = [*sorted(checkout.glob("csrc/*.cpp")), *sorted(checkout.glob("csrc/*.h"))]
    crc = zlib.crc32(b"".join(file.read_bytes() for file in sources))
    require(
        hasattr(library, "sources_crc") and library.sources_crc() == ctypes.c_int32(crc).value,
        f"the C++ kernels were built from other sources: rebuild them with `pip install -e .` in {checkout}",
    )


@functools.cache
def supported_isas() -> tuple[str, ...]:
    if find_spec("canvasanneal._native") is None:
        return ()
    return ("portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16")[: _library().isa_count()]


def isa() -> str:
    """The instruction set in use."""
    if _forced is not None and _forced not in supported_isas():
        raise InputError(f"this processor cannot run {_forced!r}: choose from {', '.join(supported_isas())}")
    return _forced or supported_isas()[-1]


@contextmanager
def use_isa(name: str) -> Iterator[None]:
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def call(
    kernel: str, *arguments: Tensor | torch.dtype | ctypes.Structure | ctypes.c_bool | float | None
) -> None:
    """Run `KERNEL(kernel)` on torch's threads, without the GIL. The caller checks shapes and strides."""
    library = _library()
    library.set_threads(torch.get_num_threads())
    getattr(library, f"{kernel}_{isa()}")(*_to_c(arguments))


def use_huge_pages(tensor: Tensor) -> None:
    """Ask for huge pages under a new, contiguous tensor. Kernels stream weights faster from them."""
    _library().use_huge_pages(*_to_c((tensor, tensor.nbytes)))


def _to_c(values: Iterable[Any]) -> list[Any]:
    """One loop with no Python call in it, since a small step converts thousands of arguments."""
    converted: list[Any] = []
    for value in values:
        if isinstance(value, int):  # first, since a failed test for Tensor is the slow one
            converted.append(ctypes.c_int64(value))
        elif value is None:
            converted.append(None)
        elif isinstance(value, Tensor):
            converted.append(ctypes.c_void_p(value.data_ptr()))
        elif isinstance(value, float):
            converted.append(ctypes.c_double(value))
        elif isinstance(value, torch.dtype):
            converted.append(ctypes.c_int64(DTYPES[value]))
        else:
            converted.append(ctypes.byref(value))
    return converted
