"""Block attention against PyTorch's attention under a dense mask and on a padded batch."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benches.block_layouts import sampler_step, training_pass
from benches.step_inputs import assert_near, calls_at_once, repeated
from canvasanneal import ops

ROUNDS = {"full": 25, "quick": 5, "smoke": 1}


def visible(spans, keys):
    key = torch.arange(keys, device=spans.device)
    return ((spans[..., :1] <= key) & (key < spans[..., 1:])).any(1)


def heads_for(spans, keys, heads, key_heads, width):
    dtype = torch.bfloat16 if spans.is_cuda else torch.float32
    shapes = (len(spans), heads, width), (keys, key_heads, width), (keys, key_heads, width)
    return [torch.randn(shape, device=spans.device, dtype=dtype) for shape in shapes]


def masked(q, k, v, mask):
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)


def padded(q, k, v, mask, block):
    """At its best: each row has its own copy of the prompt, no row needs padding, and heads are folded."""
    own = mask[::block].nonzero()[:, 1].view(len(q) // block, -1)
    k, v = (x[own].transpose(1, 2).contiguous() for x in (k, v))
    rows = q.view(len(own), block, k.shape[1], -1, q.shape[2]).transpose(1, 2)
    folded = rows.flatten(2, 3)
    return lambda: (
        scaled_dot_product_attention(folded, k, v).view(rows.shape).transpose(1, 2).reshape(q.shape)
    )


@pytest.fixture
def time_attention(race, report, device, effort):
    def run(case, contenders):
        for function in contenders.values():
            assert_near(function().bfloat16(), contenders["ops.block_attention"]())
        seconds = race({name: repeated(f, device) for name, f in contenders.items()}, ROUNDS[effort])
        row = {f"{name} ms": f"{taken / calls_at_once(device) * 1e3:.2f}" for name, taken in seconds.items()}
        report("Block attention", {"Pass": case, **row})

    return run


@pytest.mark.parametrize("block", [4, 8, 32])
@torch.no_grad()
def test_sampler_step(time_attention, device, effort, block):
    rows, heads, key_heads = (128, 32, 8) if device.type == "cuda" else (24, 8, 2)
    rows = 2 if effort == "smoke" else rows
    spans, keys = sampler_step(rows, block, prompt=200, filled=128, room=256)
    spans = spans.to(device)
    inputs, mask = heads_for(spans, keys, heads, key_heads, 128), visible(spans, keys)
    contenders = {
        "ops.block_attention": partial(ops.block_attention, *inputs, spans),
        "SDPA, dense mask": partial(masked, *inputs, mask),
        "SDPA, a cache a row": padded(*inputs, mask, block),
    }
    time_attention(f"step, {rows} rows of {block}", contenders)


def test_training_pass(time_attention, device, effort):
    sizes, heads = (
        ((16, 4, 200, 256), (32, 8, 128)) if device.type == "cuda" else ((15, 4, 40, 32), (9, 3, 64))
    )
    spans, keys = training_pass(*((2, 4, 8, 8) if effort == "smoke" else sizes))
    spans = spans.to(device)
    inputs = [x.requires_grad_() for x in heads_for(spans, keys, *heads)]

    def differentiate(attend, layout):
        return torch.autograd.grad(attend(*inputs, layout), inputs, inputs[0].detach())[1]

    contenders = {
        "ops.block_attention": partial(differentiate, ops.block_attention, spans),
        "SDPA, dense mask": partial(differentiate, masked, visible(spans, keys)),
    }
    time_attention(f"forward and backward, {keys} tokens", contenders)
