"""Registers back-end functions with torch.library, and checks their arguments."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError, require
from canvasanneal.ops.backends import backend_for, implementation

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_library = torch.library.Library("canvasanneal", "FRAGMENT")


def operator(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Turn an annotated function into `torch.ops.canvasanneal.<name>`; `fake` gives its outputs' shapes."""

    def register(function: Callable[..., Any]) -> Any:
        def run(*args: Any) -> Any:
            if not torch._C._is_any_autocast_enabled():
                return function(*args)
            with torch._C._DisableAutocast():  # an op's arguments decide its precision, as its fake says
                return function(*args)

        name = function.__name__.lstrip("_")
        # Unlike torch.library.custom_op, these calls do not import the compiler, which takes seconds.
        schema = torch.library.infer_schema(function, mutates_args=mutates, op_name=name)
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, run, "CompositeExplicitAutograd")
        op = getattr(torch.ops.canvasanneal, name).default
        torch.library.register_fake(op, fake, lib=_library)
        return op

    return register


def define(
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    triton: bool = True,
    mutates: tuple[str, ...] = (),
) -> Any:
    """An `operator` that runs `reference`'s namesake in the back end of its first argument.

    `triton=False` keeps the reference for an op that has no Triton kernel.
    """
    module, name = reference.__module__.rpartition(".")[2], reference.__name__

    @functools.wraps(reference)
    def dispatch(*args: Any) -> Any:
        device = args[0].device
        if not triton and backend_for(device) == "triton":
            return reference(*args)
        return getattr(implementation(module, device), name)(*args)

    return operator(fake, mutates)(dispatch)


def empty_as(tensor: Tensor, *_: Any) -> Tensor:
    """The fake of an op whose result is contiguous and shaped as its first argument."""
    return tensor.new_empty(tensor.shape)


def optional_gradient(weight: Tensor, wanted: bool) -> Tensor:
    """An op cannot return None, so a gradient that nobody asked for has no elements."""
    return weight.new_empty(weight.shape if wanted else (0,))


def check_shapes(op: str, **tensors: Tensor | None) -> dict[str, int]:
    """Hold tensors to one device and to the dimension letters of their names. Returns each letter's size."""
    sizes: dict[str, int] = {}
    device = None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        _check_tensor(op, name, tensor)
        letters, shape = name.rpartition("_")[2], tensor.shape
        if len(shape) != len(letters):
            raise InputError(f"{op}: {name} needs {len(letters)} dimensions, not shape {tuple(shape)}")
        for axis, letter in enumerate(letters):  # a strict zip takes twice as long
            size = shape[axis]
            if sizes.setdefault(letter, size) != size:
                raise InputError(
                    f"{op}: {name} has shape {tuple(tensor.shape)}, but {letter} = {sizes[letter]}"
                )
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise InputError(f"{op}: {name} is on {tensor.device}, but other arguments are on {device}")
    return sizes


def check_float_dtype(op: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise InputError(f"{op}: {dtype} is not supported; use float32, bfloat16 or float16")


def check_floats(op: str, first: Tensor, *others: Tensor | None) -> None:
    _check_tensor(op, "the first argument", first)
    check_float_dtype(op, first.dtype)
    for other in others:
        if other is None:
            continue
        _check_tensor(op, "each float argument", other)
        if other.dtype != first.dtype:
            raise InputError(f"{op}: arguments mix {first.dtype} and {other.dtype}; give them one dtype")


def check_dtype(op: str, dtype: torch.dtype, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        _check_tensor(op, name, tensor)
        if tensor.dtype != dtype:
            raise InputError(f"{op}: {name} must be {dtype}, not {tensor.dtype}")


def check_int64(op: str, **numbers: Any) -> None:
    for name, number in numbers.items():
        if isinstance(number, Tensor):
            check_integers(op, **{name: number})
        elif not isinstance(number, Integral) or not -(2**63) <= int(number) < 2**63:
            raise InputError(f"{op}: {name} must be a 64-bit integer, not {number!r}")


def check_integers(op: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        _check_tensor(op, name, tensor)
        if tensor.dtype not in (torch.int64, torch.int32, torch.int16):
            raise InputError(f"{op}: {name} must be int64, int32 or int16, not {tensor.dtype}")


def check_values(condition: Tensor, message: str) -> None:
    """A GPU is not made to wait for the answer: it reports a device-side assertion, as `gather` does."""
    if condition.is_cuda:
        torch._assert_async(condition.all(), message)
    else:
        require(condition.all(), message)


def _check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{op}: {name} must be a tensor, not {type(value).__name__}")
