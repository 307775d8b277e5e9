"""Launchers for the RMSNorm of csrc/norm.cpp. T tokens, S slots, D hidden width, C chunks of tokens."""

import math

import torch
from torch import Tensor

from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.strides import strided
from canvasanneal.ops.reference.grouped_linear import sum_slots
from canvasanneal.ops.reference.quantize import empty_quantized

CHUNK = 256  # fixed, so that the weight's gradient does not depend on the number of threads


def rms_norm(x_TD: Tensor, weight_D: Tensor, eps: float) -> Tensor:
    out_TD = x_TD.new_empty(x_TD.shape)
    inputs = *strided(x_TD), None, 0, weight_D.contiguous()
    call("rms_norm", x_TD.dtype, *inputs, *x_TD.shape, float(eps), out_TD, None, None, None)
    return out_TD


def add_rms_norm(
    x_TD: Tensor, residual_TD: Tensor, weight_D: Tensor, eps: float, quantized: tuple = (None, None)
) -> tuple[Tensor, Tensor]:
    out_TD, sum_TD = x_TD.new_empty(x_TD.shape), x_TD.new_empty(x_TD.shape)
    inputs = *strided(x_TD), *strided(residual_TD), weight_D.contiguous()
    call("rms_norm", x_TD.dtype, *inputs, *x_TD.shape, float(eps), out_TD, sum_TD, *quantized)
    return out_TD, sum_TD


def fused_rms_norm(
    x: Tensor,
    weights_TS: Tensor | None,
    shared_TD: Tensor | None,
    residual_TD: Tensor,
    weight_D: Tensor,
    eps: float,
    quantizes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x_TD = x if weights_TS is None else sum_slots(x, weights_TS)  # on a CPU the experts sum their own slots
    x_TD = x_TD if shared_TD is None else x_TD + shared_TD
    quantized = empty_quantized(x_TD if quantizes else x_TD[:0])
    return *add_rms_norm(
        x_TD, residual_TD, weight_D, eps, quantized if quantizes else (None, None)
    ), *quantized


def rms_norm_backward(
    grad_TD: Tensor, grad_sum_TD: Tensor | None, x_TD: Tensor, weight_D: Tensor, eps: float, weight_grad: bool
) -> tuple[Tensor, Tensor]:
    tokens, hidden = x_TD.shape
    dx_TD = x_TD.new_empty(tokens, hidden)
    parts_CD = x_TD.new_zeros(math.ceil(tokens / CHUNK), hidden, dtype=torch.float32) if weight_grad else None
    inputs = (None if x is None else x.contiguous() for x in (grad_TD, grad_sum_TD, x_TD, weight_D))
    call("rms_norm_backward", x_TD.dtype, *inputs, tokens, hidden, float(eps), CHUNK, dx_TD, parts_CD)
    return dx_TD, x_TD.new_empty(0) if parts_CD is None else parts_CD.sum(0).to(x_TD.dtype)
