"""Shapes: R rows, C logits for the tokens from `first` on, N spans of S tokens in the whole vocabulary.

A token's gap is its capped logit less the row's peak so far, over the temperature. Its weight is exp(gap).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from canvasanneal.kernels.constants import FAINTEST, SPAN
from canvasanneal.ops.reference.logprobs import capped
from canvasanneal.ops.reference.sampling import pick


class Tally(NamedTuple):
    """What is kept of the chunks so far. csrc/linear_draw.cpp has the same fields."""

    best_R: Tensor  # the highest logit, before the cap
    argmax_R: Tensor
    decay_R: Tensor  # the factor by which the last chunk's peak lowered all earlier weights
    peaks_RN: Tensor  # the capped logit from which the span's gaps were taken
    masses_RN: Tensor  # Σ weight
    moments_RN: Tensor  # Σ weight · gap
    tokens_RN: Tensor  # the token that is drawn if the span is
    gaps_RN: Tensor  # that token's gap

    @classmethod
    def start(cls, rows: int, vocab: int, device: torch.device) -> "Tally":
        lowest = torch.finfo(torch.float32).min  # so that -inf less the peak is not NaN
        best_R = torch.full((rows,), lowest, dtype=torch.float32, device=device)
        peaks_RN, masses_RN, moments_RN, gaps_RN = best_R.new_empty(4, rows, -(-vocab // SPAN))
        argmax_R, tokens_RN = (torch.zeros_like(x, dtype=torch.int64) for x in (best_R, gaps_RN))
        decay_R = torch.empty_like(best_R)
        return cls(best_R, argmax_R, decay_R, peaks_RN, masses_RN, moments_RN, tokens_RN, gaps_RN)


def weigh_chunk(
    logits_RC: Tensor, first: int, bits_R: Tensor, scale_R: Tensor, softcap: float, tally: Tally
) -> None:
    """Add contiguous logits to the tally, and overwrite them with their weights. `first` begins a span."""

    def weigh(gaps: Tensor) -> Tensor:
        return gaps.exp().masked_fill(gaps <= FAINTEST, 0)

    best_R, argmax_R = logits_RC.float().max(1)
    tally.argmax_R.copy_((first + argmax_R).where(best_R > tally.best_R, tally.argmax_R))
    old_peak_R = capped(tally.best_R.clone(), softcap)
    peak_R = capped(tally.best_R.copy_(best_R.maximum(tally.best_R)), softcap)
    tally.decay_R.copy_(weigh(((old_peak_R - peak_R) * scale_R).clamp_max(0)))

    gaps_RC = ((capped(logits_RC.float(), softcap) - peak_R[:, None]) * scale_R[:, None]).clamp(FAINTEST, 0)
    weights_RC = weigh(gaps_RC)
    spans = zip(gaps_RC.split(SPAN, 1), weights_RC.split(SPAN, 1), strict=True)
    for span, (gaps_RS, weights_RS) in enumerate(spans, first // SPAN):
        drawn_R = pick(weights_RS, bits_R)
        tally.peaks_RN[:, span] = peak_R
        tally.masses_RN[:, span] = weights_RS.sum(1)
        tally.moments_RN[:, span] = (weights_RS * gaps_RS).sum(1)
        tally.tokens_RN[:, span] = span * SPAN + drawn_R
        tally.gaps_RN[:, span] = gaps_RS.gather(1, drawn_R[:, None])[:, 0]
    logits_RC.copy_(weights_RC)


def add_embeddings(sum_RD: Tensor, decay_R: Tensor, weights_RC: Tensor, table_CD: Tensor) -> None:
    """Make the fp32 sum into sum · decay + weights @ table."""
    torch.addcmul(weights_RC @ table_CD, sum_RD, decay_R[:, None], out=sum_RD)
