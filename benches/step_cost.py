"""Counts the kernel launches and the bytes of a denoising step on a GPU, without one.

    python -m benches.step_cost

The sampler's own step runs on meta tensors through the Triton launchers, whose kernels are only listed.
A launch is taken to move each of its tensors once, and of a table or a cache only the rows that it uses.
So the bytes are those of perfect reuse within a kernel, and of none between kernels.
"""

from collections import Counter
from dataclasses import dataclass, field
from importlib import import_module
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from benches.block_models import gemma_config, llada2_config, sdar_config
from benches.rollout_model import empty_policy, llada_moe_config
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.lora import init_adapter
from canvasanneal.models.quantization import quantize_policy
from canvasanneal.ops import sampling
from canvasanneal.ops.backends import use_backend
from canvasanneal.sampling.step import Fixed, Longest, Plan, State, denoise
from canvasanneal.sampling.uniform.step import CanvasPlan

linear_draw = import_module("canvasanneal.ops.linear_draw")  # `ops.linear_draw` is its function

_LOOKUPS = "embedding", "index_select", "take"
_ALLOCATIONS = "empty", "new_empty", "empty_like", "_unsafe_view"


class Step(NamedTuple):
    """Lengths are those of one row. The defaults are an exact step halfway through a block of the paper's."""

    rows: int = 96
    tokens: int = 456
    keys: int = 456
    block: int = 32


@dataclass
class Cost:
    """By the name of the kernel, or of torch's op."""

    launches: Counter = field(default_factory=Counter)
    bytes: Counter = field(default_factory=Counter)


class _Counting(TorchDispatchMode):
    def __init__(self, cache, step):
        super().__init__()
        self.cost, self.step = Cost(), step
        self.cache = None if cache is None else cache.untyped_storage()

    def add(self, name, values):
        tensors = {id(x): x for x in tree_leaves(values) if torch.is_tensor(x)}.values()
        cells = self.step.rows * (self.step.keys if "attention" in name else self.step.tokens)
        self.cost.launches[name] += 1
        self.cost.bytes[name] += sum(
            x.nbytes // len(x) * cells if x.untyped_storage() is self.cache else x.nbytes for x in tensors
        )

    def launcher(self, kernel):
        return lambda *args, **_: self.add(kernel.fn.__name__.strip("_").removesuffix("_kernel"), args)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "canvasanneal" and name != "attention":  # which is one launch of flash attention
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        with self:
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = op(*args, **kwargs)
        if name in _LOOKUPS:
            self.add(name, (result, torch.empty_like(result)))
        elif name == "addmm_":  # which reads its output too
            self.add(name, (args, torch.empty_like(result)))
        elif not op.is_view and name not in _ALLOCATIONS:
            self.add(name, (args, result))
        return result


def count_step(model, step):
    """The cost of one step of a model on the meta device, with a KV cache if it has more keys than tokens."""
    state = State.allocate(
        model, step.rows, step.keys, Fixed(step.block, None, "low_confidence"), step.tokens < step.keys
    )
    tokens, slots, plan_type = step.rows * step.tokens, step.rows + 1, Plan if model.has_mask else CanvasPlan
    reads = step.rows * step.block // (2 if model.has_mask else 1)
    sizes = {"T": tokens, "R": reads, "N": reads, "S": slots, "bounds": slots}
    lengths = {name: sizes[name.rpartition("_")[2]] for name in plan_type._fields}
    if model.block_size:
        lengths["key_bounds"] = 4 * tokens
    plan = plan_type(*(torch.empty(length, dtype=torch.int64, device="meta") for length in lengths.values()))
    counting, gpu_chunk = _Counting(state.cache, step), sampling.default_chunk_bytes(torch.device("cuda"))
    with (
        use_backend("triton"),
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: counting.launcher(kernel)),
        mock.patch.object(sampling, "default_chunk_bytes", return_value=gpu_chunk),
        mock.patch.object(linear_draw, "_CPU_CHUNK", linear_draw._GPU_CHUNK),
        mock.patch.object(linear_draw, "check_temperatures"),  # meta tensors have no values
        counting,
    ):
        denoise(model, state, plan, Longest(step.tokens, step.block, step.keys))
    return counting.cost


def meta_model(config, targets="attention", int8=False):
    """In bf16, with the default LoRA on `targets`, or with none."""
    model = empty_policy(config, "meta")
    if targets:
        init_adapter(model, LoraConfig(targets=targets), seed=0)
    return quantize_policy(model) if int8 else model


DUAL, SDAR, LLADA2 = Step(tokens=32), Step(tokens=4, keys=328, block=4), Step(tokens=32, keys=328)
CANVAS = Step(tokens=256, keys=456, block=256)
CASES = {
    "LLaDA-MoE, exact": (llada_moe_config(), {}, Step()),
    "LLaDA-MoE, exact, int8": (llada_moe_config(), {"int8": True}, Step()),
    "LLaDA-MoE, exact, expert LoRA": (llada_moe_config(), {"targets": "all"}, Step()),
    "LLaDA-MoE, dual cache": (llada_moe_config(), {}, DUAL),
    "SDAR-4B": (sdar_config(), {}, SDAR),
    "SDAR-4B, int8": (sdar_config(), {"int8": True}, SDAR),
    "LLaDA2-mini": (llada2_config(), {}, LLADA2),
    "DiffusionGemma": (gemma_config(), {"targets": "dense"}, CANVAS),
    "DiffusionGemma, int8": (gemma_config(), {"targets": "dense", "int8": True}, CANVAS),
}


def count_case(name):
    config, options, step = CASES[name]
    return count_step(meta_model(config, **options), step)


def main():
    print("| Step of 96 rows | Launches | GB moved |\n|---|---:|---:|")
    for name in CASES:
        cost = count_case(name)
        print(f"| {name} | {cost.launches.total()} | {cost.bytes.total() / 1e9:.0f} |")


if __name__ == "__main__":
    main()
