"""Per-head RMSNorm and rotary embedding. T tokens, H heads, K head width, P positions, J <= K / 2.

C cells of a KV cache, G key-value heads, X = H + 2G.
"""

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops.reference.norm import normalize, rms_norm, rms_norm_backward


def position_error(rows: int) -> InputError:
    return InputError(f"qk_norm_rope: positions_T must lie in [0, {rows}), the rows of the tables")


def cell_error(cells: int) -> InputError:
    return InputError(f"rope_into_cache: cells_T must lie in [0, {cells}), the cells of the cache")


def _rotate(x_THK: Tensor, cos_TJ: Tensor, sin_TJ: Tensor) -> Tensor:
    """Turn each pair of lanes (j, j + J), in fp32. Lanes from 2 J on stay as they are."""
    pairs = cos_TJ.shape[1]
    low_THJ, high_THJ, rest = x_THK.split([pairs, pairs, x_THK.shape[2] - 2 * pairs], -1)
    cos_T1J, sin_T1J = cos_TJ[:, None], sin_TJ[:, None]
    new_low_THJ = (low_THJ * cos_T1J).addcmul_(high_THJ, sin_T1J, value=-1)
    return torch.cat([new_low_THJ, (high_THJ * cos_T1J).addcmul_(low_THJ, sin_T1J), rest], -1)


def qk_norm_rope(
    x_THK: Tensor, weight_K: Tensor | None, positions_T: Tensor, cos_PJ: Tensor, sin_PJ: Tensor, eps: float
) -> Tensor:
    if positions_T.is_cpu and ((positions_T < 0) | (positions_T >= len(cos_PJ))).any():  # a GPU never waits
        raise position_error(len(cos_PJ))
    if weight_K is not None:
        x_THK = rms_norm(x_THK, weight_K, eps)
    return _rotate(x_THK, cos_PJ[positions_T], sin_PJ[positions_T]).to(x_THK.dtype).contiguous()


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
    if cells_T.is_cpu and ((cells_T < 0) | (cells_T >= len(keys_CGK))).any():
        raise cell_error(len(keys_CGK))
    key_heads, angles = keys_CGK.shape[1], (positions_T, cos_PJ, sin_PJ, eps)
    heads = qkv_TXK.shape[1] - key_heads * (1 if values_from_keys else 2)
    q_THK, k_TGK, v_TGK = qkv_TXK[:, :heads], qkv_TXK.narrow(1, heads, key_heads), qkv_TXK[:, -key_heads:]
    if normalizes_values:
        v_TGK = normalize(v_TGK, eps)[0].to(v_TGK.dtype)
    keys_CGK.index_copy_(0, cells_T, qk_norm_rope(k_TGK, k_weight_K, *angles))
    values_CGK.index_copy_(0, cells_T, v_TGK)
    return qk_norm_rope(q_THK, q_weight_K, *angles)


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
    """Gradients of x and of the weight. Without a weight, x is not needed."""
    dx_THK = _rotate(grad_THK, cos_PJ[positions_T], -sin_PJ[positions_T])
    if x_THK is None or weight_K is None:
        return dx_THK.to(grad_THK.dtype).contiguous(), grad_THK.new_empty(0)
    dx, dweight_K = rms_norm_backward(
        dx_THK.flatten(0, 1), None, x_THK.flatten(0, 1), weight_K, eps, weight_grad
    )
    return dx.view(x_THK.shape), dweight_K
