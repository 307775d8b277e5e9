"""Launchers for csrc/route.cpp. T tokens, E experts, S slots."""

import torch
from torch import Tensor

from canvasanneal.kernels.constants import TINY
from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.strides import strided


def route(logits_TE: Tensor, top_k: int, renormalize: bool, scales_E: Tensor | None) -> tuple[Tensor, Tensor]:
    weights_TS = logits_TE.new_empty(logits_TE.shape[0], top_k, dtype=torch.float32)
    experts_TS = torch.empty_like(weights_TS, dtype=torch.int64)
    sizes = *logits_TE.shape, top_k
    weighting = renormalize, None if scales_E is None else scales_E.contiguous()
    call("route", logits_TE.dtype, *strided(logits_TE), *sizes, *weighting, weights_TS, experts_TS)
    return weights_TS, experts_TS


def group_route(
    logits_TE: Tensor,
    bias_E: Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    weights_TS = logits_TE.new_empty(logits_TE.shape[0], top_k, dtype=torch.float32)
    experts_TS = torch.empty_like(weights_TS, dtype=torch.int64)
    inputs, sizes = (*strided(logits_TE), bias_E.contiguous()), (*logits_TE.shape, top_k, groups, top_groups)
    weighting = renormalize, float(scale), TINY
    call("group_route", logits_TE.dtype, *inputs, *sizes, *weighting, weights_TS, experts_TS)
    return weights_TS, experts_TS


def group_route_backward(
    logits_TE: Tensor, experts_TS: Tensor, grad_TS: Tensor, renormalize: bool, scale: float
) -> Tensor:
    dlogits_TE = logits_TE.new_empty(logits_TE.shape)
    inputs = *strided(logits_TE), experts_TS.contiguous(), grad_TS.contiguous()
    sizes = *logits_TE.shape, experts_TS.shape[1]
    call(
        "group_route_backward", logits_TE.dtype, *inputs, *sizes, renormalize, float(scale), TINY, dlogits_TE
    )
    return dlogits_TE
