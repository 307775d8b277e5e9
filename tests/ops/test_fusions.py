"""The ops that do the work of several, on every back end, against float64 oracles of the separate steps."""

from functools import partial

import pytest
import torch

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.ops.adapted_moe import Adapted, adapted_moe_before_norm
from canvasanneal.ops.backends import use_backend
from canvasanneal.ops.linear import fp32_linear
from canvasanneal.ops.moe import Slots
from canvasanneal.ops.rope import rope_into_cache
from tests.kernels.sanitizer import DEVICE, INTERPRETED, poisoned_memory, sanitized_launches
from tests.ops import oracles
from tests.ops.inputs import Inputs
from tests.ops.oracles import assert_matches
from tests.ops.test_int8 import rounded_product

SCALE = 0.7


@pytest.fixture(params=["reference", "native", "triton"])
def make(request):
    """In half precision. Triton's interpreter truncates to bf16, where a GPU rounds."""
    on_triton = request.param == "triton"
    with use_backend(request.param), poisoned_memory(), sanitized_launches():
        yield Inputs(
            DEVICE if on_triton else "cpu", torch.float16 if on_triton and INTERPRETED else torch.bfloat16
        )


def update(low, b, widths):
    pairs = zip(low.chunk(len(widths), -1), b.split(widths), strict=True)
    return SCALE * torch.cat([own @ rows.T for own, rows in pairs], -1)


@pytest.mark.parametrize(
    ("tokens", "widths", "rank", "fp32"),
    [
        (131, [150, 9, 100], 33, False),
        (5, [128, 128], 3, True),
        (0, [2, 3], 2, False),
        (3, [1], 1, False),
        (5, [256, 128, 128], 40, False),
    ],
)
def test_each_part_of_a_product_takes_its_own_update(make, tokens, widths, rank, fp32):
    make.dtype, outputs = torch.float32 if fp32 else make.dtype, sum(widths)
    x, weight, bias = make.normal(tokens, 64), make.normal(outputs, 64, scale=0.3), make.normal(outputs)
    factors = make.normal(tokens, len(widths) * rank), make.normal(outputs, rank)
    assert_matches(
        lambda x, weight, bias, low, b: ops.linear(x, weight, bias, ops.Update(low, b, SCALE, widths)),
        lambda x, weight, bias, low, b: oracles.linear(x, weight, bias) + update(low, b, widths),
        *(x, weight, bias, *factors),
    )
    int8 = ops.quantize(weight)
    assert_matches(
        lambda x, low, b: ops.int8_linear(x, int8, None, ops.Update(low, b, SCALE, widths)),
        lambda x, low, b: rounded_product(x, int8, make.dtype) + update(low, b, widths),
        *(x, *factors),
    )


def test_an_update_of_scale_zero_changes_nothing(make):
    x, weight = make.normal(3, 64), ops.quantize(make.normal(5, 64))
    idle = ops.Update(make.normal(3, 2), make.normal(5, 2), 0)
    assert torch.equal(ops.int8_linear(x, weight, None, idle), ops.int8_linear(x, weight))


@pytest.mark.parametrize(
    ("widths", "message"),
    [
        ([3, 4], "parts of 8 outputs"),
        ([2] * 4, "up to 3 parts"),
        ([8, 0], "parts of"),
        ([4, 4], "needs 4 columns"),
    ],
)
def test_parts_that_do_not_fit_are_refused(widths, message):
    with pytest.raises(InputError, match=message):
        ops.linear(
            torch.ones(3, 5),
            torch.ones(8, 5),
            None,
            ops.Update(torch.ones(3, 2), torch.ones(8, 2), 1, widths),
        )


def adapted_layer(make, tokens, hidden, width, rank, adapted, trains_base=False):
    """x, gate_up, down, routing weights, experts, and the four factors. The last expert gets no token."""
    factors = [
        make.normal(4, rows, columns, scale=columns**-0.5) if name in adapted else None
        for name, parts, inputs, outputs in (("gate_up", 2, hidden, 2 * width), ("down", 1, width, hidden))
        for rows, columns in ((parts * rank, inputs), (outputs, rank))
    ]
    return *make.moe(make.experts(tokens, 2, 3), 4, hidden, width, trains_base), *factors


def adapted_moe(x, gate_up, down, weights, experts, *factors):
    layer = Adapted(gate_up, *factors[:2]), Adapted(down, *factors[2:])
    y = adapted_moe_before_norm(x, *layer, SCALE, weights, experts)
    return (y.y_TSD * weights[..., None]).sum(1).to(x.dtype) if isinstance(y, Slots) else y


def merged(weight, a, b):
    if a is None:
        return weight
    parts = a.shape[1] // b.shape[2]
    return weight + SCALE * torch.cat(list(map(torch.bmm, b.chunk(parts, 1), a.chunk(parts, 1))), 1)


def merged_moe(x, gate_up, down, weights, experts, *factors):
    return oracles.moe(x, merged(gate_up, *factors[:2]), merged(down, *factors[2:]), weights, experts)


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "rank", "adapted"),
    [
        (140, 40, 70, 33, "gate_up down"),
        (3, 24, 8, 2, "gate_up"),
        (3, 24, 8, 2, "down"),
        (0, 8, 8, 1, "gate_up down"),
    ],
)
def test_adapted_experts_are_the_experts_with_their_updates_merged(
    make, tokens, hidden, width, rank, adapted
):
    make.dtype = make.dtype if tokens > 3 else torch.float32
    layer = adapted_layer(make, tokens, hidden, width, rank, adapted.split(), trains_base=tokens <= 3)
    assert_matches(adapted_moe, merged_moe, *layer)
    with torch.no_grad():
        assert_matches(adapted_moe, merged_moe, *(x if x is None else x.detach() for x in layer))


def test_adapted_int8_experts_round_the_inputs_of_their_weights_and_not_of_their_updates(make):
    make.dtype = torch.float32  # in which no value is tipped to another level than the oracle's
    x, gate_up, down, *rest = adapted_layer(make, 9, 72, 40, 5, ["gate_up", "down"])
    gate_up, down = ops.quantize(gate_up), ops.quantize(down)

    def oracle(x, weights, experts, *factors):
        def product(x, weight, a, b):
            by_expert = partial(oracles.grouped_linear, experts=experts)
            change = merged(0, a, b)
            return rounded_product(x, weight, torch.float32, by_expert) + by_expert(x, change)

        active = oracles.swiglu(*product(x, gate_up, *factors[:2]).chunk(2, -1))
        return (product(active, down, *factors[2:]) * weights[..., None]).sum(1)

    def op(x, weights, *others):
        return adapted_moe(x, gate_up, down, weights, *others)

    # The routing weights' gradient also passes straight through the rounding, and so is not the oracle's.
    assert_matches(op, oracle, x, rest[0].detach(), *rest[1:])


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(67, 100, 70), (1, 1, 1), (0, 8, 4)])
def test_a_routers_product_keeps_its_fp32_sums(make, tokens, inputs, outputs):
    x, weight = make.normal(tokens, inputs), make.normal(outputs, inputs)
    exact = x.detach().cpu().double() @ weight.detach().cpu().double().T
    torch.testing.assert_close(fp32_linear(x, weight).cpu(), exact.float(), rtol=1e-5, atol=1e-5)
    assert_matches(fp32_linear, lambda x, weight: x @ weight.T, x, weight)


@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "width", "pairs", "normed"),
    [(7, 6, 2, 128, 64, True), (5, 3, 3, 13, 3, True), (9, 2, 1, 24, 12, False), (0, 2, 1, 8, 4, True)],
)
def test_rope_writes_its_cells_of_the_cache_and_no_others(
    make, tokens, heads, key_heads, width, pairs, normed
):
    with torch.no_grad():
        _, q_weight, *angles = make.rope(tokens, 1, width, normed, pairs)
        qkv, k_weight = (
            make.normal(tokens, heads + 2 * key_heads, width),
            make.normal(width) if normed else None,
        )
        cache = make.normal(2, 11, key_heads, width, grad=False)
        cells, expected = torch.randperm(11, generator=make.generator)[:tokens].to(make.device), cache.clone()
        q, k, v = qkv.split([heads, key_heads, key_heads], 1)
        expected[0, cells], expected[1, cells] = ops.qk_norm_rope(k, k_weight, *angles), v
        found = rope_into_cache(qkv, q_weight, k_weight, *angles, cells, *cache)
        assert torch.equal(found, ops.qk_norm_rope(q, q_weight, *angles)) and torch.equal(cache, expected)


@pytest.mark.parametrize("cell", [-1, 3])
def test_a_cell_outside_the_cache_is_never_written(make, cell):
    qkv, _, *angles = make.rope(1, 3, 8, normed=False)
    memory = torch.zeros(2, 5, 1, 8, dtype=make.dtype, device=make.device)
    try:
        rope_into_cache(
            qkv.detach(), None, None, *angles, torch.tensor([cell], device=make.device), *memory[:, 1:4]
        )
    except InputError as error:  # a GPU does not wait to find out
        assert "cells_T must lie in [0, 3)" in str(error)
    assert not memory.any()
