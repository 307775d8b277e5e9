"""Residual sum and RMSNorm in one pass. T tokens, S slots, D hidden width, P programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.constants import padded
from canvasanneal.kernels.launch import on_device, row_tile
from canvasanneal.kernels.quantize import empty_quantized, store_quantized
from canvasanneal.kernels.slot_sum import sum_slots

MAX_PARTIALS = 1024  # programs that each sum a share of a weight's gradient: enough to fill an H100


@triton.jit(do_not_specialize=["tokens"])
def _norm_kernel(
    x_ptr, slot_weights_ptr, shared_ptr, residual_ptr, weight_ptr, out_ptr, sum_ptr, values_ptr, scales_ptr,
    tokens, eps, S: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    dtype = out_ptr.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    offsets, inside = rows * D + lanes, (rows < tokens) & (lanes < D)
    # Each step is rounded as it would be in a kernel of its own.
    if slot_weights_ptr is not None:
        x = sum_slots(x_ptr, slot_weights_ptr, rows, lanes, inside, tokens, S, D).to(dtype).to(tl.float32)
    else:
        x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    if shared_ptr is not None:
        x = (x + tl.load(shared_ptr + offsets, inside, 0.0).to(tl.float32)).to(dtype).to(tl.float32)
    weight = tl.load(weight_ptr + lanes, lanes < D, 0.0).to(tl.float32)
    if residual_ptr is not None:
        total = (x + tl.load(residual_ptr + offsets, inside, 0.0).to(tl.float32)).to(dtype)
        tl.store(sum_ptr + offsets, total, inside)
        x = total.to(tl.float32)
    unit = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
    out = (unit.to(dtype).to(tl.float32) * weight).to(dtype)
    tl.store(out_ptr + offsets, out, inside)
    if values_ptr is not None:
        store_quantized(out.to(tl.float32), values_ptr, scales_ptr, rows, tokens, D, ROWS, BLOCK)


@triton.jit(do_not_specialize=["tokens"])
def _norm_backward_kernel(
    grad_ptr, grad_sum_ptr, x_ptr, weight_ptr, dx_ptr, partials_ptr, tokens, eps,
    D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)[None, :]
    weight = tl.load(weight_ptr + lanes, lanes < D, 0.0).to(tl.float32)
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(program * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        offsets, inside = rows * D + lanes, (rows < tokens) & (lanes < D)
        x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + offsets, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
        unit, pulled = x * scale, grad * weight
        dx = scale * (pulled - unit * (tl.sum(pulled * unit, 1, keep_dims=True) / D))
        if grad_sum_ptr is not None:
            dx += tl.load(grad_sum_ptr + offsets, inside, 0.0).to(tl.float32)
        tl.store(dx_ptr + offsets, dx.to(dx_ptr.dtype.element_ty), inside)
        dweight += tl.where(inside, grad * unit, 0.0)  # rows past the end are 0 · inf if eps is 0
    if partials_ptr is not None:
        tl.store(partials_ptr + program * D + lanes, tl.sum(dweight, 0, keep_dims=True), lanes < D)


def _normalize(
    terms: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    weight_D: Tensor,
    sum_TD: Tensor | None,
    eps: float,
    quantized: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`terms` are x, the weights of its slots, the shared experts' output and the residual."""
    x = terms[0]
    tokens, slots, width = x.shape[0], x.shape[1] if x.ndim == 3 else 1, x.shape[-1]
    out_TD, tile = x.new_empty(tokens, width), row_tile(width if quantized is None else padded(width))
    with on_device(x):
        _norm_kernel[(triton.cdiv(tokens, tile["ROWS"]),)](
            *(None if term is None else term.contiguous() for term in terms), weight_D.contiguous(),
            out_TD, sum_TD, *(quantized or (None, None)), tokens, eps, slots, width, **tile,
        )  # fmt: skip
    return out_TD


def rms_norm(x_TD: Tensor, weight_D: Tensor, eps: float) -> Tensor:
    return _normalize((x_TD, None, None, None), weight_D, None, eps)


def add_rms_norm(x_TD: Tensor, residual_TD: Tensor, weight_D: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    sum_TD = x_TD.new_empty(x_TD.shape)
    return _normalize((x_TD, None, None, residual_TD), weight_D, sum_TD, eps), sum_TD


def fused_rms_norm(
    x: Tensor,
    weights_TS: Tensor | None,
    shared_TD: Tensor | None,
    residual_TD: Tensor,
    weight_D: Tensor,
    eps: float,
    quantizes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    terms, sum_TD = (x, weights_TS, shared_TD, residual_TD), x.new_empty(residual_TD.shape)
    quantized = empty_quantized(sum_TD if quantizes else sum_TD[:0])
    return _normalize(terms, weight_D, sum_TD, eps, quantized if quantizes else None), sum_TD, *quantized


def rms_norm_backward(
    grad_TD: Tensor, grad_sum_TD: Tensor | None, x_TD: Tensor, weight_D: Tensor, eps: float, weight_grad: bool
) -> tuple[Tensor, Tensor]:
    tokens, width = x_TD.shape
    dx_TD, tile = x_TD.new_empty(x_TD.shape), row_tile(width)
    programs = min(triton.cdiv(tokens, tile["ROWS"]), MAX_PARTIALS)
    partials_PD = x_TD.new_empty(programs, width, dtype=torch.float32) if weight_grad else None
    with on_device(x_TD):
        _norm_backward_kernel[(programs,)](
            grad_TD.contiguous(), None if grad_sum_TD is None else grad_sum_TD.contiguous(),
            x_TD.contiguous(), weight_D.contiguous(), dx_TD, partials_PD, tokens, eps, width, **tile,
        )  # fmt: skip
    return dx_TD, x_TD.new_empty(0) if partials_PD is None else partials_PD.sum(0).to(x_TD.dtype)
