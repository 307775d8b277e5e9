"""Times each tile that tuning tries, inside a CUDA graph, to judge the defaults and the tuner's choice."""

import os
from functools import partial

import pytest
import torch

from benches.step_inputs import BLOCK, SEQUENCE, calls_at_once, graphed, layer_for, moe_arguments
from canvasanneal import ops
from canvasanneal.ops.backends import use_backend

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1", reason="needs a GPU"
)


def experts(layer, tokens, device, dtype):
    ops.moe(*moe_arguments(layer, tokens, device, dtype))


def experts_with_gradients(layer, tokens, device, dtype):
    x, gate_up, down, *routing = moe_arguments(layer, tokens, device, dtype)
    ops.moe(x, gate_up.requires_grad_(), down.requires_grad_(), *routing).backward(x)


def int8_experts(layer, tokens, device, dtype):
    x, gate_up, down, *routing = moe_arguments(layer, tokens, device, dtype)
    ops.int8_moe(x, ops.quantize(gate_up), ops.quantize(down), *routing)


def int8_projection(layer, tokens, device, dtype):
    x, weight = (
        torch.randn(rows, layer.hidden, device=device, dtype=dtype) for rows in (tokens, layer.hidden)
    )
    ops.int8_linear(x, ops.quantize(weight))


def decoding_attention(block, layer, tokens, device, dtype):
    """At full size, SDAR-4B's heads. Each block of queries sees the keys of its own sequence."""
    heads = layer.hidden // 64
    q = torch.randn(tokens, heads, 128, device=device, dtype=dtype)
    k, v = torch.randn(2, tokens // block * SEQUENCE, max(1, heads // 4), 128, device=device, dtype=dtype)
    starts = torch.arange(tokens, device=device, dtype=torch.int32) // block * SEQUENCE
    ops.block_attention(q, k, v, torch.stack([starts, starts + SEQUENCE], 1)[:, None])


PASSES = {
    "experts, 12 rows": (experts_with_gradients, 12 * SEQUENCE),
    "experts, 12 rows, dual cache": (experts, 12 * BLOCK),
    "experts, 96 rows, dual cache": (experts, 96 * BLOCK),
    "int8 experts, 12 rows": (int8_experts, 12 * SEQUENCE),
    "int8 experts, 12 rows, dual cache": (int8_experts, 12 * BLOCK),
    "int8 projection, 12 rows": (int8_projection, 12 * SEQUENCE),
    "int8 projection, 12 rows, dual cache": (int8_projection, 12 * BLOCK),
    "attention, 96 blocks of 4": (partial(decoding_attention, 4), 96 * 4),
    "attention, 96 blocks of 32": (partial(decoding_attention, 32), 96 * 32),
}


@pytest.mark.parametrize("case", PASSES)
def test_tiles(race, report, monkeypatch, device, effort, case):
    from triton.runtime import OutOfResources

    from canvasanneal.kernels import tuning

    choose, launches = tuning._choose, {}

    def watched(kernel, sizes, candidates, launch, *checks):
        chosen = choose(kernel, sizes, candidates, launch, *checks)
        launches[f"{kernel}; {sizes}"] = candidates, chosen, launch
        return chosen

    monkeypatch.setattr(tuning, "_choose", watched)
    run, tokens = PASSES[case]
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16  # the interpreter cannot multiply bf16
    with use_backend("triton"):
        run(layer_for(device, effort), BLOCK if effort == "smoke" else tokens, device, dtype)

    calls, rows = {}, {}
    for kind, (candidates, chosen, launch) in launches.items():
        for tile in candidates:
            label = (
                f"{tile.m}×{tile.n}×{tile.k}, {tile.warps} warps, {tile.stages} stages{', TMA' * tile.tma}"
            )
            notes = ["default"] * (tile == candidates[0]) + ["chosen"] * (tile == chosen)
            name = f"{kind}: {label}"
            rows[name] = {"Pass": case, "launch": kind, "tile": label, "µs": "", "note": ", ".join(notes)}
            try:
                calls[name] = graphed(partial(launch, tile), device)
            except OutOfResources:
                rows[name]["note"] = "does not fit"
    assert calls
    for name, seconds in race(calls, 1 if effort == "smoke" else 7).items():
        rows[name]["µs"] = f"{seconds / calls_at_once(device) * 1e6:.1f}"
    for row in rows.values():
        report("Tiles", row)
