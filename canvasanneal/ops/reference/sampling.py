"""Shapes: R = A·B rows, V vocabulary in N spans of S tokens; B canvases of L positions.

A draw picks a span by its mass and then a token inside it, so it needs two uniform numbers where Gumbel
noise needs V. Every back end uses these spans and this hash, and so draws the same tokens up to rounding.

Top-p needs no sort. A token is in the nucleus if the better tokens hold less than p of the mass. If the one
drawn is not, the nucleus lies among those better tokens, so the draw is repeated among them: at most
1 + ln(1 / p) draws on average.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from canvasanneal.kernels.constants import SPAN


def draw(
    logits_ABV: Tensor,
    keys_R: Tensor,
    temperature_R: Tensor,
    top_p_R: Tensor,
    top_k_R: Tensor,
    active_R: Tensor,
    mask_id: int,
    remasking: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    logits_RV = logits_ABV.flatten(0, 1).float()
    is_mask_V = torch.arange(logits_RV.shape[1], device=keys_R.device) == mask_id
    allowed_RV = logits_RV.masked_fill(is_mask_V, -math.inf)
    best_R, greedy_R = allowed_RV.max(1)
    weights_RV = ((allowed_RV - best_R[:, None]) / temperature_R[:, None]).exp()
    sampled_R = _truncated_draw(allowed_RV, weights_RV, keys_R, top_p_R, top_k_R)
    tokens_R = sampled_R.where(temperature_R > 0, greedy_R).where(best_R.isfinite(), int(mask_id == 0))

    gaps_RV = (logits_RV - logits_RV.amax(1, keepdim=True)).where(best_R[:, None].isfinite(), math.nan)
    score_R, logprob_R = (
        x_RV.log_softmax(1).gather(1, tokens_R[:, None])[:, 0]
        for x_RV in (gaps_RV, gaps_RV / temperature_R.where(temperature_R > 0, 1)[:, None])
    )
    probabilities_RV = gaps_RV.softmax(1)
    entropy_R = torch.special.entr(probabilities_RV).sum(1)
    if remasking == "entropy":
        score_R = -entropy_R
    elif remasking == "margin":
        first_R, second_R = F.pad(probabilities_RV.masked_fill(is_mask_V, 0), (0, 1)).topk(2).values.T
        score_R = first_R - second_R
    elif remasking == "random":
        score_R = _uniform(splitmix64(~keys_R) >> 40).where(~score_R.isnan(), math.nan)
    return (
        tokens_R.where(active_R, mask_id),
        score_R.where(active_R, -math.inf),
        logprob_R.where(active_R, -math.inf),
        entropy_R.where(active_R, 0),
    )


def commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    score_BL: Tensor,
    k_B: Tensor,
    mask_id: int,
    log_threshold: float | None,
    log_editing: float,
) -> Tensor:
    masked_BL = tokens_BL == mask_id
    score_BL = score_BL.masked_fill(score_BL.isnan(), -math.inf)
    order_BL = score_BL.argsort(dim=1, descending=True, stable=True)
    rank_BL = torch.empty_like(order_BL).scatter_(1, order_BL, masked_BL.gather(1, order_BL).cumsum(1) - 1)
    if log_threshold is not None:
        rank_BL = torch.where((rank_BL == 0) | (score_BL >= log_threshold), 0, k_B[:, None])
    return drawn_BL.where(torch.where(masked_BL, rank_BL < k_B[:, None], score_BL > log_editing), tokens_BL)


def _truncated_draw(
    logits_RV: Tensor, weights_RV: Tensor, keys_R: Tensor, top_p_R: Tensor, top_k_R: Tensor
) -> Tensor:
    k_R1 = top_k_R.where(top_k_R < logits_RV.shape[1], 0)[:, None]
    if k_R1.any():
        floor_R1 = logits_RV.topk(int(k_R1.max())).values.gather(1, (k_R1 - 1).clamp(min=0))
        weights_RV = weights_RV.where((logits_RV >= floor_R1) | (k_R1 == 0), 0)
    bits_R, nucleus_R, pending_R = splitmix64(keys_R), top_p_R * weights_RV.sum(1), top_p_R < 1
    tokens_R = _by_spans(weights_RV, bits_R)
    while pending_R.any():
        weights_RV = weights_RV.where(logits_RV > logits_RV.gather(1, tokens_R[:, None]), 0)
        better_R, bits_R = weights_RV.sum(1), splitmix64(bits_R)
        pending_R = pending_R & (better_R >= nucleus_R) & (better_R > 0)
        tokens_R[pending_R] = _by_spans(weights_RV[pending_R], bits_R[pending_R])
    return tokens_R


def _by_spans(weights_RV: Tensor, bits_R: Tensor) -> Tensor:
    (rows, vocab), span = weights_RV.shape, min(SPAN, weights_RV.shape[1])
    weights_RNS = F.pad(weights_RV, (0, -vocab % span)).unflatten(1, (-(-vocab // span), span))
    span_R = pick(weights_RNS.sum(2), bits_R >> 40)
    return span_R * span + pick(weights_RNS[torch.arange(rows, device=bits_R.device), span_R], bits_R)


def splitmix64(keys_R: Tensor) -> Tensor:
    """Output number `key` of SplitMix64."""

    def fold(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))

    bits_R = (keys_R + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits_R = fold(bits_R, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return fold(fold(bits_R, 27) * (0x94D049BB133111EB - 2**64), 31)


def _uniform(bits_R: Tensor) -> Tensor:
    """The low 24 bits, as a number in [0, 1)."""
    return (bits_R & 0xFFFFFF).float() / 2**24


def pick(weights_RN: Tensor, bits_R: Tensor) -> Tensor:
    """The first entry whose running sum passes a uniform share of the total, or 0 if none does."""
    running_RN = weights_RN.double().cumsum(1)
    return (running_RN <= _uniform(bits_R)[:, None] * running_RN[:, -1:]).sum(1) % weights_RN.shape[1]
