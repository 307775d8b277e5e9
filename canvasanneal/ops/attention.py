"""Packed non-causal attention. T queries, U keys, H heads, G key heads, K head width, N = sequences + 1."""

from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops import autocast, flash
from canvasanneal.ops.backends import backend_for
from canvasanneal.ops.native.products import torch_multiplies
from canvasanneal.ops.reference import attention as reference
from canvasanneal.ops.registry import check_dtype, check_floats, check_shapes, define, empty_as

_forward = define(reference.attention, empty_as, triton=False)
_backward = define(
    reference.attention_backward,
    lambda grad, q, k, v, *_: (empty_as(q), empty_as(k), empty_as(v)),
    triton=False,
)


def attention_backend(device: torch.device, dtype: torch.dtype) -> str:
    """Which kernel `attention` runs: "flash-attn", "torch-flash", "native" or "sdpa".

    "sdpa" reads the lengths on the host, so a CUDA graph cannot capture it.
    """
    backend = backend_for(device)
    if backend == "triton" and flash.serves(device, dtype):
        return flash.provider()
    return "native" if backend == "native" and not torch_multiplies(dtype) else "sdpa"


def attention(
    q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int
) -> Tensor:
    """Queries cu_q[i]:cu_q[i + 1] attend to all of keys cu_k[i]:cu_k[i + 1], scaled by K^-1/2.

    The int32 cumulative lengths run from 0 to T and U. A sequence may have no queries. `max_q` and `max_k`
    bound a sequence's lengths from above. Head h reads key head h // (H / G).
    """
    q_THK, k_UGK, v_UGK = autocast.lower(q_THK, k_UGK, v_UGK)
    sizes = check_shapes("attention", q_THK=q_THK, k_UGK=k_UGK, v_UGK=v_UGK, cu_q_N=cu_q, cu_k_N=cu_k)
    check_floats("attention", q_THK, k_UGK, v_UGK)
    check_dtype("attention", torch.int32, cu_q=cu_q, cu_k=cu_k)
    if not sizes["G"] or sizes["H"] % sizes["G"]:
        raise InputError(f"attention: {sizes['G']} key heads do not divide {sizes['H']} query heads")
    if q_THK.is_cuda and attention_backend(q_THK.device, q_THK.dtype) != "sdpa":
        return flash.attention(q_THK, k_UGK, v_UGK, cu_q, cu_k, max_q, max_k)
    return _forward(q_THK, k_UGK, v_UGK, cu_q, cu_k)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad_THK: Tensor) -> tuple:
    return *_backward(grad_THK, *ctx.saved_tensors), None, None


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
