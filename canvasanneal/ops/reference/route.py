"""Top-k routing. T tokens, E experts, S slots (the experts a token uses), G groups of M experts."""

import torch
from torch import Tensor

from canvasanneal.kernels.constants import TINY


def route(logits_TE: Tensor, top_k: int, renormalize: bool, scales_E: Tensor | None) -> tuple[Tensor, Tensor]:
    logits_TE = logits_TE.float()
    # Ties are common in bf16, and topk leaves their order open.
    experts_TS = logits_TE.argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
    weights_TS = logits_TE.softmax(1).gather(1, experts_TS)
    if renormalize:
        weights_TS /= weights_TS.sum(1, keepdim=True)
    return weights_TS if scales_E is None else weights_TS * scales_E[experts_TS], experts_TS


def group_route(
    logits_TE: Tensor,
    bias_E: Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    scores_TE = logits_TE.float().sigmoid()
    biased_TGM = (scores_TE + bias_E).unflatten(1, (groups, -1))
    ranked_TG = biased_TGM.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
    dropped_TG = torch.ones_like(ranked_TG, dtype=torch.bool).scatter_(1, ranked_TG[:, :top_groups], False)
    open_TE = biased_TGM.masked_fill(dropped_TG[..., None], -torch.inf).flatten(1)
    experts_TS = open_TE.argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
    scores_TS = scores_TE.gather(1, experts_TS)
    return scores_TS * (scale / (scores_TS.sum(1, keepdim=True) + TINY) if renormalize else scale), experts_TS


def group_route_backward(
    logits_TE: Tensor, experts_TS: Tensor, grad_TS: Tensor, renormalize: bool, scale: float
) -> Tensor:
    scores_TS = logits_TE.gather(1, experts_TS).float().sigmoid()
    if renormalize:
        total_T1 = scores_TS.sum(1, keepdim=True) + TINY
        grad_TS = (grad_TS - (grad_TS * scores_TS).sum(1, keepdim=True) / total_T1) / total_T1
    pull_TS = scale * grad_TS * scores_TS * (1 - scores_TS)
    return logits_TE.new_zeros(logits_TE.shape).scatter_(1, experts_TS, pull_TS.to(logits_TE.dtype))
