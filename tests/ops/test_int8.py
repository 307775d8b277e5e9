"""The int8 ops on every back end and instruction set, against integer and float64 arithmetic."""

from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.ops import Quantized
from canvasanneal.ops.backends import use_backend
from canvasanneal.ops.fused import fused_rms_norm, fused_swiglu
from canvasanneal.ops.int8 import int8_moe_before_norm
from canvasanneal.ops.moe import Slots, moe_before_norm
from canvasanneal.ops.native import library, slots
from tests.kernels.gpus import KINDS, use_tiles
from tests.kernels.sanitizer import DEVICE, HALF, INTERPRETED, poisoned_memory, sanitized_launches
from tests.ops import oracles
from tests.ops.inputs import Inputs
from tests.ops.oracles import assert_matches
from tests.ops.test_step_registration import Recorder

HADAMARD = torch.tensor([[(-1) ** (i & j).bit_count() / 8 for j in range(64)] for i in range(64)]).double()


@pytest.fixture(params=["reference", "triton", *(f"native {isa}" for isa in library.supported_isas())])
def make(request):
    backend, _, isa = request.param.partition(" ")
    instructions = library.use_isa(isa) if isa else nullcontext()
    with use_backend(backend), instructions, poisoned_memory(), sanitized_launches():
        yield Inputs(DEVICE, HALF) if backend == "triton" else Inputs("cpu", torch.bfloat16)


def rotated(x):
    x = torch.nn.functional.pad(x, (0, -x.shape[-1] % 64))
    return (x.unflatten(-1, (x.shape[-1] // 64, 64)) @ HADAMARD).flatten(-2)


def meaning(quantized, width):
    """The float64 rows that it stands for."""
    return rotated(quantized.values.cpu().double() * quantized.scales.cpu()[..., None])[..., :width]


def rounded(x, dtype):
    """x as an int8 product sees it, with the gradient passing straight through."""
    with use_backend("reference"):
        return x + (meaning(ops.quantize(x.to(dtype)), x.shape[-1]) - x).detach()


def same(first, second):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rows_are_rotated_and_take_their_nearest_level(make, dtype):
    for tokens, width in (3, 1), (35, 100), (2, 1088), (2, 8300), (0, 64):
        x = make.normal(tokens, 2 * width, dtype=dtype, grad=False)[:, :width]
        values, scales = quantized = ops.quantize(x)
        exact = rotated(x.cpu().double())
        torch.testing.assert_close(scales.cpu(), (exact.abs().amax(1) / 127).float(), rtol=1e-6, atol=0)
        assert ((exact / scales.cpu()[:, None] - values.cpu()).abs() <= 0.5001).all()
        torch.testing.assert_close(ops.dequantize(quantized, width).cpu(), meaning(quantized, width).float())
        with use_backend("reference"):
            assert same(quantized, ops.quantize(x.cpu()))


def test_zeros_stay_zero_and_no_fault_is_hidden(make):
    x = make.normal(5, 130, dtype=torch.float32, grad=False)
    x[0], x[1, 129], x[2, 3], x[3] = 0, torch.nan, torch.inf, x[3] * 1e-42
    with pytest.warns(RuntimeWarning) if INTERPRETED and make.dtype == torch.float16 else nullcontext():
        y = ops.int8_linear(x, ops.quantize(make.normal(3, 130)))
    assert not y[0].any()
    assert y.isfinite().sum(1).tolist() == [3, 0, 0, 3, 3]


def test_sums_are_exact_integers_at_the_extremes(make):
    """Neighbouring products of ±127 overflow int16. These sums still fit fp32 exactly."""
    x = torch.randint(-127, 128, (19, 1024), generator=make.generator)
    weight = torch.randint(-127, 128, (37, 1024), generator=make.generator)
    x[0], x[1], x[2], weight[0], weight[1] = 127, -127, 127 * weight[2].sign(), 127, -127
    operands = [
        Quantized(values.to(make.device, torch.int8), torch.ones(len(values), device=make.device))
        for values in (x, weight)
    ]
    y = ops.int8_linear(x.to(make.device, torch.float32), operands[1], quantized=operands[0])
    assert torch.equal(y.cpu().long(), x @ weight.T)


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "rank", "fp32"),
    [(1, 1, 1, 1, False), (0, 8, 3, 2, False), (203, 100, 67, 40, False), (37, 1100, 33, 3, True)],
)
def test_linear(make, tokens, inputs, outputs, rank, fp32):
    make.dtype = torch.float32 if fp32 else make.dtype
    weight = ops.quantize(make.normal(outputs, inputs, scale=inputs**-0.5))
    assert_matches(
        lambda x, bias, low, b: ops.int8_linear(x, weight, bias, ops.Update(low, b, 0.3)),
        lambda x, bias, low, b: rounded_product(x, weight, make.dtype) + bias + 0.3 * low @ b.T,
        *(make.normal(*shape) for shape in ((tokens, inputs), (outputs,), (tokens, rank), (outputs, rank))),
    )


def rounded_product(x, weight, dtype, product=lambda x, weight: x @ weight.T):
    """Over the padded width, since rounding leaves a little in the padding of both."""
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % 64))
    return product(rounded(padded, dtype), meaning(weight, None))


@pytest.mark.parametrize("shape", [(21, 70), (21, 3, 70)])
def test_grouped_linear(make, shape):
    weight, experts = ops.quantize(make.normal(5, 35, 70)), make.experts(21, 3, 4)
    assert_matches(
        lambda x: ops.int8_grouped_linear(x, weight, experts),
        lambda x: rounded_product(
            x, weight, make.dtype, lambda *a: oracles.grouped_linear(*a, experts.cpu())
        ),
        make.normal(*shape),
    )


def layer(make, tokens, hidden=72, width=40):
    x, gate_up, down, *routing = make.moe(make.experts(tokens, 2, 3), 4, hidden, width)
    return x, ops.quantize(gate_up), ops.quantize(down), *routing


@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (1, 1), (77, 130)])
def test_moe_is_its_steps_one_after_another(make, monkeypatch, tokens, width):
    monkeypatch.setattr(slots, "_MAX_ROW_BYTES", 20_000)
    x, gate_up, down, weights, experts = layer(make, tokens, width=width)
    gate, up = ops.int8_grouped_linear(x, gate_up, experts).flatten(0, 1).chunk(2, 1)
    y = ops.int8_grouped_linear(ops.swiglu(gate, up).view(tokens, 2, width), down, experts)
    expected = (y * weights[..., None]).sum(1).to(x.dtype)
    got = ops.int8_moe(x, gate_up, down, weights, experts)
    torch.testing.assert_close(got, expected)
    with torch.no_grad():
        assert torch.equal(ops.int8_moe(x, gate_up, down, weights, experts), got)


def test_moe_is_near_the_float_layer_and_so_are_its_gradients(make):
    x, gate_up, down, weights, experts = layer(make, 30, 128, 64)
    exact = [t.detach().cpu().double().requires_grad_() for t in (x, weights)]
    upstream = make.normal(30, 128, grad=False)
    got = ops.int8_moe(x, gate_up, down, weights, experts)
    expected = oracles.moe(exact[0], meaning(gate_up, 128), meaning(down, 64), exact[1], experts.cpu())
    ours = got, *torch.autograd.grad(got, (x, weights), upstream)
    theirs = expected, *torch.autograd.grad(expected, exact, upstream.cpu().double())
    # A level is about 2.7σ / 127, so a rounding adds 0.6%. Gate, up and their product are each rounded.
    for a, b in zip(ours, theirs, strict=True):
        assert (a.cpu() - b).norm() < 3 * 0.006 * b.norm()


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_the_norm_does_its_neighbours_work(make, int8, shares):
    args = layer(make, 9) if int8 else make.moe(make.experts(9, 2, 3), 4, 72, 40)
    shared, residual, weight = make.normal(9, 72) * shares, make.normal(9, 72), make.normal(72)
    expected = ops.add_rms_norm((ops.int8_moe if int8 else ops.moe)(*args) + shared, residual, weight, 0.5)
    with pytest.MonkeyPatch.context() as patch:
        for module in ("moe", "int8"):
            patch.setitem(vars(import_module(f"canvasanneal.ops.{module}")), "leaves_slots", lambda _: True)
        y = int8_moe_before_norm(*args, None) if int8 else moe_before_norm(*args)
    assert isinstance(y, Slots)
    out, quantized, total = fused_rms_norm(
        y._replace(shared_TD=shared if shares else None), residual, weight, 0.5, int8
    )
    torch.testing.assert_close((out, total), expected)
    assert same(quantized, ops.quantize(out)) if int8 else quantized is None


@pytest.mark.parametrize("width", [5, 1100])
@torch.no_grad()
def test_fused_quantisers_give_the_bits_of_separate_ones(make, width):
    x, y, weight = *make.normal(7, 2 * width).chunk(2, 1), make.normal(width)
    out, quantized = fused_swiglu(x, y, True)
    assert torch.equal(out, ops.swiglu(x, y)) and same(quantized, ops.quantize(out))
    out, quantized, total = fused_rms_norm(x, y, weight, 0.5, True)
    torch.testing.assert_close((out, total), ops.add_rms_norm(x, y, weight, 0.5))
    assert same(quantized, ops.quantize(out))


@pytest.mark.parametrize("gpu", KINDS)
@torch.no_grad()
def test_each_gpus_triton_tiles(monkeypatch, gpu):
    use_tiles(monkeypatch, gpu)
    make = Inputs(DEVICE, HALF)
    with use_backend("reference"):
        x, gate_up, down, weights, experts = layer(make, 140, 256, 128)
        tall, weight = (
            make.normal(9 * 128 + 1, 128),
            ops.quantize(make.normal(257, 128)),
        )  # two bands of tiles

    def run():
        return ops.int8_linear(tall, weight), ops.int8_moe(x, gate_up, down, weights, experts)

    with use_backend("triton"), poisoned_memory():
        linear, moe = run()
    with use_backend("reference"):
        expected = run()
    assert torch.equal(linear, expected[0])
    assert ((moe - expected[1]).norm(dim=1) < expected[1].norm(dim=1) / 127).all()  # a level may tip


@pytest.mark.parametrize("isa", library.supported_isas())
@torch.no_grad()
def test_a_native_token_has_the_same_bits_in_any_batch_and_on_any_threads(isa):
    make, threads = Inputs("cpu"), torch.get_num_threads()
    x, gate_up, down, weights, experts = layer(make, 230)
    weight, low, b = ops.quantize(make.normal(300, 72)), make.normal(230, 5), make.normal(300, 5)

    def run(rows):
        y = ops.int8_linear(x[rows], weight, None, ops.Update(low[rows], b, 0.3))
        return torch.cat([y, ops.int8_moe(x[rows], gate_up, down, weights[rows], experts[rows])], 1)

    with use_backend("native"), library.use_isa(isa):
        whole = run(slice(None))
        try:
            torch.set_num_threads(3)
            assert all(
                torch.equal(run(rows), whole[rows]) for rows in (slice(None), slice(7, 8), slice(3, 60))
            )
        finally:
            torch.set_num_threads(threads)


def test_the_ops_are_registered_soundly_and_compile_as_one_graph():
    make = Inputs("cpu")
    x, gate_up, down, weights, experts = layer(make, 3, 8, 4)
    weight, update = ops.quantize(make.normal(8, 8)), ops.Update(make.normal(3, 2), make.normal(8, 2), 0.5)

    def run(x):
        x = ops.linear(ops.int8_linear(x, weight, None, update), ops.dequantize(weight, 8), None, update)
        return (
            ops.int8_moe(x, gate_up, down, weights, experts)
            + ops.int8_grouped_linear(x, gate_up, experts)[:, 0]
        )

    compiled, eager = torch.compile(run, backend="aot_eager", fullgraph=True)(x), run(x)
    assert torch.equal(compiled, eager)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), (x, weights, *update[:2])) for y in (compiled, eager))
    )
    with Recorder() as recorder, torch.no_grad(), use_backend("reference"):
        run(x), fused_swiglu(x, x, True), fused_rms_norm(x, x, x[0], 0.5, True)
    for op, call in recorder.calls.items():
        call = [value.detach() if torch.is_tensor(value) else value for value in call]
        torch.library.opcheck(op, call, test_utils=("test_schema", "test_faketensor"))


def test_bad_arguments_are_named():
    make = Inputs("cpu")
    x, gate_up, down, weights, experts = layer(make, 3)
    weight = ops.quantize(make.normal(5, 72))
    for call, message in [
        (lambda: ops.quantize(x[:, :0]), "a row needs at least one value"),
        (lambda: ops.dequantize(weight, 64), "does not hold rows of width 64"),
        (lambda: ops.dequantize(weight, 72, torch.int32), "int32 is not supported"),
        (lambda: ops.int8_linear(x, x), "weight must be what `quantize` returns, not Tensor"),
        (lambda: ops.int8_linear(x[:, :8], weight), "weight does not hold rows of width 8"),
        (lambda: ops.int8_linear(x, weight._replace(scales=weight.scales[1:])), "does not hold rows"),
        (lambda: ops.int8_linear(x, weight, quantized=weight), "quantized must be made from x"),
        (lambda: ops.int8_linear(x, weight, update=ops.Update(x, x, 1.0)), "b_OK has shape"),
        (lambda: ops.int8_moe(x, gate_up, gate_up, weights, experts), "down does not hold rows of width 40"),
        (lambda: ops.int8_moe(x, gate_up, down, weights, experts + 4), r"must lie in \[0, 4\)"),
        (lambda: ops.int8_grouped_linear(x, weight, experts), "weight_EOP needs 3 dimensions"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
