"""The sum over a token's slots, in slot order and in fp32. T tokens, S slots, D width."""

import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.launch import block_grid, locate_block, on_device


@triton.jit
def sum_slots(y_ptr, weights_ptr, rows, columns, inside, tokens, S: tl.constexpr, D: tl.constexpr):
    total = tl.zeros(inside.shape, tl.float32)
    for slot in tl.static_range(S):
        y = tl.load(y_ptr + (rows * S + slot) * D + columns, inside, 0.0).to(tl.float32)
        if weights_ptr is not None:
            y *= tl.load(weights_ptr + rows * S + slot, rows < tokens, 0.0)
        total += y
    return total


@triton.jit(do_not_specialize=["tokens"])
def _slot_sum_kernel(
    y_ptr,
    weights_ptr,
    out_ptr,
    tokens,
    S: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    rows, columns, inside = locate_block(tokens, D, ROWS, BLOCK)
    total = sum_slots(y_ptr, weights_ptr, rows, columns, inside, tokens, S, D)
    tl.store(out_ptr + rows * D + columns, total.to(out_ptr.dtype.element_ty), inside)


def slot_sum(y_TSD: Tensor, weights_TS: Tensor | None = None) -> Tensor:
    tokens, slots, width = y_TSD.shape
    out_TD = y_TSD.new_empty(tokens, width)
    grid, tile = block_grid(tokens, width)
    weights_TS = None if weights_TS is None else weights_TS.contiguous()
    with on_device(y_TSD):
        _slot_sum_kernel[grid](y_TSD.contiguous(), weights_TS, out_TD, tokens, slots, width, **tile)
    return out_TD
