"""Attention over ranges of keys, for block diffusion.

T queries, U keys, H heads, G key heads, K head width, S ranges a query.
"""

import math
from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops import autocast
from canvasanneal.ops.backends import backend_for
from canvasanneal.ops.reference import block_attention as reference
from canvasanneal.ops.registry import check_dtype, check_floats, check_shapes, define, empty_as

MAX_HEAD_WIDTH = 512

_forward = define(
    reference.block_attention, lambda q, *_: (empty_as(q), q.new_empty(q.shape[:2], dtype=torch.float32))
)
_backward = define(
    reference.block_attention_backward, lambda grad, q, k, v, *_: (empty_as(q), empty_as(k), empty_as(v))
)


def block_attention_backend(device: torch.device) -> str:
    """Which kernel `block_attention` runs, in any dtype: "triton", "native" or "reference".

    "reference" reads the ranges on the host, so a CUDA graph cannot capture it.
    """
    return backend_for(device)


def block_attention(
    q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, spans_TS2: Tensor, scale: float | None = None
) -> Tensor:
    """Query t attends to the keys spans[t, s, 0]:spans[t, s, 1] for every s, scaled by `scale` or K^-1/2.

    A query's int32 ranges are disjoint and in any order. One with start >= end is empty, and a query with no
    key gives zeros. Keys that no query sees may hold anything. Head h reads key head h // (H / G).
    It is fastest when neighbouring queries see mostly the same keys.
    """
    op = "block_attention"
    q_THK, k_UGK, v_UGK = autocast.lower(q_THK, k_UGK, v_UGK)
    sizes = check_shapes(op, q_THK=q_THK, k_UGK=k_UGK, v_UGK=v_UGK, spans_TS2=spans_TS2)
    check_floats(op, q_THK, k_UGK, v_UGK)
    check_dtype(op, torch.int32, spans_TS2=spans_TS2)
    if sizes["2"] != 2:
        raise InputError(f"{op}: spans_TS2 must hold starts and ends, not shape {tuple(spans_TS2.shape)}")
    if not 0 < sizes["G"] <= sizes["H"] or sizes["H"] % sizes["G"]:
        raise InputError(f"{op}: {sizes['G']} key heads do not divide {sizes['H']} query heads")
    if not 0 < sizes["K"] <= MAX_HEAD_WIDTH:
        raise InputError(f"{op}: the head width must be from 1 to {MAX_HEAD_WIDTH}, not {sizes['K']}")
    scale = sizes["K"] ** -0.5 if scale is None else scale
    if not 0 < scale < math.inf:
        raise InputError(f"{op}: scale must be a positive number, not {scale}")
    return _forward(q_THK, k_UGK, v_UGK, spans_TS2, float(scale))[0]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _gradients(ctx: Any, grad_THK: Tensor, _: Tensor) -> tuple:
    return *_backward(grad_THK, *ctx.saved_tensors, ctx.scale), None, None


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
