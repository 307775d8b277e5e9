"""The casts by which ops follow `torch.autocast`. Outside it, each returns its arguments as they are.

They come before an op's checks and outside its autograd node, so each gradient arrives in its input's dtype.
As in torch, float64 is never cast. A wrapper would be shorter, but `torch.compile` counts its recompilations
by code object, and would run out of them over the ops.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from canvasanneal.ops.registry import FLOATS


def lower(*values: Any) -> Any:
    """The operands of a matrix product, in autocast's dtype."""
    device = _autocast_device(values[0])
    return _cast(values, torch.get_autocast_dtype(device)) if device else values


def widest(*values: Any) -> Any:
    """The operands of a norm or an elementwise op, in the widest of their dtypes."""
    if not _autocast_device(values[0]):
        return values
    dtypes = [value.dtype for value in values if _is_float(value)]
    return _cast(values, functools.reduce(torch.promote_types, dtypes))


def fp32(*values: Any) -> Any:
    """Arguments that an op takes only in fp32, which autocast may have produced in less."""
    return _cast(values, torch.float32) if _autocast_device(values[0]) else values


def disabled(x: Tensor) -> AbstractContextManager[Any]:
    """A context in which work on x's device keeps its own precision."""
    device = _autocast_device(x)
    return torch.autocast(device, enabled=False) if device else nullcontext()


def _autocast_device(x: Any) -> str | None:
    """The type of a float tensor's device, if autocast is on there."""
    if not torch._C._is_any_autocast_enabled() or not _is_float(x) or x.is_meta:
        return None
    return x.device.type if torch.is_autocast_enabled(x.device.type) else None


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in FLOATS


def _cast(values: tuple[Any, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    return tuple(value.to(dtype) if _is_float(value) else value for value in values)
