"""What a forward pass costs a GPU besides its products and its weights: bytes moved, and kernel launches.

This is arithmetic on the model's modules. The tests hold it to benches/step_cost.py, which counts a step.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from canvasanneal.models.gemma import GemmaAttention, GemmaLayer
from canvasanneal.models.layers import DenseMlp, Experts, Linear, LowRank, SparseMlp
from canvasanneal.models.policy import Policy
from canvasanneal.models.transformer import Attention, Layer

_LAUNCHES_AROUND_LAYERS = 45  # to gather a step's tokens, draw and commit
_LAUNCHES_OF_A_REDRAW = 200  # more under uniform noise, most of them for the chunks of the vocabulary
_PASSES_OVER_LOGITS = 4  # there: written, read and rewritten as weights, and read for the embeddings' mean


class Traffic(NamedTuple):
    launches: int
    """The kernel launches in a step of the sampler."""
    token_bytes: int
    """The activations that a token writes and reads, in all layers."""
    key_bytes: int
    """The keys and values that attention reads for a position of a row, in all layers."""


def traffic(skeleton: Policy) -> Traffic:
    kernels = [values for module in skeleton.modules() for values in _kernels(module, skeleton.hidden_size)]
    attention = (part for part in skeleton.modules() if isinstance(part, Attention | GemmaAttention))
    keys = sum(2 * part.heads[1] * part.head_dim for part in attention)
    size = skeleton.dtype.itemsize
    launches, values = _LAUNCHES_AROUND_LAYERS + len(kernels), sum(kernels)
    if not skeleton.has_mask:
        launches, values = (
            launches + _LAUNCHES_OF_A_REDRAW,
            values + _PASSES_OVER_LOGITS * skeleton.vocab_size,
        )
    return Traffic(launches, values * size, keys * size)


def _kernels(module: nn.Module, hidden: int) -> Iterator[int]:
    """The values that a token reads and writes in each kernel which the module itself launches."""
    if isinstance(module, Layer):
        yield from [4 * hidden] * 2  # a norm also carries the residual stream
    elif isinstance(module, GemmaLayer):
        yield from (
            0,
            6 * hidden,
            4 * hidden,
        )  # the router's scale, and the norms after attention and the MLPs
        yield from _expert_kernels(module.experts, module.top_k, hidden)
    elif isinstance(module, Attention | GemmaAttention):
        query, key, *_ = (heads * module.head_dim for heads in module.heads)
        yield 2 * (query + key)  # RoPE
        yield 2 * query
    elif isinstance(module, nn.Linear):
        yield module.in_features + module.out_features
    elif isinstance(module, Linear):
        outputs, inputs = module.shape
        yield inputs + outputs
        if module.lora is not None:
            yield inputs + len(module.lora.a)
            yield len(module.lora.a) + 2 * outputs  # the main product reads it back
    elif isinstance(module, DenseMlp):
        yield 3 * module.down_proj.shape[1]  # SwiGLU
    elif isinstance(module, SparseMlp):
        yield from _expert_kernels(module.experts, module.top_k, hidden)


def _expert_kernels(experts: Experts, slots: int, hidden: int) -> Iterator[int]:
    width = experts.products["down_proj"][0][2]
    yield from (hidden, 0, 0, 0)  # the router's product, its choice, and the sort's two halves
    yield hidden + slots * width
    yield slots * (width + 2 * hidden)  # the next norm reads each slot's output
    for update in experts.modules():
        if isinstance(update, LowRank):
            _, lows, inputs = update.a.shape
            yield inputs * (1 if update.parts else slots) + 2 * slots * lows
