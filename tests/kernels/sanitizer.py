"""Makes Triton's interpreter report faults that it would otherwise hide and a GPU would not."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Runs use bf16. Triton's interpreter truncates to it, where a GPU rounds.
HALF = torch.float16 if INTERPRETED else torch.bfloat16


@contextmanager
def poisoned_memory():
    """New tensors start as NaN or the largest integer, so an element that no kernel writes is noticed."""
    # The public switch would import the compiler, which takes seconds.
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


class _Launch:
    """Which program last read and wrote each byte of a launch's arguments."""

    NOBODY, SEVERAL = -1, -2

    def __init__(self, name, arguments):
        tensors = [getattr(x, "base", x) for x in arguments]  # a descriptor stands for its tensor
        storages = [x.untyped_storage() for x in tensors if torch.is_tensor(x)]
        self.name, self.programs = name, {}
        self.users = {s.data_ptr(): np.full((2, s.nbytes()), self.NOBODY, np.int32) for s in storages}

    def access(self, program, pointers, mask, writing):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        if not addresses.size:
            return
        low, high, me = (
            addresses.min(),
            addresses.max(),
            self.programs.setdefault(program, len(self.programs)),
        )
        start = next((s for s, users in self.users.items() if s <= low and high < s + users.shape[1]), None)
        assert start is not None, f"{self.name}: access out of bounds"
        (readers, writers), offsets = self.users[start], addresses - start

        def alone(users):
            return (users[offsets] == self.NOBODY) | (users[offsets] == me)

        assert alone(writers).all() and (not writing or alone(readers).all()), f"{self.name}: programs race"
        if writing:
            writers[offsets] = me
        else:
            readers[offsets] = np.where(alone(readers), me, self.SEVERAL)


@contextmanager
def sanitized_launches():
    """Fail on an access outside a launch's tensors, or on memory that one program writes and another uses.

    Also gives the interpreter a product of bf16 tiles, which it would multiply as integers.
    """
    if not INTERPRETED:
        yield
        return
    from triton import language as tl
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    execute, dot = GridExecutor.__call__, InterpreterBuilder.create_dot
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    launch = None

    def checked_execute(self, *args, **kwargs):
        nonlocal launch
        launch = _Launch(self.fn.__name__, [*args, *kwargs.values()])
        return execute(self, *args, **kwargs)

    def checked_load(self, pointers, mask, *args, **kwargs):
        launch.access(self.grid_idx, pointers, mask, writing=False)
        return load(self, pointers, mask, *args, **kwargs)

    def checked_store(self, pointers, value, mask, *args, **kwargs):
        launch.access(self.grid_idx, pointers, mask, writing=True)
        return store(self, pointers, value, mask, *args, **kwargs)

    def upcast_dot(self, a, b, *args):
        if a.dtype.is_int():
            return dot(self, a, b, *args)
        return dot(self, self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32), *args)

    with (
        mock.patch.object(GridExecutor, "__call__", checked_execute),
        mock.patch.multiple(
            InterpreterBuilder,
            create_masked_load=checked_load,
            create_masked_store=checked_store,
            create_dot=upcast_dot,
        ),
    ):
        yield
