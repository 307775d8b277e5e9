"""Launchers for csrc/attention.cpp. T queries, U keys, H heads, G key heads, K head width."""

import ctypes
from collections.abc import Sequence

from torch import Tensor

from canvasanneal.ops.native import products
from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.strides import dense_rows
from canvasanneal.ops.reference import attention as reference

_INTEGERS = "tokens", "heads", "width", "token_stride", "head_stride"


class Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in _INTEGERS))

    def __init__(self, x_THK: Tensor) -> None:
        self.tensor = dense_rows(x_THK)  # held, since it may be a copy
        super().__init__(self.tensor.data_ptr(), *self.tensor.shape, *self.tensor.stride()[:2])


def _launch(kernel: str, inputs: Sequence[Tensor], cu_q: Tensor, cu_k: Tensor, *outputs: Tensor) -> None:
    valid = ctypes.c_bool()
    sequences = cu_q.contiguous(), cu_k.contiguous(), cu_q.shape[0] - 1
    call(kernel, inputs[0].dtype, *map(Heads, inputs), *sequences, *map(Heads, outputs), valid)
    if not valid:
        raise reference.bounds_error(len(inputs[0]), len(inputs[-1]))


def attention(q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, cu_q: Tensor, cu_k: Tensor) -> Tensor:
    if products.torch_multiplies(q_THK.dtype):
        return reference.attention(q_THK, k_UGK, v_UGK, cu_q, cu_k)
    out_THK = q_THK.new_empty(q_THK.shape)
    _launch("attention", (q_THK, k_UGK, v_UGK), cu_q, cu_k, out_THK)
    return out_THK


def attention_backward(
    grad_THK: Tensor, q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, cu_q: Tensor, cu_k: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if products.torch_multiplies(q_THK.dtype):
        return reference.attention_backward(grad_THK, q_THK, k_UGK, v_UGK, cu_q, cu_k)
    dq_THK, dk_UGK, dv_UGK = (x.new_empty(x.shape) for x in (q_THK, k_UGK, v_UGK))
    _launch("attention_backward", (grad_THK, q_THK, k_UGK, v_UGK), cu_q, cu_k, dq_THK, dk_UGK, dv_UGK)
    return dq_THK, dk_UGK, dv_UGK
