"""Products of quantised rows on int8 tensor cores, with the letters of ops/reference/int8.py."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from canvasanneal.kernels.align import align
from canvasanneal.kernels.grouped_product import SORTED, Scales, gated_product, product, suits_tma
from canvasanneal.kernels.linear import update_product
from canvasanneal.kernels.quantize import quantize
from canvasanneal.kernels.slot_sum import slot_sum
from canvasanneal.kernels.tiles import Tile, product_tiles
from canvasanneal.kernels.tuning import band, launch_tuned
from canvasanneal.kernels.update import add_dense_update, part_starts

_BAND = tl.constexpr(8)  # tiles of rows that cross the weight together, so that both operands stay in L2


@triton.jit(do_not_specialize=["tokens"])
def _int8_linear_kernel(
    x, weight, x_scales_ptr, weight_scales_ptr, bias_ptr, low_ptr, b_ptr, out_ptr, tokens, scale,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr, SECOND: tl.constexpr,
    THIRD: tl.constexpr, TMA: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (OUTPUTS + BN - 1) // BN
    band, within = tl.program_id(0) // (_BAND * ACROSS), tl.program_id(0) % (_BAND * ACROSS)
    height = tl.minimum(tl.cdiv(tokens, BM) - band * _BAND, _BAND)
    top, left = (band * _BAND + within % height) * BM, within // height * BN
    rows, columns, terms = top + tl.arange(0, BM), left + tl.arange(0, BN), tl.arange(0, BK)
    # Spare rows and columns repeat the first ones, so loads need no mask.
    real_rows, real_columns = (rows % tokens).to(tl.int64), (columns % OUTPUTS).to(tl.int64)
    if not TMA:
        x_ptrs = x + real_rows[:, None] * INPUTS + terms[None, :]
        weight_ptrs = weight + real_columns[None, :] * INPUTS + terms[:, None]

    sums = tl.zeros((BM, BN), tl.int32)
    for k in range(0, INPUTS, BK):
        if TMA:
            x_tile, weight_tile = x.load([top, k]), weight.load([left, k]).T
        else:
            x_tile, weight_tile = tl.load(x_ptrs + k), tl.load(weight_ptrs + k)
        sums = tl.dot(x_tile, weight_tile, sums, out_dtype=tl.int32)

    dtype = out_ptr.dtype.element_ty
    total = sums.to(tl.float32) * tl.load(x_scales_ptr + real_rows)[:, None]
    total *= tl.load(weight_scales_ptr + real_columns)[None, :]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + real_columns).to(tl.float32)[None, :]
    if low_ptr is not None:
        total *= 1 / scale
        total = scale * add_dense_update(total, low_ptr, b_ptr, real_rows, left, OUTPUTS, RANK, SECOND, THIRD)
    out_ptrs = out_ptr + rows.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
    tl.store(out_ptrs, total.to(dtype), (rows < tokens)[:, None] & (columns < OUTPUTS)[None, :])


def int8_linear(
    x_TI: Tensor,
    values_TP: Tensor,
    scales_T: Tensor,
    weight_OP: Tensor,
    scales_O: Tensor,
    bias_O: Tensor | None,
    low_TL: Tensor | None,
    b_OK: Tensor | None,
    scale: float,
    widths: Sequence[int] = (),
) -> Tensor:
    if not scale:  # the kernel sums in units of it
        low_TL = b_OK = None
    if low_TL is not None and b_OK is not None and x_TI.dtype == torch.float32:  # not for tensor cores
        y_TO = int8_linear(x_TI, values_TP, scales_T, weight_OP, scales_O, bias_O, None, None, 0.0)
        return y_TO.add_(update_product(None, low_TL, b_OK, scale, widths))
    tokens, (outputs, inputs) = len(values_TP), weight_OP.shape
    values_TP, weight_OP = values_TP.contiguous(), weight_OP.contiguous()
    terms = [None if x is None else x.contiguous() for x in (scales_T, scales_O, bias_O, low_TL, b_OK)]
    out_TO, rank = x_TI.new_empty(tokens, outputs), 0 if b_OK is None else b_OK.shape[1]
    is_aligned, describe = suits_tma(values_TP) and suits_tma(weight_OP), TensorDescriptor.from_tensor

    def launch(tile: Tile) -> None:
        tma = tile.tma and is_aligned and tokens >= tile.m and outputs >= tile.n
        _int8_linear_kernel[(triton.cdiv(tokens, tile.m) * triton.cdiv(outputs, tile.n),)](
            describe(values_TP, [tile.m, tile.k]) if tma else values_TP,
            describe(weight_OP, [tile.n, tile.k]) if tma else weight_OP,
            *terms, out_TO, tokens, scale, inputs, outputs, rank, *part_starts(widths, outputs), tma,
            **tile.options(),
        )  # fmt: skip

    kernel = (
        f"int8 linear, {x_TI.dtype}, {inputs} to {outputs}, rank {rank} in {len(widths) or 1} parts, "
        f"bias {bias_O is not None}"
    )
    sizes = f"{band(tokens, 32, 8192)} rows"
    launch_tuned(kernel, sizes, product_tiles(weight_OP[None], tokens), launch, (out_TO,))
    return out_TO


def int8_grouped_linear(
    x: Tensor, values: Tensor, scales: Tensor, weight_EOP: Tensor, scales_EO: Tensor, experts_TS: Tensor
) -> Tensor:
    groups, share = align(experts_TS, len(weight_EOP)), 1 if x.ndim == 3 else experts_TS.shape[1]
    y_RO = product(values, share, weight_EOP, groups, Scales(scales, scales_EO, x.dtype))
    return y_RO.unflatten(0, experts_TS.shape)


def int8_moe_slots(
    x_TD: Tensor,
    values_TP: Tensor,
    scales_T: Tensor,
    gate_up_EGP: Tensor,
    scales_EG: Tensor,
    down_EDQ: Tensor,
    scales_ED: Tensor,
    experts_TS: Tensor,
    gelu: bool,
    saved_RG: Tensor | None = None,
) -> Tensor:
    groups, scales = align(experts_TS, len(down_EDQ)), Scales(scales_T, scales_EG, x_TD.dtype)
    # A row's scale needs all of its columns, which lie in several tiles of the product.
    values_RQ, scales_R = quantize(
        gated_product(values_TP, experts_TS.shape[1], gate_up_EGP, groups, saved_RG, scales, gelu=gelu)
    )
    y_RD = product(values_RQ, SORTED, down_EDQ, groups, Scales(scales_R, scales_ED, x_TD.dtype))
    return y_RD.unflatten(0, experts_TS.shape)


def int8_moe(*arguments: Any) -> Tensor:
    *operands, weights_TS, experts_TS, gelu = arguments
    return slot_sum(int8_moe_slots(*(*operands, experts_TS, gelu)), weights_TS)


def int8_moe_saving(*arguments: Any) -> tuple[Tensor, Tensor]:
    *operands, weights_TS, experts_TS, gelu = arguments
    x_TD, _, _, gate_up_EGP, *_ = operands
    saved_RG = x_TD.new_empty(experts_TS.numel(), gate_up_EGP.shape[1])
    return slot_sum(int8_moe_slots(*(*operands, experts_TS, gelu, saved_RG)), weights_TS), saved_RG
