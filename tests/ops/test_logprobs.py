"""token_logprobs and linear_logprobs against log_softmax in float64."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from canvasanneal import ops
from canvasanneal.errors import InputError
from tests.ops.vocabulary import DTYPES, KERNELS, far_apart_rows, for_tiles, integers, normal, only

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter meeting inf and NaN


def naive(logits, targets):
    """[..., V] and [..., G] -> [..., G]."""
    return logits.log_softmax(-1).gather(-1, targets.clamp_min(0)).where(targets != -100, 0)


def check_token_logprobs(logits, targets):
    logits, upstream = logits.detach().requires_grad_(), normal(*targets.shape, seed=1, scale=1)
    exact = logits.detach().cpu().double().requires_grad_()
    want = naive(exact, targets[..., None])[..., 0]
    got = ops.token_logprobs(logits, targets.to(logits.device))
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.cpu().double(), want, rtol=2e-6, atol=2e-6)

    (got_grad,) = torch.autograd.grad(got, logits, upstream.to(got.device))
    (want_grad,) = torch.autograd.grad(want, exact, upstream.double())
    # One rounding to the dtype, after an exponential whose fp32 argument is up to 30.
    rtol = max(torch.finfo(logits.dtype).eps, 1e-5)
    torch.testing.assert_close(got_grad.cpu().double(), want_grad, rtol=rtol, atol=5e-7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab", [*map(for_tiles, [1, 7, 65, 4096, 4097]), 9001])
def test_values_and_gradients(device, dtype, vocab):
    targets = torch.tensor([0, vocab - 1, -100, vocab // 2])
    check_token_logprobs(normal(4, vocab).to(device, dtype), targets)


def test_full_vocabulary(device):
    check_token_logprobs(normal(2, 157184).to(device, torch.bfloat16), torch.tensor([157183, 5]))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :-1],
        lambda x: x[..., 3:-2],
        lambda x: x[..., ::2],
        lambda x: x.transpose(0, 1),
        lambda x: x[0, :, :5].T,
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x.view(2, 3, 2, -1)[:, 1:],
        lambda x: x[1, 2],
    ],
)
def test_strided_input(device, view):
    logits = view(normal(2, 3, 4200).to(device, torch.bfloat16))
    check_token_logprobs(logits, integers(logits.shape[-1], *logits.shape[:-1]))


@only(*KERNELS)
def test_offsets_beyond_int32(device):
    rows = far_apart_rows(normal(3, 5).bfloat16(), device)
    check_token_logprobs(rows, torch.tensor([0, 2, 4]))
    check_token_logprobs(rows.T, torch.tensor([0, 1, 2, 2, 2]))


@only("avx2")
def test_more_logits_than_int32_counts(device):
    rows = 2**31 // 157184 + 2
    row, targets = normal(157184).bfloat16(), integers(157184, rows)
    got = ops.token_logprobs(row.expand(rows, -1), targets)
    torch.testing.assert_close(got, row.double().log_softmax(0)[targets].float())


def test_infinite_and_huge_logits(device):
    logits = normal(4, 9000)
    logits[0, :8500] = -math.inf  # whole spans
    logits[1, 7] = -math.inf  # the target
    logits[2] += 1e6
    logits[3, 1::2] = torch.finfo(torch.float32).min
    check_token_logprobs(logits.to(device), torch.tensor([8600, 7, 3, 4]))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_bad_logits_show_unless_the_row_is_ignored(device, poison):
    logits = normal(2, 5000).to(device)
    logits[:, 4500] = poison
    got = ops.token_logprobs(logits.requires_grad_(), torch.tensor([3, -100], device=device))
    got.backward(torch.tensor([1, math.nan], device=device))
    assert got[0].isnan()
    assert got[1] == 0
    assert (logits.grad[1] == 0).all()


@only("portable", "avx2", "avx512", "avx512_bf16")
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_cpu_kernels_convert_every_half_precision_number_as_torch_does(device, dtype):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype)
    numbers = numbers[numbers < 0]  # beside a 0, and below -30, a logit is its own log-probability
    logits = torch.stack([torch.zeros_like(numbers), numbers], 1)
    got = ops.token_logprobs(logits, torch.ones(len(logits), dtype=torch.int64))
    torch.testing.assert_close(got, logits.double().log_softmax(1)[:, 1].float(), rtol=1e-6, atol=2e-7)

    # A token of probability 0 gets the upstream gradient, rounded: try each number and each midpoint.
    finite = numbers[numbers.isfinite() & (numbers < -1e-37)].double().sort().values
    upstream = torch.cat([finite, (finite[1:] + finite[:-1]) / -2, torch.tensor([65520, 1e30])]).float()
    logits = torch.tensor([0, -math.inf], dtype=dtype).repeat(len(upstream), 1).requires_grad_()
    ops.token_logprobs(logits, torch.ones(len(logits), dtype=torch.int64)).backward(upstream)
    assert torch.equal(logits.grad[:, 1], upstream.to(dtype))


def head(device, dtype, rows=5, vocab=700, hidden=24):
    """Inputs whose logits are exact in every dtype, so that only the op's own rounding is left."""
    hidden_TD, weight_VD = integers(5, rows, hidden) - 2, (integers(5, vocab, hidden, seed=1) - 2) / 4
    return [x.to(device, dtype).requires_grad_() for x in (hidden_TD, weight_VD)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("chunk_bytes", [None, 5000], ids=["kept", "chunked"])
def test_linear_values_and_gradients(device, dtype, chunk_bytes):
    inputs = head(device, dtype)
    targets = torch.tensor([[0, 699, 128], [5, 5, 5], [-100, -100, -100], [384, -100, 384], [127, 383, 640]])
    upstream = normal(5, 3, scale=1)
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    want = naive(exact[0] @ exact[1].T, targets)
    got = ops.linear_logprobs(*inputs, targets.to(device), chunk_bytes=chunk_bytes)
    torch.testing.assert_close(got.cpu(), want.float(), rtol=2e-6, atol=2e-6)

    want_grads = torch.autograd.grad(want, exact, upstream.double())
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)  # the logits' gradient is rounded, then the product
    for _ in range(2):  # the first pass must not spoil the kept logits
        got_grads = torch.autograd.grad(got, inputs, upstream.to(device), retain_graph=True)
        for got_grad, want_grad in zip(got_grads, want_grads, strict=True):
            assert got_grad.dtype == dtype
            assert (got_grad.cpu() - want_grad).norm() < tolerance * want_grad.norm()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("vocab", "chunk_bytes", "temperature"),
    [(4200, None, torch.tensor([0.05, 9, 1, 9, 3, 9])[::2]), (300, 1, 0.7)],
    ids=["kept", "chunked"],
)
def test_linear_with_a_bias_and_a_temperature(device, dtype, vocab, chunk_bytes, temperature):
    bias = (integers(9, 2 * vocab, seed=2) / 4).index_fill(
        0, torch.arange(2, 520), -math.inf
    )  # a whole chunk
    inputs = [*head(device, dtype, 3, vocab), bias.to(device, dtype)[::2].requires_grad_()]
    targets, upstream = torch.tensor([[0, vocab - 1], [-100, -100], [270, 270]]), normal(3, 2, scale=1)
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    want = naive(torch.nn.functional.linear(*exact) / torch.as_tensor(temperature).view(-1, 1), targets)
    temperature = temperature.to(device) if torch.is_tensor(temperature) else temperature
    got = ops.linear_logprobs(
        *inputs[:2], targets.to(device), inputs[2], temperature, chunk_bytes=chunk_bytes
    )
    torch.testing.assert_close(got.cpu(), want.float(), rtol=2e-6, atol=2e-6)

    got_grads = torch.autograd.grad(got, inputs, upstream.to(device))
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    for got_grad, want_grad in zip(
        got_grads, torch.autograd.grad(want, exact, upstream.double()), strict=True
    ):
        assert got_grad.dtype == dtype
        assert (got_grad.cpu() - want_grad).norm() < tolerance * want_grad.norm()


@pytest.mark.parametrize(
    ("vocab", "chunk_bytes", "dtype"), [(4200, None, torch.float32), (300, 1, torch.bfloat16)], ids=str
)
def test_the_soft_cap_comes_before_the_temperature(device, vocab, chunk_bytes, dtype):
    inputs, temperature = head(device, dtype, 3, vocab), torch.tensor([0.4, 1, 3])
    targets, upstream = torch.tensor([[0, vocab - 1], [-100, -100], [270, 270]]), normal(3, 2, scale=1)
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    want = naive(3 * (exact[0] @ exact[1].T / 3).tanh() / temperature[:, None], targets)
    got = ops.linear_logprobs(
        *inputs, targets.to(device), None, temperature.to(device), softcap=3, chunk_bytes=chunk_bytes
    )
    torch.testing.assert_close(got.cpu(), want.float(), rtol=2e-6, atol=2e-6)

    got_grads = torch.autograd.grad(got, inputs, upstream.to(device))
    want_grads = torch.autograd.grad(want, exact, upstream.double())
    for got_grad, want_grad in zip(got_grads, want_grads, strict=True):
        assert (got_grad.cpu() - want_grad).norm() < max(2 * torch.finfo(dtype).eps, 1e-5) * want_grad.norm()


def test_a_low_temperature_does_not_overflow_half_precision(device):
    hidden, weight = head(device, torch.float16)
    targets = integers(700, 5, 1)
    want = naive((hidden.cpu().double() @ weight.cpu().double().T) / 1e-5, targets)
    got = ops.linear_logprobs(hidden, weight, targets.to(device), temperature=1e-5)
    torch.testing.assert_close(got.cpu(), want.float())


def test_repeated_targets_cancel_before_rounding(device):
    hidden, weight = head(device, torch.bfloat16, rows=1)
    logprobs = ops.linear_logprobs(hidden, weight, torch.full((1, 3), 9, device=device))
    (got,) = torch.autograd.grad(logprobs, weight, torch.tensor([[1024.0, 0.5, -1024.0]], device=device))
    (want,) = torch.autograd.grad(
        ops.linear_logprobs(hidden, weight, torch.tensor([9], device=device)) / 2, weight
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("trained", [0, 1, 2], ids=["hidden", "weight", "bias"])
def test_linear_with_one_frozen_and_strided_input(device, trained):
    inputs = [normal(24, 5).to(device).T, normal(300, 48, seed=1, scale=0.1).to(device)[:, ::2]]
    inputs.append(normal(300, seed=2).to(device))
    inputs[trained].requires_grad_()
    targets = integers(300, 10).int().to(device)[::2]
    got = ops.linear_logprobs(*inputs[:2], targets, inputs[2], chunk_bytes=1)
    want = naive(inputs[0] @ inputs[1].T + inputs[2], targets[:, None].long())[:, 0]
    torch.testing.assert_close(got, want)
    grads = [torch.autograd.grad(logprobs.sum(), inputs[trained]) for logprobs in (got, want)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


def test_largest_tensor_follows_the_chunk():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "canvasanneal":  # look inside the op too
                with self:
                    return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
            result = op(*args, **kwargs or {})
            sizes.append(result.nbytes if torch.is_tensor(result) else 0)
            return result

    hidden, weight = normal(128, 2).requires_grad_(), normal(157184, 2, scale=0.1).requires_grad_()
    with Watch():
        ops.linear_logprobs(hidden, weight, integers(157184, 128, 6), chunk_bytes=2**21).sum().backward()
    assert max(sizes) == 2**21  # all the logits would take 38 times that


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0)])
def test_empty_input(device, shape):
    targets = torch.zeros(shape, dtype=torch.int64, device=device)
    logits = torch.zeros(*shape, 9, device=device, requires_grad=True)
    hidden, weight = head(device, torch.float32, rows=shape[0])
    for logprobs in ops.token_logprobs(logits, targets), ops.linear_logprobs(hidden, weight, targets):
        assert logprobs.shape == shape
        logprobs.sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("target", [-1, 700, 2**32])
def test_targets_out_of_range_are_refused(target):
    targets = torch.tensor([0, target, 1, 2, 3])
    with pytest.raises(InputError, match="0 to 699"):
        ops.token_logprobs(normal(5, 700), targets)
    with pytest.raises(InputError, match="0 to 699"):
        ops.linear_logprobs(*head("cpu", torch.float32), targets)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (ops.token_logprobs, (normal(2, 5), integers(5, 3)), r"\(2, 5\) and \(3,\)"),
        (ops.token_logprobs, (normal(2, 0), integers(5, 2)), "V > 0"),
        (ops.token_logprobs, (normal(2, 5).double(), integers(5, 2)), "float64"),
        (ops.token_logprobs, (normal(2, 5), normal(2)), "targets must be int"),
        (ops.token_logprobs, (normal(2, 5), integers(5, 2).to("meta")), "on meta"),
        (ops.linear_logprobs, (normal(2, 4), normal(5, 3), integers(5, 2)), "D = 4"),
        (ops.linear_logprobs, (normal(2, 4), normal(5, 4), integers(5, 3)), "T = 2"),
        (ops.linear_logprobs, (normal(2, 4), normal(0, 4), integers(5, 2)), "no rows"),
        (ops.linear_logprobs, (normal(2, 4), normal(5, 4).half(), integers(5, 2)), "one dtype"),
        (ops.linear_logprobs, (normal(2, 4), normal(5, 4), integers(5, 2), normal(4)), "V = 5"),
        (ops.linear_logprobs, (normal(2, 4), normal(5, 4), integers(5, 2), normal(5).half()), "one dtype"),
    ],
)
def test_bad_arguments_are_named(op, arguments, message):
    with pytest.raises(InputError, match=message):
        op(*arguments)


@pytest.mark.parametrize(
    "temperature",
    [
        0,
        -1.0,
        math.nan,
        math.inf,
        "1",
        torch.tensor([1.0, 0]),
        torch.ones(3),
        torch.ones(2, requires_grad=True),
    ],
    ids=str,
)
def test_a_bad_temperature_is_refused(temperature):
    with pytest.raises(InputError, match="temperature"):
        ops.linear_logprobs(normal(2, 4), normal(5, 4), integers(5, 2), temperature=temperature)
