"""What the ops over a whole vocabulary share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError, require
from canvasanneal.ops.backends import backend_for, implementation
from canvasanneal.ops.reference import linear


def operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn an annotated function into `torch.ops.canvasanneal.<name>`; `fake` gives its outputs' shapes.

    Unlike `registry.define`, the op has a body, which checks values or loops around the back end's kernels.
    """

    def register(function: Callable[..., Any]) -> Any:
        short_name = function.__name__.lstrip("_")
        name = f"canvasanneal::{short_name}"
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        return getattr(torch.ops.canvasanneal, short_name).default

    return register


@contextmanager
def products(device: torch.device) -> Iterator[ModuleType]:
    """`linear` and `linear_backward` in their inputs' dtype, so that logits come out the same both times."""
    with torch.autocast(device.type, enabled=False):
        yield implementation("linear", device) if backend_for(device) == "native" else linear


def default_chunk_bytes(device: torch.device) -> int:
    """Logits held at once. For 157,184 tokens in bf16 that is 1,707 rows on a GPU and 426 on a CPU."""
    return 2**29 if device.type == "cuda" else 2**27


def check_tensors(op: str, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise InputError(f"{op}: {name} must be a tensor, not {type(value).__name__}")


def check_int64(op: str, **numbers: Any) -> None:
    for name, number in numbers.items():
        if isinstance(number, Tensor):
            check_integers(op, **{name: number})
        elif not isinstance(number, Integral) or not -(2**63) <= int(number) < 2**63:
            raise InputError(f"{op}: {name} must be a 64-bit integer, not {number!r}")


def check_integers(op: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in (torch.int64, torch.int32, torch.int16):
            raise InputError(f"{op}: {name} must be int64, int32 or int16, not {tensor.dtype}")


def check_values(condition: Tensor, message: str) -> None:
    """A GPU is not made to wait for the answer: it reports a device-side assertion, as `gather` does."""
    if condition.is_cuda:
        torch._assert_async(condition.all(), message)
    else:
        require(condition.all(), message)
