"""The dense products that cuBLAS does not do alone. T tokens, I inputs, O outputs, K an adapter's rank."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from canvasanneal.kernels.launch import on_device
from canvasanneal.kernels.update import add_dense_update, part_starts

# Neither tile depends on the tokens, so that a token's sum is rounded alike in any batch.
_UPDATE_TILE = {"BM": 128, "BN": 128, "num_warps": 8, "num_stages": 3}
_LOGITS_TILE = {"BM": 64, "BN": 64, "BK": 64, "num_warps": 4, "num_stages": 4}


@triton.jit
def _locate_tile(OUTPUTS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """This program's rows, and its first column."""
    ACROSS: tl.constexpr = (OUTPUTS + BN - 1) // BN
    return (tl.program_id(0) // ACROSS).to(tl.int64) * BM + tl.arange(0, BM), tl.program_id(0) % ACROSS * BN


@triton.jit
def _store_tile(out_ptr, total, rows, columns, tokens, OUTPUTS: tl.constexpr):
    inside = (rows < tokens)[:, None] & (columns < OUTPUTS)[None, :]
    tl.store(out_ptr + rows[:, None] * OUTPUTS + columns[None, :], total.to(out_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def _update_kernel(
    low_ptr, b_ptr, bias_ptr, out_ptr, tokens, scale, OUTPUTS: tl.constexpr, RANK: tl.constexpr,
    SECOND: tl.constexpr, THIRD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    rows, left = _locate_tile(OUTPUTS, BM, BN)
    real_rows, columns = tl.minimum(rows, tokens - 1), left + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    total = scale * add_dense_update(total, low_ptr, b_ptr, real_rows, left, OUTPUTS, RANK, SECOND, THIRD)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns, columns < OUTPUTS, 0.0).to(tl.float32)[None, :]
    _store_tile(out_ptr, total, rows, columns, tokens, OUTPUTS)


@triton.jit(do_not_specialize=["tokens"])
def _fp32_linear_kernel(
    x_ptr, weight_ptr, out_ptr, tokens, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    rows, left = _locate_tile(OUTPUTS, BM, BN)
    columns, terms = left + tl.arange(0, BN), tl.arange(0, BK)
    x_ptrs = x_ptr + tl.minimum(rows, tokens - 1)[:, None] * INPUTS + terms[None, :]
    weight_ptrs = weight_ptr + (columns % OUTPUTS).to(tl.int64)[None, :] * INPUTS + terms[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, INPUTS, BK):
        x = tl.load(x_ptrs + k, terms[None, :] < INPUTS - k, 0.0)
        total = tl.dot(x, tl.load(weight_ptrs + k, terms[:, None] < INPUTS - k, 0.0), total)
    _store_tile(out_ptr, total, rows, columns, tokens, OUTPUTS)


def _grid(out_TO: Tensor, tile: dict[str, int]) -> tuple[int]:
    return (triton.cdiv(len(out_TO), tile["BM"]) * triton.cdiv(out_TO.shape[1], tile["BN"]),)


def update_product(
    bias_O: Tensor | None, low_TL: Tensor, b_OK: Tensor, scale: float, widths: Sequence[int]
) -> Tensor:
    """bias + scale · low · bᵀ, as [T, O]."""
    out_TO = low_TL.new_empty(len(low_TL), len(b_OK))
    with on_device(out_TO):
        _update_kernel[_grid(out_TO, _UPDATE_TILE)](
            low_TL.contiguous(), b_OK.contiguous(), None if bias_O is None else bias_O.contiguous(), out_TO,
            len(out_TO), scale, *b_OK.shape, *part_starts(widths, len(b_OK)), **_UPDATE_TILE,
        )  # fmt: skip
    return out_TO


def updated_linear(
    x_TI: Tensor,
    weight_OI: Tensor,
    bias_O: Tensor | None,
    low_TL: Tensor,
    b_OK: Tensor,
    scale: float,
    widths: Sequence[int],
) -> Tensor:
    """The update goes first, since the main product has the arithmetic to hide reading it back."""
    return update_product(bias_O, low_TL, b_OK, scale, widths).addmm_(x_TI, weight_OI.T)


def fp32_linear(x_TI: Tensor, weight_OI: Tensor) -> Tensor:
    out_TO = x_TI.new_empty(len(x_TI), len(weight_OI), dtype=torch.float32)
    with on_device(out_TO):
        _fp32_linear_kernel[_grid(out_TO, _LOGITS_TILE)](
            x_TI.contiguous(), weight_OI.contiguous(), out_TO, *x_TI.shape, len(weight_OI), **_LOGITS_TILE
        )
    return out_TO
