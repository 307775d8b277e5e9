"""Shapes: R = A·B rows, V vocabulary in N spans of S tokens; B canvases of L positions.

A draw picks a span by its mass and then a token inside it, so it needs two uniform numbers where Gumbel
noise needs V. Every back end uses these spans and this hash, and so draws the same tokens up to rounding.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from canvasanneal.kernels.constants import SPAN


def draw(
    logits_ABV: Tensor, keys_R: Tensor, temperature_R: Tensor, active_R: Tensor, mask_id: int
) -> tuple[Tensor, Tensor, Tensor]:
    logits_RV = logits_ABV.flatten(0, 1).float()
    rows, vocab = logits_RV.shape
    allowed_RV = logits_RV.masked_fill(torch.arange(vocab, device=keys_R.device) == mask_id, -math.inf)
    best_R, greedy_R = allowed_RV.max(1)

    weights_RV = ((allowed_RV - best_R[:, None]) / temperature_R[:, None]).exp()
    span = min(SPAN, vocab)
    weights_RNS = F.pad(weights_RV, (0, -vocab % span)).unflatten(1, (-1, span))
    for_span_R, for_token_R = _uniforms(keys_R)
    span_R = _pick(weights_RNS.sum(2), for_span_R)
    sampled_R = span_R * span + _pick(
        weights_RNS[torch.arange(rows, device=keys_R.device), span_R], for_token_R
    )

    tokens_R = sampled_R.where(temperature_R > 0, greedy_R).where(best_R.isfinite(), int(mask_id == 0))
    gaps_RV = logits_RV - logits_RV.amax(1, keepdim=True)
    log_confidence_R, logprob_R = (
        x_RV.log_softmax(1).gather(1, tokens_R[:, None])[:, 0].where(active_R, -math.inf)
        for x_RV in (logits_RV, gaps_RV / temperature_R.where(temperature_R > 0, 1)[:, None])
    )
    return tokens_R.where(active_R, mask_id), log_confidence_R, logprob_R


def commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    log_confidence_BL: Tensor,
    k_B: Tensor,
    mask_id: int,
    log_threshold: float | None,
) -> Tensor:
    masked_BL = tokens_BL == mask_id
    score_BL = log_confidence_BL.masked_fill(log_confidence_BL.isnan(), -math.inf)
    order_BL = score_BL.argsort(dim=1, descending=True, stable=True)
    rank_BL = torch.empty_like(order_BL).scatter_(1, order_BL, masked_BL.gather(1, order_BL).cumsum(1) - 1)
    if log_threshold is not None:
        rank_BL = torch.where((rank_BL == 0) | (score_BL >= log_threshold), 0, k_B[:, None])
    return drawn_BL.where(masked_BL & (rank_BL < k_B[:, None]), tokens_BL)


def _uniforms(keys_R: Tensor) -> tuple[Tensor, Tensor]:
    """Two 24-bit numbers in [0, 1) from output number `key` of SplitMix64."""

    def fold(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))

    bits_R = (keys_R + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits_R = fold(bits_R, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits_R = fold(fold(bits_R, 27) * (0x94D049BB133111EB - 2**64), 31)
    return ((bits_R >> 40) & 0xFFFFFF) / 2**24, (bits_R & 0xFFFFFF) / 2**24


def _pick(weights_RN: Tensor, uniform_R: Tensor) -> Tensor:
    """The first entry whose running sum passes `uniform` of the total."""
    running_RN = weights_RN.double().cumsum(1)
    return (running_RN <= uniform_R[:, None] * running_RN[:, -1:]).sum(1)
