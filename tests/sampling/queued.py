"""Makes a CPU look to the sampler like a GPU, whose results arrive only once the host has waited for them."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from canvasanneal.sampling import batcher, runner

READS = {"cpu", "numpy", "item", "tolist", "__int__", "__float__", "__bool__"}


@contextmanager
def asynchronous(record_event=lambda: None):
    stream = SimpleNamespace(record_event=record_event)
    with (
        mock.patch.object(batcher, "is_asynchronous", lambda _: True),
        mock.patch.object(runner, "is_asynchronous", lambda _: True),
        mock.patch.object(torch.Tensor, "is_pinned", lambda _: True),
        mock.patch.object(torch.cuda, "current_stream", lambda _: stream),
    ):
        yield


class Queue(TorchFunctionMode):
    """`waits` lists, for each wait of the host, how many steps were still queued behind what it waited for.

    The sampler's state, and whatever is computed from it, counts as being on the device.
    """

    def __init__(self):
        super().__init__()
        self.steps, self.waits = 0, []
        self._on_device, self._copies, self._is_stepping = [], [], False

    @contextmanager
    def watching(self):
        def denoise(model, state, *rest, run=runner.denoise):
            self._on_device, self._is_stepping = [*filter(torch.is_tensor, vars(state).values())], True
            run(model, state, *rest)
            self.steps, self._is_stepping = self.steps + 1, False

        with asynchronous(self._record_event), mock.patch.object(runner, "denoise", denoise), self:
            yield self

    def _record_event(self):
        copies, self._copies = self._copies, []
        return SimpleNamespace(synchronize=partial(self._wait, self.steps, copies))

    def _wait(self, step, copies):
        self.waits.append(self.steps - step)
        for target, values in copies:
            target.copy_(values)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if self._is_stepping or not any(x is y for x in tree_leaves(args) for y in self._on_device):
            return result
        to_host = function.__name__ == "to" and "cpu" in args[1:]
        if to_host and (kwargs or {}).get("non_blocking"):
            self._copies.append((target := torch.full_like(result, -7), result.clone()))
            return target
        if to_host or function.__name__ in READS:
            self.waits.append(0)
            return result.clone() if torch.is_tensor(result) else result
        self._on_device += filter(torch.is_tensor, tree_leaves(result))
        return result
