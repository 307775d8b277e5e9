"""The CPU kernels of a step, on every instruction set: against float64, and against their own bits."""

import random

import pytest
import torch

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.ops.backends import use_backend
from canvasanneal.ops.native import library, products, slots
from tests.ops import oracles
from tests.ops.oracles import assert_matches
from tests.ops.test_step_ops import DTYPES, Inputs

# Either side of a vector, a strip, a panel and a block.
SIZES = [1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 47, 48, 49, 64, 65, 130, 193]


@pytest.fixture(params=library.supported_isas())
def isa(request, monkeypatch):
    monkeypatch.setattr(products, "torch_multiplies", lambda dtype: False)
    with use_backend("native"), library.use_isa(request.param):
        yield


@pytest.fixture(params=DTYPES, ids=str)
def make(isa, request):
    return Inputs("cpu", request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def shapes(dimensions, count=8):
    rng = random.Random(dimensions)
    return [rng.choices(SIZES, k=dimensions) for _ in range(count)]


def scrambled(x):
    """The same values, with no stride of 1."""
    return torch.stack([x, x], -1)[..., 0] if torch.is_tensor(x) else x


def step_cases(make):
    """Each op with arguments large enough to be shared among threads."""
    experts = make.experts(300, 3, 5)
    return [
        (ops.linear, (make.normal(300, 72), make.normal(290, 72), make.normal(290))),
        (ops.moe, make.moe(experts, 5, 72, 40)),
        (ops.grouped_linear, (make.normal(300, 3, 24), make.normal(5, 40, 24), experts)),
        (ops.attention, make.attention([140, 0, 60], [140, 3, 270], 4, 2, 24)),
        (ops.add_rms_norm, (make.normal(600, 72), make.normal(600, 72), make.normal(72), 1e-5)),
        (ops.qk_norm_rope, make.rope(300, 5, 24)),
        (ops.swiglu, (make.normal(600, 72), make.normal(600, 72))),
        (ops.route, (make.normal(300, 40), 5)),
        (ops.group_route, make.group_route(300, 40, 5, 4, 2)),
    ]


def results(op, args):
    """The op's outputs with and without autograd, and its gradients."""
    with torch.no_grad():
        plain = op(*args)
    output = op(*args)
    output = output[0] if isinstance(output, tuple) else output
    inputs = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    return plain, output, torch.autograd.grad(output, inputs, output.detach())


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_linear(make):
    for tokens, inputs, outputs in [*shapes(3), (400, 200, 300), (0, 4, 4), (5, 9, 4200)]:
        x, weight = make.normal(tokens, inputs + 3)[:, 3:], make.normal(outputs, inputs)
        assert_matches(ops.linear, oracles.linear, x, weight, None)
        assert_matches(ops.linear, oracles.linear, x, make.normal(inputs, outputs).T, make.normal(outputs))


def test_experts(make):
    for tokens, hidden, width in shapes(3):
        experts = make.experts(tokens, 2, 3) * 2  # every other expert is empty
        assert_matches(ops.moe, oracles.moe, *make.moe(experts, 6, hidden, width))
        weight = make.normal(6, width, hidden)
        assert_matches(
            ops.grouped_linear, oracles.grouped_linear, make.normal(tokens, hidden), weight, experts
        )


def test_fused_experts_round_as_the_learners_do(make, monkeypatch):
    monkeypatch.setattr(slots, "_MAX_ROW_BYTES", 20_000)
    for tokens, hidden, width in [*shapes(3), (500, 16, 8)]:
        fused, saving, _ = results(ops.moe, make.moe(make.experts(tokens, 2, 2), 3, hidden, width))
        assert_identical(fused, saving)


@pytest.mark.parametrize("width", [5, 16, 128])
def test_attention(make, width):
    queries, keys = [1, 17, 0, 3, 64, 490, 49], [1, 129, 9, 0, 128, 31, 300]
    assert_matches(ops.attention, oracles.attention, *make.attention(queries, keys, 2, 1, width))


def test_attention_survives_scores_beyond_exp(isa):
    q, k, v, *lengths = Inputs("cpu").attention([20], [300], 1, 1, 16)
    k = k * 10.0 ** torch.linspace(0, 3, 300)[:, None, None]  # the peak rises with each block of keys
    expected = oracles.attention(q.double(), k.double(), v.double(), *lengths)
    torch.testing.assert_close(ops.attention(q, k, v, *lengths).double(), expected, rtol=0, atol=1e-3)


def test_row_ops(make):
    for tokens, width in [*shapes(2), (600, 20)]:
        x, other = make.normal(tokens, 2 * width).chunk(2, 1)
        assert_matches(ops.add_rms_norm, oracles.add_rms_norm, x, other, make.normal(width), 0.5)
        assert_matches(ops.swiglu, oracles.swiglu, x, other)
        assert_matches(ops.qk_norm_rope, oracles.qk_norm_rope, *make.rope(tokens, 2, 2 * width))
        assert_matches(ops.route, oracles.route, x.detach().round(), min(width, 3), width % 2 == 0)
        assert_matches(ops.qk_norm_rope, oracles.qk_norm_rope, *make.rope(tokens, 2, 3 * width, pairs=width))
        assert_matches(
            ops.group_route, oracles.group_route, *make.group_route(tokens, 3 * width + 3, 3, 3, 2)
        )


def test_routing_of_logits_that_are_not_finite_stays_in_range(isa):
    inf, nan = float("inf"), float("nan")
    weights, experts = ops.route(torch.tensor([[nan] * 3, [-inf, 0, -inf], [0, nan, inf], [-inf] * 3]), 3)
    assert experts.tolist() == [[0, 1, 2], [1, 0, 2], [1, 2, 0], [0, 1, 2]]
    assert weights[1].tolist() == [1, 0, 0]
    assert weights[[0, 2, 3]].isnan().all()


def test_results_ignore_thread_count_and_strides(make, set_threads):
    for op, args in step_cases(make):
        set_threads(1)
        expected = results(op, args)
        assert_identical(results(op, [scrambled(x) for x in args]), expected)
        set_threads(3)
        assert_identical(results(op, args), expected)


@torch.no_grad()
def test_a_token_ignores_its_batch(make):
    x, gate_up, down, weights, experts = make.moe(make.experts(250, 2, 3), 3, 72, 40)
    x[100] = float("nan")
    q, k, v = make.normal(3, 250, 2, 24)

    def step(rows):
        count = len(x[rows])
        bounds = torch.tensor([[0, count], [0, 250]], dtype=torch.int32)
        return (
            ops.linear(x[rows], gate_up[0]),
            ops.moe(x[rows], gate_up, down, weights[rows], experts[rows]),
            ops.attention(q[rows], k, v, *bounds, count, 250),
            ops.route(x[rows], 4)[0],
        )

    whole = step(slice(None))
    for rows in slice(0, 1), slice(99, 100), slice(101, 134), slice(150, 250):
        assert_identical(step(rows), [y[rows] for y in whole])


def test_indices_out_of_range_are_refused(isa):
    make = Inputs("cpu")
    for expert in -1, 3:
        with pytest.raises(InputError, match=r"experts_TS must lie in \[0, 3\)"):
            ops.moe(*make.moe(torch.tensor([[0, expert]]), 3, 8, 4))
    x, weight, positions, *tables = make.rope(4, 1, 8)
    for shift in -50, 50:
        with pytest.raises(InputError, match=r"positions_T must lie in \[0, 50\)"):
            ops.qk_norm_rope(x, weight, positions + shift, *tables)
    q, k, v, good, *_ = make.attention([2, 3], [2, 3], 1, 1, 8)
    for bad in torch.tensor([[0, 2, 6], [0, 9, 5], [-1, 2, 5]], dtype=torch.int32):
        for bounds in (good, bad), (bad, good):
            with pytest.raises(InputError, match="must rise from 0 to the 5 queries"):
                ops.attention(q, k, v, *bounds, 9, 9)


def test_processors_with_matrix_units_multiply_in_torch(monkeypatch):
    monkeypatch.setattr(products, "torch_multiplies", lambda dtype: True)
    monkeypatch.setattr(products, "call", None)
    for op, args in step_cases(Inputs("cpu"))[:4]:
        with use_backend("native"):
            got = results(op, args)
        with use_backend("reference"):
            assert_identical(got, results(op, args))
