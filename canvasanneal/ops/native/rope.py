"""Launchers for the rotation of csrc/norm.cpp. T tokens, H heads, K head width, P positions, J <= K / 2.

C cells of a KV cache, G key-value heads, X = H + 2G.
"""

import ctypes

from torch import Tensor

from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.norm import rms_norm_backward
from canvasanneal.ops.native.strides import dense_rows
from canvasanneal.ops.reference.rope import cell_error, position_error


def qk_norm_rope(
    x_THK: Tensor,
    weight_K: Tensor | None,
    positions_T: Tensor,
    cos_PJ: Tensor,
    sin_PJ: Tensor,
    eps: float,
    turn: float = 1.0,
) -> Tensor:
    x_THK, out_THK, valid = dense_rows(x_THK), x_THK.new_empty(x_THK.shape), ctypes.c_bool()
    inputs = x_THK, *x_THK.stride()[:2], None if weight_K is None else weight_K.contiguous()
    tables = positions_T.contiguous(), cos_PJ.contiguous(), sin_PJ.contiguous(), *cos_PJ.shape
    call("qk_norm_rope", x_THK.dtype, *inputs, *tables, *x_THK.shape, float(eps), turn, out_THK, valid)
    if not valid:
        raise position_error(len(cos_PJ))
    return out_THK


def rope_into_cache(
    qkv_TXK: Tensor,
    q_weight_K: Tensor | None,
    k_weight_K: Tensor | None,
    positions_T: Tensor,
    cos_PJ: Tensor,
    sin_PJ: Tensor,
    eps: float,
    cells_T: Tensor,
    keys_CGK: Tensor,
    values_CGK: Tensor,
    values_from_keys: bool,
    normalizes_values: bool,
) -> Tensor:
    (tokens, heads, width), (cells, key_heads, _) = qkv_TXK.shape, keys_CGK.shape
    heads -= key_heads if values_from_keys else 2 * key_heads
    q_THK, valid_positions, valid_cells = (
        qkv_TXK.new_empty(tokens, heads, width),
        ctypes.c_bool(),
        ctypes.c_bool(),
    )
    inputs = qkv_TXK, q_weight_K, k_weight_K, positions_T, cos_PJ, sin_PJ
    call(
        "rope_into_cache", qkv_TXK.dtype, *(None if x is None else x.contiguous() for x in inputs),
        *cos_PJ.shape, tokens, heads, float(eps), cells_T.contiguous(), keys_CGK, values_CGK,
        cells, key_heads, width, keys_CGK.stride(0), values_from_keys, normalizes_values,
        q_THK, valid_positions, valid_cells,
    )  # fmt: skip
    if not valid_positions:
        raise position_error(len(cos_PJ))
    if not valid_cells:
        raise cell_error(cells)
    return q_THK


def qk_norm_rope_backward(
    grad_THK: Tensor,
    x_THK: Tensor | None,
    weight_K: Tensor | None,
    positions_T: Tensor,
    cos_PJ: Tensor,
    sin_PJ: Tensor,
    eps: float,
    weight_grad: bool,
) -> tuple[Tensor, Tensor]:
    grad_THK = qk_norm_rope(grad_THK, None, positions_T, cos_PJ, sin_PJ, eps, turn=-1.0)
    if x_THK is None or weight_K is None:
        return grad_THK, grad_THK.new_empty(0)
    dx, dweight_K = rms_norm_backward(
        grad_THK.flatten(0, 1), None, x_THK.flatten(0, 1), weight_K, eps, weight_grad
    )
    return dx.view(x_THK.shape), dweight_K
