"""Registers back-end functions with torch.library, and checks their arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops.backends import backend_for, implementation

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_library = torch.library.Library("canvasanneal", "FRAGMENT")


def define(
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    triton: bool = True,
    mutates: tuple[str, ...] = (),
) -> Any:
    """Make the op `canvasanneal::<name>` from a reference function, whose annotations give the schema.

    The op calls the function of the same module and name in the back end of its first argument.
    `triton=False` keeps the reference for an op that has no Triton kernel.
    """
    module, name = reference.__module__.rpartition(".")[2], reference.__name__

    def run(*args: Any) -> Any:
        device = args[0].device
        if not triton and backend_for(device) == "triton":
            return reference(*args)
        return getattr(implementation(module, device), name)(*args)

    # Unlike torch.library.custom_op, these calls do not import the compiler, which takes seconds.
    schema = torch.library.infer_schema(reference, mutates_args=mutates, op_name=name)
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.canvasanneal, name).default
    torch.library.register_fake(op, fake, lib=_library)
    return op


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
    if dtype not in _FLOATS:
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


def _check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{op}: {name} must be a tensor, not {type(value).__name__}")
