"""Launchers for csrc/block_attention.cpp. T queries, U keys, H heads, G key heads, K head width, S ranges."""

import ctypes

import torch
from torch import Tensor

from canvasanneal.ops.native.attention import Heads
from canvasanneal.ops.native.library import call
from canvasanneal.ops.reference.block_attention import span_error


def _launch(
    kernel: str,
    q_THK: Tensor,
    k_UGK: Tensor,
    v_UGK: Tensor,
    spans_TS2: Tensor,
    *others: float | Heads | Tensor,
) -> None:
    valid, inputs = ctypes.c_bool(), map(Heads, (q_THK, k_UGK, v_UGK))
    call(kernel, q_THK.dtype, *inputs, spans_TS2.contiguous(), spans_TS2.shape[1], *others, valid)
    if not valid:
        raise span_error(len(k_UGK))


def block_attention(
    q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, spans_TS2: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out_THK, lse_TH = q_THK.new_empty(q_THK.shape), q_THK.new_empty(q_THK.shape[:2], dtype=torch.float32)
    _launch("block_attention", q_THK, k_UGK, v_UGK, spans_TS2, scale, Heads(out_THK), lse_TH)
    return out_THK, lse_TH


def block_attention_backward(
    grad_THK: Tensor,
    q_THK: Tensor,
    k_UGK: Tensor,
    v_UGK: Tensor,
    spans_TS2: Tensor,
    out_THK: Tensor,
    lse_TH: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dq_THK, dk_UGK, dv_UGK = (x.new_empty(x.shape) for x in (q_THK, k_UGK, v_UGK))
    _launch(
        "block_attention_backward", q_THK, k_UGK, v_UGK, spans_TS2, scale,
        Heads(grad_THK), Heads(out_THK), lse_TH.contiguous(), *map(Heads, (dq_THK, dk_UGK, dv_UGK)),
    )  # fmt: skip
    return dq_THK, dk_UGK, dv_UGK
