"""Each op of a denoising step, on every back end, against its float64 oracle."""

import random

import pytest
import torch

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.ops.backends import use_backend
from canvasanneal.ops.native import products
from tests.kernels.sanitizer import DEVICE, poisoned_memory, sanitized_launches
from tests.ops import oracles
from tests.ops.inputs import Inputs
from tests.ops.oracles import assert_matches
from tests.ops.vocabulary import for_tiles

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["reference", "native", "triton"])
def make(request):
    with use_backend(request.param), poisoned_memory(), sanitized_launches():
        yield Inputs(DEVICE if request.param == "triton" else "cpu")


@pytest.fixture(params=DTYPES, ids=str)
def typed(make, request):
    make.dtype = request.param
    return make


@pytest.mark.parametrize(("tokens", "hidden"), [for_tiles(1, 1), (7, 100), for_tiles(19, 2048), (0, 8)])
def test_norms(typed, tokens, hidden):
    x, residual = typed.normal(tokens, 2 * hidden).chunk(2, 1)
    weight = typed.normal(hidden)
    assert_matches(ops.rms_norm, oracles.rms_norm, x, weight, 0.5)
    assert_matches(ops.add_rms_norm, oracles.add_rms_norm, x, residual, weight, 0.5)
    assert_matches(ops.add_rms_norm, oracles.add_rms_norm, x, None, weight.detach(), 0.5)


def test_a_single_row_is_normalised(make):
    assert_matches(ops.rms_norm, oracles.rms_norm, make.normal(24), make.normal(24), 0.5)


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("expert", [-1, 3, 2**31 - 1])
def test_an_expert_that_does_not_exist_is_refused(backend, expert):
    make, experts = Inputs("cpu"), torch.tensor([[0, expert]])
    with use_backend(backend):
        with pytest.raises(InputError, match=r"experts_TS must lie in \[0, 3\)"):
            ops.moe(*make.moe(experts, 3, 8, 4))
        with pytest.raises(InputError, match=r"experts_TS must lie in \[0, 3\)"):
            ops.grouped_linear(make.normal(1, 8), make.normal(3, 4, 8), experts)


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "outputs", "rank"), [for_tiles(1, 1, 1), (0, 5, 2), (53, 70, 33), for_tiles(200, 33, 8)]
)
def test_linear_with_an_update(backend, dtype, tokens, outputs, rank):
    make = Inputs("cpu", dtype)
    base = make.normal(tokens, 40), make.normal(outputs, 40), make.normal(outputs)
    factors = make.normal(tokens, 2 * rank)[:, :rank], make.normal(outputs, rank)
    with use_backend(backend):
        assert_matches(
            lambda x, weight, bias, low, b: ops.linear(x, weight, bias, ops.Update(low, b, 1.7)),
            lambda x, weight, bias, low, b: oracles.linear(x, weight, bias) + 1.7 * low @ b.T,
            *base,
            *factors,
        )
        if backend == "native" and not products.torch_multiplies(dtype):
            apart = torch.add(ops.linear(*base), ops.linear(*factors), alpha=0.5)
            assert torch.equal(ops.linear(*base, ops.Update(*factors, 0.5)), apart)


@pytest.mark.parametrize("normed", [True, False])
@pytest.mark.parametrize(("tokens", "heads", "width"), [(5, 3, 12), for_tiles(3, 28, 128), (0, 2, 8)])
def test_qk_norm_rope(typed, tokens, heads, width, normed):
    assert_matches(ops.qk_norm_rope, oracles.qk_norm_rope, *typed.rope(tokens, heads, width, normed))


@pytest.mark.parametrize("normed", [True, False])
@pytest.mark.parametrize(
    ("tokens", "heads", "width", "pairs"), [(5, 3, 13, 3), for_tiles(3, 20, 128, 32), for_tiles(2, 1, 40, 19)]
)
def test_partial_rope(typed, tokens, heads, width, pairs, normed):
    assert_matches(ops.qk_norm_rope, oracles.qk_norm_rope, *typed.rope(tokens, heads, width, normed, pairs))


@pytest.mark.parametrize(("tokens", "width"), [for_tiles(3, 5), (4, 1025), (0, 4)])
def test_swiglu(typed, tokens, width):
    assert_matches(ops.swiglu, oracles.swiglu, *typed.normal(tokens, 2 * width, scale=3).chunk(2, 1))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [for_tiles(37, 64, 8), for_tiles(9, 5, 5), (70, 6, 3), (0, 4, 2)]
)
def test_route(typed, tokens, experts, top_k, renormalize):
    assert_matches(ops.route, oracles.route, typed.normal(tokens, experts), top_k, renormalize)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [for_tiles((19, 256, 8, 8, 4)), (70, 15, 6, 5, 2), for_tiles((9, 7, 3, 1, 1)), (0, 4, 2, 2, 1)],
    ids=str,
)
def test_group_route(typed, sizes, renormalize):
    assert_matches(ops.group_route, oracles.group_route, *typed.group_route(*sizes, renormalize))


def test_group_route_takes_the_lower_of_equals_and_names_real_experts_whatever_the_logits(make):
    inf, nan = float("inf"), float("nan")
    rows = [[0.0] * 6, [9, -9, 0, 1, 1, 0], [-inf] * 6, [0, 0, -inf, 0, inf, 0], [0, 0, 1, 1, 0, nan]]
    bias = torch.zeros(6, device=make.device)
    weights, experts = ops.group_route(torch.tensor(rows, device=make.device), bias, 3, 3, 2)
    assert experts.tolist() == [[0, 1, 2], [3, 4, 2], [0, 1, 2], [4, 0, 1], [5, 2, 3]]
    assert weights[2:4].tolist() == [[0, 0, 0], [0.5, 0.25, 0.25]]
    assert weights.isnan().any(1).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("shared_input", [True, False])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(21, 40, 4), for_tiles(9, 4, 150), (0, 8, 8)])
def test_grouped_linear(typed, tokens, inputs, outputs, shared_input):
    x = typed.normal(tokens, inputs) if shared_input else typed.normal(tokens, 2, inputs)
    weight, experts = typed.normal(3, outputs, inputs), typed.experts(tokens, 2, 3)
    assert_matches(ops.grouped_linear, oracles.grouped_linear, x, weight, experts)


@pytest.mark.parametrize(
    ("tokens", "slots", "experts", "hidden", "width"),
    [for_tiles(1, 1, 1, 8, 4), (23, 3, 5, 136, 72), for_tiles(40, 2, 3, 128, 64), (0, 2, 3, 16, 8)],
)
def test_moe(typed, tokens, slots, experts, hidden, width):
    args = typed.moe(typed.experts(tokens, slots, experts), experts, hidden, width)
    assert_matches(ops.moe, oracles.moe, *args)
    assert_matches(ops.moe, oracles.moe, *(x.detach() for x in args))


@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (6, 2)])
def test_attention(typed, heads, key_heads):
    queries, keys = [5, 0, 2, 0, 70, 1, 5], [5, 4, 5, 0, 70, 33, 5]
    assert_matches(ops.attention, oracles.attention, *typed.attention(queries, keys, heads, key_heads, 16))


@pytest.mark.parametrize("biased", [True, False])
def test_linear(typed, biased):
    bias = typed.normal(19) if biased else None
    assert_matches(ops.linear, oracles.linear, typed.normal(7, 40), typed.normal(19, 40), bias)
    for frozen in range(2):
        x, weight = typed.normal(7, 40, grad=frozen != 0), typed.normal(19, 40, grad=frozen != 1)
        assert_matches(ops.linear, oracles.linear, x, weight, bias)


def test_route_breaks_ties_towards_the_lower_expert(make):
    logits = torch.tensor(
        [[1, 2, 2, 0, 2], [-0.0, 0, -0.0, 0, 0], [-torch.inf] * 4 + [3]], device=make.device
    )
    weights, experts = ops.route(logits, 3)
    assert experts.tolist() == [[1, 2, 4], [0, 1, 2], [4, 0, 1]]
    assert weights[2].tolist() == [1, 0, 0]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_diverged_token_is_routed_to_real_experts_and_harms_no_other(make):
    x, gate_up, down, _, _ = make.moe(make.experts(9, 2, 5), 5, 16, 8, train=False)
    x = x.detach()
    clean = ops.moe(x, gate_up, down, *ops.route(x[:, :5], 2))
    x[3], x[4, 1] = torch.nan, torch.inf
    weights, experts = ops.route(x[:, :5], 2)
    assert experts.min() >= 0 and experts.max() < 5 and (experts[:, 0] != experts[:, 1]).all()
    y, healthy = ops.moe(x, gate_up, down, weights, experts), [0, 1, 2, 5, 6, 7, 8]
    assert weights[3:5].isnan().all() and y[3:5].isnan().all()
    torch.testing.assert_close(y[healthy], clean[healthy])


@pytest.mark.parametrize("train", [True, False])
def test_moe_with_one_expert_taking_every_slot(make, train):
    experts = torch.full((70, 2), 2, device=make.device)
    assert_matches(ops.moe, oracles.moe, *make.moe(experts, 4, 16, 8, train))


def test_every_argument_may_be_a_transposed_view(make):
    def transposed(x):
        flipped = torch.is_tensor(x) and x.ndim > 1
        return x.transpose(0, -1).contiguous().transpose(0, -1) if flipped else x

    for name, args in make.of_every_op().items():
        assert_matches(getattr(ops, name), getattr(oracles, name), *map(transposed, args))


def test_an_expanded_upstream_gradient_is_read_correctly(make):
    for name, args in make.of_every_op().items():
        y = getattr(ops, name)(*args)
        y = y[0] if isinstance(y, tuple) else y
        (expanded,) = torch.autograd.grad(y.sum(), args[0], retain_graph=True)
        (dense,) = torch.autograd.grad(y, args[0], torch.ones_like(y))
        torch.testing.assert_close(expanded, dense)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(make, seed):
    size = random.Random(seed).randint
    tokens, experts, heads = size(1, 40), size(1, 9), size(1, 3)
    routing = make.experts(tokens, size(1, experts), experts)
    assert_matches(ops.moe, oracles.moe, *make.moe(routing, experts, size(1, 70), size(1, 40)))
    assert_matches(ops.qk_norm_rope, oracles.qk_norm_rope, *make.rope(tokens, heads, 2 * size(2, 40)))
    keys = [size(2, 6) for _ in range(size(1, 12))]
    args = make.attention(
        [1] + [size(0, 6) for _ in keys], [3, *keys], heads * size(1, 3), heads, size(2, 20)
    )
    assert_matches(ops.attention, oracles.attention, *args)
