"""Running a planned step: directly, or as a CUDA graph of that same step."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.ops import attention_backend, block_attention_backend
from canvasanneal.ops.backends import backend_for
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.schedule import MOST_PADDED_TOKENS, Ints
from canvasanneal.sampling.step import Fixed, Longest, Plan, State, denoise
from canvasanneal.sampling.uniform.step import CanvasPlan

_MAX_GRAPHS = 256
_CAPTURE_BYTES = 8 << 30  # more than the largest step that is captured needs


class Runner:
    """Runs each step as it comes, at its exact size."""

    padded = False

    def __init__(self, state: State) -> None:
        self.state = state

    def run(self, model: Policy, plan: Plan[Ints] | CanvasPlan[Ints], longest: Longest) -> None:
        flat = upload(np.concatenate(plan), self.state.tokens_SW.device)
        denoise(model, self.state, _laid_out(flat, plan), longest)

    def seat(self, slots: Ints, tokens_BW: Ints, configs: list[SamplingConfig], vocab_size: int) -> None:
        """Give slots their new rows, each with its own settings for drawing."""
        state, device = self.state, self.state.tokens_SW.device
        slots_B = upload(slots, device)
        for record, values in (
            (state.tokens_SW[:, : tokens_BW.shape[1]], tokens_BW),
            (state.temperature_S, np.array([config.temperature for config in configs], np.float32)),
            (state.top_p_S, np.array([config.top_p for config in configs], np.float32)),
            (state.top_k_S, np.array([min(config.top_k or 0, vocab_size) for config in configs], np.int64)),
        ):
            record.index_copy_(0, slots_B, upload(values, device))
        if state.seated_SW is not None:
            state.seated_SW.index_copy_(0, slots_B, state.tokens_SW.index_select(0, slots_B))

    def follow(self, model: Policy) -> None:
        """Take note of where the model's weights, and the cache, are now."""

    def extend_cache(self, model: Policy, cells: int, most: int) -> None:
        """Give a block model's cache at least so many cells. It grows by half, so that it seldom moves."""
        old = self.state.cache
        held = 0 if old is None else old.shape[2]
        if cells <= held:
            return
        shape = model.cache_shape(min(most, max(cells, held + held // 2)))
        assert shape is not None
        with torch.inference_mode(False):  # the next rollout may run outside it
            grown = torch.empty(shape, dtype=model.dtype, device=model.device)
        if old is not None:
            grown[:, :, :held] = old
        self.state = replace(self.state, cache=grown)


class GraphRunner(Runner):
    """Replays a graph for each bucket of small steps. Graphs read weights in place, and outlive updates."""

    padded = True

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._addresses: tuple[Any, ...] = ()
        self._pool: Any = None
        self._graphs: dict[tuple[Any, ...], tuple[Tensor, Callable[[], None] | None]] = {}

    def follow(self, model: Policy) -> None:
        tensors = (self.state.cache, *model.parameters())
        addresses = (backend_for(model.device), *(x.data_ptr() for x in tensors if x is not None))
        if addresses != self._addresses:
            self._addresses, self._pool, self._graphs = addresses, None, {}

    def run(self, model: Policy, plan: Plan[Ints] | CanvasPlan[Ints], longest: Longest) -> None:
        if len(plan.positions_T) > MOST_PADDED_TOKENS:
            return super().run(model, plan, longest)
        sizes = [len(part) for part in plan]
        flat, key = upload(np.concatenate(plan), self.state.tokens_SW.device), (*sizes, *longest)
        if key not in self._graphs:
            # A bucket's first step runs directly: it compiles and tunes the kernels, and many never recur.
            with torch.inference_mode(False):
                buffer, replay = flat.clone(), None
            denoise(model, self.state, _laid_out(buffer, plan), longest)
        else:
            buffer, replay = self._graphs.pop(key)
            buffer.copy_(flat)
            replay = replay or self._capture(
                partial(denoise, model, self.state, _laid_out(buffer, plan), longest)
            )
            replay()
        self._graphs[key] = buffer, replay  # most recently used last
        if len(self._graphs) > _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Record a step while the GPU works on. `torch.cuda.graph` would wait, and empty the caches."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.state.tokens_SW.device), _no_collection():
            # A capture cannot create this thread's handle, and the bucket may first have run on another.
            torch.cuda.current_blas_handle()
            # Nor can it take memory that the allocator has cached for others, such as the learner.
            if torch.cuda.mem_get_info()[0] < _CAPTURE_BYTES:
                torch.cuda.empty_cache()
            with torch.cuda.stream(_capture_stream(self.state.tokens_SW.device)):
                # Graphs can share a pool in any order, since a step leaves its results in `state` alone.
                graph.capture_begin(self._pool and self._pool.pool(), capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        self._pool = self._pool or graph  # a pool lasts only as long as one of its graphs
        return graph.replay


def _laid_out(flat: Tensor, plan: Plan[Ints] | CanvasPlan[Ints]) -> Any:
    """A plan of the same kind and sizes, as views of `flat`."""
    kind: Any = type(plan)
    return kind(*flat.split_with_sizes([len(part) for part in plan]))


@cache
def _capture_stream(device: torch.device) -> Any:
    """One stream for all captures, since cuBLAS keeps a workspace for each that it has run on."""
    return torch.cuda.Stream(device)


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector may free a dead model's graphs, and freeing a graph during a capture ruins it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


_idle: WeakKeyDictionary[Policy, GraphRunner] = WeakKeyDictionary()


def runner_name(model: Policy, config: SamplingConfig) -> str:
    """How steps are run, for a run's summary: "cuda graphs" or "eager"."""
    return "cuda graphs" if config.cuda_graphs and model.static and _can_capture(model) else "eager"


def _can_capture(model: Policy) -> bool:
    """Only the block kernel, and flash attention with its 16-bit weights, keep their lengths on the GPU."""
    return model.device.type == "cuda" and attention_name(model) not in ("sdpa", "reference")


def attention_name(model: Policy) -> str:
    if model.block_size:
        return block_attention_backend(model.device)
    return attention_backend(model.device, model.dtype)


def borrow_runner(model: Policy, config: SamplingConfig, slots: int, width: int) -> Runner:
    """A runner with at least that much room: the one last returned, with its graphs, if it fits."""
    fixed = Fixed(config.block_tokens, config.threshold, config.remasking, config.editing_threshold)
    cached = config.cache is not None
    if runner_name(model, config) == "eager":
        return Runner(State.allocate(model, slots, width, fixed, cached))
    if model in _idle and _fits(_idle[model].state, model, fixed, cached, slots, width):
        return _idle.pop(model)
    release_graphs(model)
    with torch.inference_mode(False):  # the next rollout may run outside it, and writes to these buffers
        return GraphRunner(State.allocate(model, slots, -(-width // 64) * 64, fixed, cached))


def return_runner(model: Policy, runner: Runner) -> None:
    if isinstance(runner, GraphRunner):
        _idle[model] = runner


def release_graphs(model: Policy) -> None:
    """Free the graphs and the key-value cache that are kept for the model's next rollout."""
    _idle.pop(model, None)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the steps already queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def is_asynchronous(device: torch.device) -> bool:
    """Whether the device works through a queue of steps while the host goes on."""
    return device.type == "cuda"


def download(*tensors: Tensor) -> Callable[[], list[np.ndarray]]:
    """Queue copies to the host. The returned function gives them, and waits for nothing queued after them."""
    device = tensors[0].device
    queued = is_asynchronous(device)
    copies = [tensor.to("cpu", non_blocking=queued, copy=True) for tensor in tensors]
    # Only a copy into pinned memory is queued. Any other has ended by now.
    copied = torch.cuda.current_stream(device).record_event() if queued and copies[0].is_pinned() else None

    def fetch() -> list[np.ndarray]:
        if copied is not None:
            copied.synchronize()
        return [copy.numpy() for copy in copies]

    return fetch


def _fits(state: State, model: Policy, fixed: Fixed, cached: bool, slots: int, width: int) -> bool:
    return (
        state.fixed == fixed
        and (state.cache is not None and not model.block_size) == cached
        and state.tokens_SW.shape[0] > slots
        and state.tokens_SW.shape[1] >= width
        and state.tokens_SW.device == model.device
        and (state.cache is None or state.cache.dtype == model.dtype)
    )
