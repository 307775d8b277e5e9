"""Packed non-causal attention.

T queries, U keys, H heads, G key heads, K head width. A batch has B sequences of Q queries and L keys.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from canvasanneal.errors import InputError

_MAX_SCORES = 1 << 22  # of one batch: the backward pass holds them all


def bounds_error(queries: int, keys: int) -> InputError:
    return InputError(
        f"attention: cu_q must rise from 0 to the {queries} queries, and cu_k to the {keys} keys"
    )


def _batches(
    q_THK: Tensor, k_UGK: Tensor, cu_q: Tensor, cu_k: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Sequences with equally many keys, as (query rows_BQ, which of those are not padding, key rows_BL)."""
    q_bounds, k_bounds, heads = cu_q.tolist(), cu_k.tolist(), q_THK.shape[1]
    for bounds, end in (q_bounds, len(q_THK)), (k_bounds, len(k_UGK)):
        if bounds[:1] != [0] or bounds[-1] != end or bounds != sorted(bounds):
            raise bounds_error(len(q_THK), len(k_UGK))
    by_length = defaultdict(list)
    for (q0, q1), (k0, k1) in zip(pairwise(q_bounds), pairwise(k_bounds), strict=True):
        if q1 > q0 and k1 > k0 and q_THK.numel():
            by_length[k1 - k0].append((q0, q1, k0))
    for keys, spans in by_length.items():
        queries = max(q1 - q0 for q0, q1, _ in spans)
        size = max(1, _MAX_SCORES // (heads * queries * keys))
        for spans_B3 in torch.tensor(spans, device=cu_q.device).split(size):
            first_B1, end_B1, first_key_B1 = spans_B3.split(1, 1)
            rows_BQ = first_B1 + torch.arange(queries, device=cu_q.device)
            yield (
                rows_BQ.minimum(end_B1 - 1),
                rows_BQ < end_B1,
                first_key_B1 + torch.arange(keys, device=cu_q.device),
            )


def _take(x_THK: Tensor, rows_BQ: Tensor) -> Tensor:
    """[B, H, Q, K]"""
    return x_THK.index_select(0, rows_BQ.flatten()).unflatten(0, rows_BQ.shape).transpose(1, 2)


def attention(q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, cu_q: Tensor, cu_k: Tensor) -> Tensor:
    out_THK = q_THK.new_zeros(q_THK.shape)
    for rows_BQ, real_BQ, keys_BL in _batches(q_THK, k_UGK, cu_q, cu_k):
        q_BHQK, k_BGLK = _take(q_THK, rows_BQ), _take(k_UGK, keys_BL)
        out_BHQK = scaled_dot_product_attention(q_BHQK, k_BGLK, _take(v_UGK, keys_BL), enable_gqa=True)
        # Torch takes a query whose scores are all NaN for one without keys, and gives it zeros.
        spoilt_BG11 = k_BGLK.sum(3, keepdim=True, dtype=torch.float32).isnan().any(2, keepdim=True)
        spoilt_BH11 = spoilt_BG11.repeat_interleave(q_BHQK.shape[1] // k_BGLK.shape[1], 1)
        spoilt_BHQ1 = spoilt_BH11 | ~q_BHQK.sum(3, keepdim=True, dtype=torch.float32).isfinite()
        out_BHQK.masked_fill_(spoilt_BHQ1, torch.nan)
        out_THK.index_copy_(0, rows_BQ[real_BQ], out_BHQK.transpose(1, 2)[real_BQ])
    return out_THK


def attention_backward(
    grad_THK: Tensor, q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, cu_q: Tensor, cu_k: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dq_THK, dk_UGK, dv_UGK = (x.new_zeros(x.shape) for x in (q_THK, k_UGK, v_UGK))
    _, heads, width = q_THK.shape
    for rows_BQ, real_BQ, keys_BL in _batches(q_THK, k_UGK, cu_q, cu_k):
        # M: the queries of all heads that share a key head.
        k_BGLK, v_BGLK = (_take(x, keys_BL).float().contiguous() for x in (k_UGK, v_UGK))
        folded = *k_BGLK.shape[:2], -1, width
        q_BGMK = _take(q_THK, rows_BQ).float().reshape(folded) * width**-0.5
        grad_BGMK = (
            _take(grad_THK, rows_BQ).float().masked_fill_(~real_BQ[:, None, :, None], 0).reshape(folded)
        )
        p_BGML = (q_BGMK @ k_BGLK.mT).softmax(-1)
        dscore_BGML = (grad_BGMK @ v_BGLK.mT).mul_(p_BGML)
        dscore_BGML.addcmul_(p_BGML, dscore_BGML.sum(-1, keepdim=True), value=-1)
        dq_BHQK = (dscore_BGML @ k_BGLK).mul_(width**-0.5).view(len(rows_BQ), heads, -1, width)
        dq_THK.index_copy_(0, rows_BQ[real_BQ], dq_BHQK.transpose(1, 2)[real_BQ].to(dq_THK.dtype))
        for out_UGK, d_BGLK in (dk_UGK, dscore_BGML.mT @ q_BGMK), (dv_UGK, p_BGML.mT @ grad_BGMK):
            out_UGK.index_copy_(0, keys_BL.flatten(), d_BGLK.transpose(1, 2).flatten(0, 1).to(out_UGK.dtype))
    return dq_THK, dk_UGK, dv_UGK
