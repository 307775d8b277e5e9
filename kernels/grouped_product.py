"""Matrix products over rows sorted by expert (see align.py).

T tokens, S slots, R = T·S rows, E experts, I inputs, O outputs, K an adapter's rank.
An operand's `share` says where row r is:

    0   at r                 already sorted, [R, I]
    1   at slots[r]          one a slot, [T, S, I]
    S   at slots[r] // S     one a token, [T, I]

The grid is sized for the worst split of rows among experts, so the host never learns the counts: a program
finds its expert from `starts`, or exits. An expert's programs are neighbours and share its weights in L2.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from canvasanneal.kernels.align import Groups
from canvasanneal.kernels.swiglu import activate, rounded
from canvasanneal.kernels.tiles import Tile, product_tiles, weight_gradient_tiles
from canvasanneal.kernels.tuning import band, launch_tuned
from canvasanneal.kernels.update import add_update

SORTED = 0


class Scales(NamedTuple):
    """What turns the sums of int8 operands into floats of `dtype`: a scale for each row of either."""

    x: Tensor
    weight_EO: Tensor
    dtype: torch.dtype


class Update(NamedTuple):
    """An adapter's terms, low · bᵀ, which continue a product's sum."""

    low_RL: Tensor
    """By slot, and already scaled. A gated product takes K columns for the gate, then K for up."""
    b_EOK: Tensor


@triton.jit
def _find_rows(starts_ptr, tile, E: tl.constexpr, LANES: tl.constexpr, BM: tl.constexpr):
    """The expert, first row and expert's end of the `tile`-th tile of rows. Past the last, first >= end."""
    lanes = tl.arange(0, LANES)
    starts = tl.load(starts_ptr + lanes, lanes < E, 0)
    ends = tl.load(starts_ptr + lanes + 1, lanes < E, 0)
    tiles = (ends - starts + BM - 1) // BM
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    first = tl.sum(tl.where(mine, starts + within * BM, 0))
    return tl.sum(tl.where(mine, lanes, 0)), first, tl.sum(tl.where(mine, ends, 0))


@triton.jit
def _stored_at(slots_ptr, rows, SHARE: tl.constexpr):
    if SHARE > 0:
        rows = tl.load(slots_ptr + rows) // SHARE
    return rows.to(tl.int64)


@triton.jit
def _load_tile(pointers, inside, MASKED: tl.constexpr):
    return tl.load(pointers, inside, 0.0) if MASKED else tl.load(pointers)


@triton.jit(do_not_specialize=["inputs"])
def _product_kernel(
    x, weight, x_scales_ptr, weight_scales_ptr, out_ptr, saved_ptr, slots_ptr, starts_ptr,
    low_ptr, b_ptr, gain, inputs, RANK: tl.constexpr,
    E: tl.constexpr, LANES: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, SHARE: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, X_TMA: tl.constexpr, WEIGHT_TMA: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    # Gated, a tile is some gate columns and then the same up columns: one wide product for both.
    PARTS: tl.constexpr = 2 if GATED else 1
    WIDTH: tl.constexpr = OUTPUTS // PARTS
    SPAN: tl.constexpr = BN // PARTS
    ACROSS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    RAGGED_K: tl.constexpr = INPUTS % BK != 0
    expert, first, end = _find_rows(starts_ptr, tl.program_id(0) // ACROSS, E, LANES, BM)
    if first >= end:
        return
    left = tl.program_id(0) % ACROSS * SPAN
    rows, terms, lanes = first + tl.arange(0, BM), tl.arange(0, BK), tl.arange(0, BN)
    real_rows = tl.minimum(rows, end - 1)  # spare rows repeat the last, so loads need no row mask
    if not X_TMA:
        x_ptrs = x + _stored_at(slots_ptr, real_rows, SHARE)[:, None] * INPUTS + terms[None, :]
    features = left + lanes % SPAN
    if not WEIGHT_TMA:
        offsets = terms[:, None] * INPUT_STRIDE + (features + lanes // SPAN * WIDTH)[None, :] * OUTPUT_STRIDE
        weight_ptrs = weight + expert.to(tl.int64) * (OUTPUTS * INPUTS) + offsets

    total = tl.zeros((BM, BN), tl.float32 if x_scales_ptr is None else tl.int32)
    # `inputs` is INPUTS. A short loop to a constant would be unrolled whole, and spill. One that might be
    # skipped makes ptxas wait for each of Hopper's products.
    tl.assume(inputs >= INPUTS)
    for k in range(0, inputs, BK):
        if X_TMA:
            x_tile = x.load([first, k])
        else:
            x_tile = _load_tile(x_ptrs + k, (terms < INPUTS - k)[None, :], RAGGED_K)
        if WEIGHT_TMA:
            weight_tile = weight.load([expert * PARTS, left, k]).reshape(BN, BK).T
        else:
            inside = (terms < INPUTS - k)[:, None] & (features < WIDTH)[None, :]
            weight_tile = _load_tile(weight_ptrs + k * INPUT_STRIDE, inside, RAGGED_K or WIDTH % SPAN != 0)
        total = tl.dot(x_tile, weight_tile, total, input_precision="ieee", out_dtype=total.dtype)

    if x_scales_ptr is not None:
        weight_rows = expert * OUTPUTS + features + lanes // SPAN * WIDTH
        total = (
            total.to(tl.float32) * tl.load(x_scales_ptr + _stored_at(slots_ptr, real_rows, SHARE))[:, None]
        )
        total *= tl.load(weight_scales_ptr + weight_rows, features < WIDTH, 0.0)[None, :]

    dtype = out_ptr.dtype.element_ty
    columns = left + tl.arange(0, SPAN)[None, :]
    wanted = (rows < end)[:, None] & (columns < WIDTH)
    if low_ptr is not None:
        # Before gate and up are parted: products into a part of the sum make ptxas wait in the loop above.
        parts, real_features = (lanes // SPAN)[None, :], (features % WIDTH)[None, :]
        low_rows = low_ptr + _stored_at(slots_ptr, real_rows, 1)[:, None] * (PARTS * RANK)
        b_rows = b_ptr + expert.to(tl.int64) * (OUTPUTS * RANK) + (parts * WIDTH + real_features) * RANK
        total = add_update(total, low_rows, b_rows, parts, 0, PARTS - 1, RANK)
    if GATED:
        gate, up = total.reshape(BM, 2, SPAN).permute(0, 2, 1).split()
        # Rounded as a separate product would be, so the backward pass sees the values that were used.
        gate, up = rounded(gate, dtype), rounded(up, dtype)
        targets = first.to(tl.int64) + tl.arange(0, BM)[:, None]
        if saved_ptr is not None:
            tl.store(saved_ptr + columns + targets * OUTPUTS, gate, wanted)
            tl.store(saved_ptr + WIDTH + columns + targets * OUTPUTS, up, wanted)
        total = activate(gate, up, GELU)
    else:
        if gain is not None:
            total *= gain
        targets = _stored_at(slots_ptr, real_rows, 1)[:, None]
    tl.store(out_ptr + columns + targets * WIDTH, total.to(dtype), wanted)


@triton.jit
def _weight_gradient_kernel(
    grad_ptr, x_ptr, out_ptr, slots_ptr, starts_ptr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GRAD_SHARE: tl.constexpr, X_SHARE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (INPUTS + BN - 1) // BN
    DOWN: tl.constexpr = (OUTPUTS + BM - 1) // BM
    program = tl.program_id(0)
    expert = program // (ACROSS * DOWN)
    outputs = program // ACROSS % DOWN * BM + tl.arange(0, BM)[:, None]
    inputs = program % ACROSS * BN + tl.arange(0, BN)[None, :]
    end = tl.load(starts_ptr + expert + 1)
    total = tl.zeros((BM, BN), tl.float32)  # all that an expert without rows writes
    for first in range(tl.load(starts_ptr + expert), end, BK):
        rows = first + tl.arange(0, BK)
        real_rows = tl.minimum(rows, end - 1)
        grad_ptrs = grad_ptr + _stored_at(slots_ptr, real_rows, GRAD_SHARE)[None, :] * OUTPUTS + outputs
        x_ptrs = x_ptr + _stored_at(slots_ptr, real_rows, X_SHARE)[:, None] * INPUTS + inputs
        grad = tl.load(grad_ptrs, (rows < end)[None, :] & (outputs < OUTPUTS), 0.0)
        x = tl.load(x_ptrs, (rows < end)[:, None] & (inputs < INPUTS), 0.0)
        total = tl.dot(grad, x, total, input_precision="ieee")
    out_ptrs = out_ptr + (expert.to(tl.int64) * OUTPUTS + outputs) * INPUTS + inputs
    tl.store(out_ptrs, total.to(out_ptr.dtype.element_ty), (outputs < OUTPUTS) & (inputs < INPUTS))


def suits_tma(tensor: Tensor) -> bool:
    """The copy engine needs dense rows on 16-byte boundaries, which a view into a flat buffer may lack."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def _band_of(rows: int, experts: int) -> str:
    return f"{band(-(-rows // experts), 4, 2048)} rows an expert"


def _multiply(
    x: Tensor,
    share: int,
    weight_EOI: Tensor,
    groups: Groups,
    gated: bool,
    gelu: bool,
    saved_RO: Tensor | None,
    scales: Scales | None,
    update: Update | None,
    gain: float | None,
) -> Tensor:
    (experts, outputs, inputs), rows, parts = weight_EOI.shape, len(groups.slots_R), 1 + gated
    x, out = x.contiguous(), x.new_empty(rows, outputs // parts, dtype=scales.dtype if scales else x.dtype)
    if not weight_EOI.mT.is_contiguous():
        weight_EOI = weight_EOI.contiguous()
    scale_arguments = (scales.x.contiguous(), scales.weight_EO.contiguous()) if scales else (None, None)
    update_arguments = tuple(map(Tensor.contiguous, update)) if update else (None, None)
    rank, describe = update.b_EOK.shape[2] if update else 0, TensorDescriptor.from_tensor

    def launch(tile: Tile) -> None:
        tma = tile.tma and outputs % tile.n == 0 and inputs % tile.k == 0
        x_tma = tma and share == SORTED and rows >= tile.m and suits_tma(x)
        weight_tma = tma and suits_tma(weight_EOI)
        weight_shape, weight_block = [experts * parts, -1, inputs], [parts, tile.n // parts, tile.k]
        row_tiles = (rows + min(experts, rows) * (tile.m - 1)) // tile.m  # each expert may end on one row
        _product_kernel[(row_tiles * triton.cdiv(outputs, tile.n),)](
            describe(x, [tile.m, tile.k]) if x_tma else x,
            describe(weight_EOI.view(weight_shape), weight_block) if weight_tma else weight_EOI,
            *scale_arguments, out, saved_RO, *groups, *update_arguments, gain, inputs, rank,
            experts, triton.next_power_of_2(experts), inputs, outputs, weight_EOI.stride(2),
            weight_EOI.stride(1), share, gated, gelu, x_tma, weight_tma, **tile.options(),
        )  # fmt: skip

    traits = {
        "GELU": gelu,
        "gated": gated,
        "saving": saved_RO is not None,
        "transposed": not weight_EOI.is_contiguous(),
        "scaled": gain is not None,
    }
    kernel = (
        f"{' '.join(filter(traits.get, traits))} product, {x.dtype} to {out.dtype}, {experts} experts, "
        f"{inputs} to {outputs}, share {share}, rank {rank}"
    )
    results = (out,) if saved_RO is None else (out, saved_RO)
    launch_tuned(kernel.lstrip(), _band_of(rows, experts), product_tiles(weight_EOI, rows), launch, results)
    return out


def product(
    x: Tensor,
    share: int,
    weight_EOI: Tensor,
    groups: Groups,
    scales: Scales | None = None,
    update: Update | None = None,
    gain: float | None = None,
) -> Tensor:
    """gain · (each row times its expert's weight + update), stored by slot: [T·S, O].

    The weight may be a transposed view.
    """
    return _multiply(x, share, weight_EOI, groups, False, False, None, scales, update, gain)


def gated_product(
    x: Tensor,
    share: int,
    gate_up_EOI: Tensor,
    groups: Groups,
    saved_RO: Tensor | None,
    scales: Scales | None = None,
    update: Update | None = None,
    gelu: bool = False,
) -> Tensor:
    """SwiGLU of the product's two halves, sorted: [R, O / 2]. `saved_RO` receives the product itself."""
    return _multiply(x, share, gate_up_EOI, groups, True, gelu, saved_RO, scales, update, None)


def weight_gradient(grad: Tensor, grad_share: int, x: Tensor, x_share: int, groups: Groups) -> Tensor:
    """Σ grad ⊗ x over each expert's rows, in their order: [E, O, I]."""
    experts, outputs, inputs = len(groups.starts) - 1, grad.shape[-1], x.shape[-1]
    grad, x, out_EOI = grad.contiguous(), x.contiguous(), x.new_empty(experts, outputs, inputs)

    def launch(tile: Tile) -> None:
        _weight_gradient_kernel[(experts * triton.cdiv(outputs, tile.m) * triton.cdiv(inputs, tile.n),)](
            grad, x, out_EOI, *groups, inputs, outputs, grad_share, x_share, **tile.options()
        )

    kernel = f"weight gradient, {x.dtype}, {experts} experts, {inputs} to {outputs}"
    kernel += f", shares {x_share} and {grad_share}"
    sizes = _band_of(len(groups.slots_R), experts)
    launch_tuned(kernel, sizes, weight_gradient_tiles(out_EOI), launch, (out_EOI,))
    return out_EOI
