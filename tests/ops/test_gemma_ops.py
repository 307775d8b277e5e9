"""What DiffusionGemma's layer adds to the ops, on every back end, against float64 oracles."""

from functools import partial

import pytest
import torch

from canvasanneal import ops
from canvasanneal.ops.adapted_moe import Adapted, adapted_moe_before_norm
from canvasanneal.ops.moe import Slots
from canvasanneal.ops.rope import rope_into_cache
from canvasanneal.ops.sandwich import Branches, sandwich_norm
from tests.ops import oracles
from tests.ops.oracles import assert_matches
from tests.ops.test_fusions import SCALE, adapted_layer, make, merged

__all__ = ["make"]
EPS = 1e-2


def assert_matches_in_both_modes(op, oracle, *args):
    assert_matches(op, oracle, *args)
    with torch.no_grad():
        assert_matches(op, oracle, *(x.detach() if torch.is_tensor(x) else x for x in args))


def test_the_gelu_gate(make):
    make.dtype = torch.float32
    assert_matches(partial(ops.swiglu, gelu=True), oracles.geglu, *make.normal(3, 74, scale=3).chunk(2, 1))
    far = torch.tensor([[-1e30, -40.0, 40.0, 1e30]], device=make.device)
    assert ops.swiglu(far, torch.ones_like(far), gelu=True).equal(far.clamp(min=0))


def test_gelu_experts_with_and_without_an_adapter(make):
    def adapted(x, gate_up, down, weights, experts, *factors):
        layer = Adapted(gate_up, *factors[:2]), Adapted(down, *factors[2:])
        y = adapted_moe_before_norm(x, *layer, SCALE, weights, experts, gelu=True)
        return (y.y_TSD * weights[..., None]).sum(1) if isinstance(y, Slots) else y

    def plain(x, gate_up, down, weights, experts, *factors):
        layer = merged(gate_up, *factors[:2]), merged(down, *factors[2:])
        return oracles.moe(x, *layer, weights, experts, oracles.geglu)

    make.dtype = torch.float32
    layer = adapted_layer(make, 3, 24, 10, 2, ["gate_up", "down"], trains_base=True)
    assert_matches_in_both_modes(
        partial(ops.moe, gelu=True), partial(oracles.moe, gated=oracles.geglu), *layer[:5]
    )
    assert_matches_in_both_modes(adapted, plain, *layer)


def test_int8_gelu_experts_are_their_steps_one_after_another(make):
    make.dtype = torch.float32
    x, *matrices, weights, experts = make.moe(make.experts(3, 2, 3), 3, 64, 64)
    gate_up, down = map(ops.quantize, matrices)
    active = ops.swiglu(*ops.int8_grouped_linear(x, gate_up, experts).flatten(0, 1).chunk(2, 1), gelu=True)
    expected = (ops.int8_grouped_linear(active.view(3, 2, -1), down, experts) * weights[..., None]).sum(1)
    layers = (
        partial(ops.int8_moe, x, gate_up, down, weights, experts, gelu=True),
        partial(
            adapted_moe_before_norm, x, Adapted(gate_up), Adapted(down), 1.0, weights, experts, gelu=True
        ),
    )
    wanted = expected, torch.autograd.grad(expected.sum(), x)
    for layer in layers:
        torch.testing.assert_close((y := layer(), torch.autograd.grad(y.sum(), x)), wanted)
    with torch.no_grad():
        torch.testing.assert_close(layers[0](), expected)


@pytest.mark.parametrize("renormalize", [False, True])
def test_a_scale_for_each_expert(make, renormalize):
    def oracle(logits, scales):
        weights, experts = oracles.route(logits, 3, renormalize)
        return weights * scales[experts], experts

    inputs = make.normal(19, 6), make.normal(6)
    assert_matches(lambda logits, scales: ops.route(logits, 3, renormalize, scales), oracle, *inputs)


def sandwich(y, post, residual, gain, *readers):
    stream, outs, _ = sandwich_norm(y, post, residual, gain, readers, EPS)
    return stream, *outs


def plain_sandwich(y, post, residual, gain, *readers):
    stream = (residual + oracles.rms_norm(y, post, EPS)) * (1 if gain is None else gain[:, None])
    return stream, *(oracles.rms_norm(stream, weight, EPS) for weight in readers)


@pytest.mark.parametrize(
    ("tokens", "width", "readers", "trains", "fp32"),
    [(260, 13, 3, True, True), (3, 70, 2, True, False), (2, 2816, 1, False, True), (0, 8, 1, True, True)],
)
def test_the_norms_between_two_parts(make, tokens, width, readers, trains, fp32):
    make.dtype = torch.float32 if fp32 else make.dtype
    post, *weights = (make.normal(width, grad=trains) for _ in range(1 + readers))
    y, residual = make.normal(tokens, 2 * width).chunk(2, 1)
    gain = make.normal(tokens, dtype=torch.float32, grad=False) if readers < 3 else None
    assert_matches(sandwich, plain_sandwich, y, post, residual, gain, *weights)


def test_two_branches_are_normed_apart_and_rollouts_round_as_the_learner_does(make):
    def fused(y, y_weight, beside, beside_weight, *rest):
        return sandwich(Branches(y, y_weight, beside, beside_weight), *rest)

    def plain(y, y_weight, beside, beside_weight, *rest):
        return plain_sandwich(
            oracles.rms_norm(y, y_weight, EPS) + oracles.rms_norm(beside, beside_weight, EPS), *rest
        )

    shapes = (5, 70), (70,), (5, 70), (70,), (70,), (5, 70)
    inputs = (
        *(make.normal(*shape) for shape in shapes),
        make.normal(5, dtype=torch.float32, grad=False),
        make.normal(70),
    )
    assert_matches_in_both_modes(fused, plain, *inputs)
    y, *branches, post, residual, gain, reader = inputs
    halves = Slots(torch.stack([y, y], 1), torch.tensor([[0.25, 0.75]] * 5, device=make.device))
    with torch.no_grad():
        stream, outs, [quantized] = sandwich_norm(
            Branches(halves, *branches), post, residual, gain, [reader], EPS, 1
        )
    torch.testing.assert_close(
        (stream, *outs, *quantized), (*fused(*inputs), *ops.quantize(outs[0])), rtol=0, atol=0
    )


@pytest.mark.parametrize("values_from_keys", [False, True])
def test_normed_values_go_to_their_part_of_each_cell(make, values_from_keys):
    make.dtype = torch.float32
    _, weight, *angles = make.rope(3, 1, 12)
    qkv, cells = make.normal(3, 6 if values_from_keys else 8, 12), torch.tensor([4, 0, 2], device=make.device)
    cache = torch.zeros(2, 5, 3, 12, device=make.device)
    expected = cache.clone()
    with torch.no_grad():
        q = rope_into_cache(qkv, weight, 2 * weight, *angles, cells, *cache[:, :, :2], values_from_keys, True)
        expected[0, cells, :2] = oracles.qk_norm_rope(qkv[:, 4:6], 2 * weight, *angles)
        expected[1, cells, :2] = oracles.rms_norm(qkv[:, -2:], 1, angles[-1])
        torch.testing.assert_close((q, cache), (oracles.qk_norm_rope(qkv[:, :4], weight, *angles), expected))
