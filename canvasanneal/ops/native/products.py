"""Launchers for csrc/products.cpp. R rows in E groups, I inputs, O outputs; `starts` has E + 1 entries."""

import ctypes
import functools
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from canvasanneal.ops.native.library import call, supported_isas
from canvasanneal.ops.native.strides import strided


class Adapter(ctypes.Structure):
    """An adapter's part of a product, scale · low · bᵀ, as csrc/block.h takes it."""

    _fields_ = (
        ("low_RL", ctypes.c_void_p),
        ("b_EOK", ctypes.c_void_p),
        ("scale", ctypes.c_double),
        ("rank", ctypes.c_int64),
        ("parts", ctypes.c_int64),
        ("ends", ctypes.c_int64 * 3),
    )

    def __init__(self, low_RL: Tensor, b: Tensor, scale: float, widths: Sequence[int]) -> None:
        self.tensors = low_RL, b = low_RL.contiguous(), b.contiguous()  # held, since they may be copies
        super().__init__(
            low_RL.data_ptr(), b.data_ptr(), scale, b.shape[-1], len(widths), tuple(accumulate(widths))
        )


@functools.cache
def torch_multiplies(dtype: torch.dtype) -> bool:
    """Whether products and attention are left to torch, whose libraries use matrix units that csrc/ does not.

    That is so for bf16 with AMX, and on processors without AVX2, such as Arm's.
    """
    has_amx = torch.cpu._is_amx_tile_supported()
    return supported_isas() == ("portable",) or (dtype == torch.bfloat16 and has_amx)


@functools.lru_cache(64)
def one_group(rows: int) -> Tensor:
    return torch.tensor([0, rows], device="cpu")


def multiply_groups(
    x: Tensor,
    weight_EOI: Tensor,
    starts: Tensor,
    index_R: Tensor | None = None,
    bias_O: Tensor | None = None,
    update: Adapter | None = None,
) -> Tensor:
    """y[r] = weight[group of r] · x[index[r]] + bias + update. A transposed weight is read where it lies."""
    if 1 not in weight_EOI.stride()[1:]:
        weight_EOI = weight_EOI.contiguous()
    y_RO = x.new_empty((x if index_R is None else index_R).shape[0], weight_EOI.shape[1])
    weight = weight_EOI, *weight_EOI.shape, *weight_EOI.stride()
    call("grouped_product", x.dtype, *strided(x), index_R, *weight, bias_O, update, starts, y_RO)
    return y_RO


def weight_gradient(
    grad: Tensor, x: Tensor, starts: Tensor, grad_index_R: Tensor | None = None, index_R: Tensor | None = None
) -> Tensor:
    """dweight[e] = Σ grad[grad_index[r]]ᵀ · x[index[r]] over the rows of group e."""
    dweight_EOI = x.new_empty(len(starts) - 1, grad.shape[1], x.shape[1])
    inputs = *strided(grad), grad_index_R, *strided(x), index_R
    call("weight_gradient", x.dtype, *inputs, starts, *dweight_EOI.shape, dweight_EOI)
    return dweight_EOI


def add_product(sum_TI: Tensor, x_TO: Tensor, weight_OI: Tensor) -> None:
    """sum += x @ weight. The sum is fp32 and contiguous."""
    call("add_product", x_TO.dtype, sum_TI, *strided(x_TO), *strided(weight_OI), len(x_TO), *weight_OI.shape)
