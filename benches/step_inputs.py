"""Shapes, inputs and repetition for the benchmarks of the step ops."""

import gc
import time
from typing import NamedTuple

import torch

from canvasanneal import ops

SEQUENCE, BLOCK = 200 + 256, 32


class Layer(NamedTuple):
    hidden: int
    width: int
    experts: int = 64
    top_k: int = 8

    def flops(self, tokens):
        """Of the experts' three products."""
        return 6 * tokens * self.top_k * self.hidden * self.width


def layer_for(device, effort):
    """LLaDA-MoE's on a GPU; a quarter as wide on a CPU."""
    if effort == "smoke":
        return Layer(64, 32, experts=4, top_k=2)
    return Layer(2048, 1024) if device.type == "cuda" else Layer(512, 256)


def moe_arguments(layer, tokens, device, dtype=torch.bfloat16):
    """Random values, routed about evenly."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    gate_up = normal(layer.experts, 2 * layer.width, layer.hidden).mul_(layer.hidden**-0.5)
    down = normal(layer.experts, layer.hidden, layer.width).mul_(layer.width**-0.5)
    return normal(tokens, layer.hidden), gate_up, down, *ops.route(normal(tokens, layer.experts), layer.top_k)


def calls_at_once(device):
    """A GPU is timed over calls in a row, so that launching one overlaps running the last."""
    return 10 if device.type == "cuda" else 1


def repeated(function, device):
    def run():
        for _ in range(calls_at_once(device)):
            function()

    return run


def graphed(function, device):
    """`repeated`, and on a GPU replayed from a CUDA graph, as a rollout is."""
    if device.type != "cuda":
        return repeated(function, device)
    function()
    gc.collect()  # freeing an earlier test's graph would ruin the capture, and take away cuBLAS's workspace
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        repeated(function, device)()
    return graph.replay


def assert_near(got, expected):
    assert (got.float() - expected.float()).norm() < 2 * torch.finfo(got.dtype).eps * expected.float().norm()


def seconds_of(function, device):
    synchronize = getattr(torch, device.type).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start
