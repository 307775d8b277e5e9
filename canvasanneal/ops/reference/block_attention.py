"""Attention over ranges of keys.

T queries, U keys, H heads, G key heads, R = H / G, K head width, S ranges a query. A chunk has Q queries,
which see L keys between them. `lse` is the log-sum-exp of a query's scaled scores, or 0 if it has none.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from canvasanneal.errors import InputError

_CHUNK = 128  # queries whose scores exist at once


def span_error(keys: int) -> InputError:
    return InputError(f"block_attention: spans_TS2 has a range outside the {keys} keys")


def _chunks(spans_TS2: Tensor, keys: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """(Some queries, the keys_L that any of them sees, visible_QL, scale). The other keys may hold NaN."""
    spans_TS2 = spans_TS2.masked_fill(spans_TS2[..., :1] >= spans_TS2[..., 1:], 0)
    if ((spans_TS2 < 0) | (spans_TS2 > keys)).any():
        raise span_error(keys)
    for first in range(0, len(spans_TS2), _CHUNK):
        rows = slice(first, first + _CHUNK)
        start_QS, end_QS = spans_TS2[rows].unbind(2)
        opened, closed = (x.flatten().bincount(minlength=keys + 1) for x in (start_QS, end_QS))
        keys_L = (opened - closed).cumsum(0).nonzero()[:, 0]
        yield rows, keys_L, ((start_QS[..., None] <= keys_L) & (keys_L < end_QS[..., None])).any(1)


def _scores(q_QGRK: Tensor, k_LGK: Tensor, visible_QL: Tensor, scale: float) -> Tensor:
    """[Q, G, R, L]"""
    scores_QGRL = torch.einsum("qgrk,lgk->qgrl", q_QGRK, k_LGK) * scale
    return scores_QGRL.masked_fill_(~visible_QL[:, None, None], -torch.inf)


def block_attention(
    q_THK: Tensor, k_UGK: Tensor, v_UGK: Tensor, spans_TS2: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out_THK, lse_TH = q_THK.new_empty(q_THK.shape), q_THK.new_empty(q_THK.shape[:2], dtype=torch.float32)
    for rows, keys_L, visible_QL in _chunks(spans_TS2, len(k_UGK)):
        q_QGRK = q_THK[rows].float().unflatten(1, (k_UGK.shape[1], -1))
        scores_QGRL = _scores(q_QGRK, k_UGK[keys_L].float(), visible_QL, scale)
        lse_QGR = scores_QGRL.logsumexp(3).masked_fill_(~visible_QL.any(1)[:, None, None], 0)
        p_QGRL = (scores_QGRL - lse_QGR[..., None]).exp_()
        out_THK[rows] = torch.einsum("qgrl,lgk->qgrk", p_QGRL, v_UGK[keys_L].float()).flatten(1, 2)
        lse_TH[rows] = lse_QGR.flatten(1)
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
    dq_THK = q_THK.new_empty(q_THK.shape)
    dk_UGK, dv_UGK = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k_UGK, v_UGK))
    for rows, keys_L, visible_QL in _chunks(spans_TS2, len(k_UGK)):
        q_QGRK, grad_QGRK, out_QGRK, lse_QGR = (
            x[rows].float().unflatten(1, (k_UGK.shape[1], -1)) for x in (q_THK, grad_THK, out_THK, lse_TH)
        )
        k_LGK, v_LGK = k_UGK[keys_L].float(), v_UGK[keys_L].float()
        p_QGRL = (_scores(q_QGRK, k_LGK, visible_QL, scale) - lse_QGR[..., None]).exp_()
        dp_QGRL = torch.einsum("qgrk,lgk->qgrl", grad_QGRK, v_LGK)
        dscore_QGRL = p_QGRL * (dp_QGRL - (grad_QGRK * out_QGRK).sum(3, keepdim=True)) * scale
        dq_THK[rows] = torch.einsum("qgrl,lgk->qgrk", dscore_QGRL, k_LGK).flatten(1, 2)
        dk_UGK[keys_L] += torch.einsum("qgrl,qgrk->lgk", dscore_QGRL, q_QGRK)
        dv_UGK[keys_L] += torch.einsum("qgrl,qgrk->lgk", p_QGRL, grad_QGRK)
    return dq_THK, dk_UGK.to(k_UGK.dtype), dv_UGK.to(v_UGK.dtype)
