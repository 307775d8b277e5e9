"""Per-head RMSNorm and rotary embedding. T tokens, H heads, K head width, P positions, J <= K / 2.

C cells of a KV cache, G key-value heads, X = H + 2G.
"""

from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops import autocast
from canvasanneal.ops.reference import rope as reference
from canvasanneal.ops.registry import check_dtype, check_floats, check_shapes, define, empty_as


def _fake_backward(grad_THK: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    weight_grad = args[-1]
    return empty_as(grad_THK), grad_THK.new_empty(grad_THK.shape[2] if weight_grad else 0)


def _fake_queries(qkv_TXK: Tensor, *rest: Any) -> Tensor:
    *_, values_CGK, values_from_keys, _ = rest
    return empty_as(qkv_TXK[:, values_CGK.shape[1] * (1 if values_from_keys else 2) :])


_into_cache = define(reference.rope_into_cache, _fake_queries, mutates=("keys_CGK", "values_CGK"))
_forward = define(reference.qk_norm_rope, empty_as)
_backward = define(reference.qk_norm_rope_backward, _fake_backward)


def qk_norm_rope(
    x_THK: Tensor, weight_K: Tensor | None, positions_T: Tensor, cos_PJ: Tensor, sin_PJ: Tensor, eps: float
) -> Tensor:
    """`rms_norm` of each head (if there is a weight), then a rotation of lanes j and j + J in fp32.

    Lanes from 2 J on are normalised and not rotated, which is partial RoPE. x may be a view into a fused QKV
    product. Positions must lie in [0, P). The tables get no gradient.
    """
    op = "qk_norm_rope"
    x_THK, weight_K = autocast.widest(x_THK, weight_K)
    cos_PJ, sin_PJ = autocast.fp32(cos_PJ, sin_PJ)
    sizes = check_shapes(
        op, x_THK=x_THK, weight_K=weight_K, positions_T=positions_T, cos_PJ=cos_PJ, sin_PJ=sin_PJ
    )
    check_floats(op, x_THK, weight_K)
    _check_angles(op, sizes, positions_T, cos_PJ, sin_PJ)
    return _forward(x_THK, weight_K, positions_T.long(), cos_PJ, sin_PJ, eps)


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
    values_from_keys: bool = False,
    normalizes_values: bool = False,
) -> Tensor:
    """The queries after `qk_norm_rope`. The keys after it, and the values, go to `cells_T` of a KV cache.

    One launch does it all, for the sampler: there is no gradient. The heads are q's, then k's, then v's.
    With `values_from_keys` there are none of v's, and k's serve as they come. `normalizes_values` gives the
    values an RMSNorm with no weight. A cell that several tokens name is left with some mixture of theirs.
    """
    op = "rope_into_cache"
    sizes = check_shapes(
        op, qkv_TXK=qkv_TXK, q_weight_K=q_weight_K, k_weight_K=k_weight_K, positions_T=positions_T,
        cos_PJ=cos_PJ, sin_PJ=sin_PJ, cells_T=cells_T, keys_CGK=keys_CGK, values_CGK=values_CGK,
    )  # fmt: skip
    check_floats(op, qkv_TXK, q_weight_K, k_weight_K, keys_CGK, values_CGK)
    check_dtype(op, torch.int64, cells_T=cells_T)
    _check_angles(op, sizes, positions_T, cos_PJ, sin_PJ)
    if sizes["X"] <= sizes["G"] * (1 if values_from_keys else 2):
        raise InputError(
            f"{op}: {sizes['X']} heads leave no queries beside {sizes['G']} of keys and of values"
        )
    if not keys_CGK[:1].is_contiguous() or keys_CGK.stride() != values_CGK.stride():
        raise InputError(f"{op}: the cache must be contiguous within a cell, since it is written in place")
    weights, cache = (q_weight_K, k_weight_K), (cells_T, keys_CGK, values_CGK)
    inputs = qkv_TXK, *weights, positions_T.long(), cos_PJ, sin_PJ, eps
    return _into_cache(*inputs, *cache, values_from_keys, normalizes_values)


def _check_angles(
    op: str, sizes: dict[str, int], positions_T: Tensor, cos_PJ: Tensor, sin_PJ: Tensor
) -> None:
    check_dtype(op, torch.float32, cos_PJ=cos_PJ, sin_PJ=sin_PJ)
    if not 0 < 2 * sizes["J"] <= sizes["K"]:
        raise InputError(f"{op}: tables have width {sizes['J']}; it must be from 1 to half of {sizes['K']}")
    if positions_T.is_floating_point():
        raise InputError(f"{op}: positions_T must hold integers, not {positions_T.dtype}")


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x_THK, weight_K, *tables, ctx.eps = inputs
    ctx.save_for_backward(None if weight_K is None else x_THK, weight_K, *tables)


def _gradients(ctx: Any, grad_THK: Tensor) -> tuple:
    wanted = ctx.needs_input_grad[1]
    dx_THK, dweight_K = _backward(grad_THK, *ctx.saved_tensors, ctx.eps, wanted)
    return dx_THK, dweight_K if wanted else None, None, None, None, None


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
