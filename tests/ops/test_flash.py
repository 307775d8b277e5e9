"""What is handed to the flash kernels, here stood in for. On a GPU, test_step_ops.py runs the real ones."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import varlen

from canvasanneal import ops
from canvasanneal.errors import InputError
from canvasanneal.ops import flash
from canvasanneal.ops.backends import use_backend
from tests.ops import oracles
from tests.ops.inputs import Inputs
from tests.ops.oracles import assert_matches


def kernel(q, k, v, cu_q, cu_k, max_q, max_k, scale):
    """The oracle, held to the flash kernels' demands."""
    for x in q, k, v:
        assert x.stride(2) == 1 and not any(n % 8 for n in (x.shape[2], *x.stride()[:2], x.storage_offset()))
    assert max_q > 1, "a kernel told of single queries assumes that no sequence lacks one"
    return oracles.attention(q * scale * q.shape[2] ** 0.5, k, v, cu_q, cu_k, max_q, max_k)


def flash_attn_varlen_func(
    q, k, v, cu_q, cu_k, max_q, max_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    assert not causal and not dropout_p
    return kernel(q, k, v, cu_q, cu_k, max_q, max_k, softmax_scale)


def varlen_attn_of_torch_2_11(q, k, v, *lengths, return_aux=None, scale=None, window_size=(-1, -1)):
    assert k.shape[1] == v.shape[1] == 2, "grouped keys, which may be a whole cache, were repeated"
    return kernel(q, k, v, *lengths, scale)


@pytest.mark.parametrize("provider", ["flash-attn", "torch-flash"])
@pytest.mark.parametrize(("queries", "width"), [([3, 0, 5], 16), ([1, 0, 1], 16), ([3, 0, 5], 12)])
def test_arguments_suit_the_kernels(monkeypatch, provider, queries, width):
    monkeypatch.setattr(flash, "provider", lambda: provider)
    monkeypatch.setitem(
        sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)
    )
    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn_of_torch_2_11)
    q, *rest = Inputs("cpu").attention(queries, [4, 2, 5], 4, 2, width)
    misaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q)
    assert_matches(flash.attention, oracles.attention, misaligned, *rest)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("key_heads", "width"), [(4, 12), (2, 16)])
def test_the_installed_torch_accepts_the_call(monkeypatch, key_heads, width, compiled):
    monkeypatch.setattr(flash, "provider", lambda: "torch-flash")
    args = Inputs("meta", torch.bfloat16).attention([3, 0, 5], [4, 2, 5], 4, key_heads, width)
    out = torch.compile(flash.attention, backend="aot_eager", fullgraph=True, disable=not compiled)(*args)
    gradients = torch.autograd.grad(out, args[:3], torch.ones_like(out))
    assert [x.shape for x in (out, *gradients)] == [x.shape for x in (args[0], *args[:3])]


def test_heads_too_wide_are_refused():
    with pytest.raises(InputError, match="up to 256 wide, not 264"):
        flash.attention(*Inputs("meta").attention([1], [1], 1, 1, 264))


@pytest.mark.parametrize(
    ("backend", "capability", "dtype", "installed", "expected"),
    [
        ("triton", (9, 0), torch.bfloat16, True, "flash-attn"),
        ("triton", (8, 0), torch.float16, False, "torch-flash"),
        ("triton", (9, 0), torch.float32, True, "sdpa"),
        ("triton", (7, 5), torch.float16, True, "sdpa"),
        ("reference", (9, 0), torch.bfloat16, True, "sdpa"),
    ],
)
def test_the_kernel_in_use_is_reported(monkeypatch, backend, capability, dtype, installed, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(flash, "find_spec", lambda name: installed)
    monkeypatch.setattr(flash, "provider", flash.provider.__wrapped__)
    with use_backend(backend):
        assert ops.attention_backend(torch.device("cuda"), dtype) == expected
