"""Launchers for csrc/linear_draw.cpp, and for its product in csrc/products.cpp."""

import ctypes

from torch import Tensor

from canvasanneal.ops.native import products
from canvasanneal.ops.native.library import call
from canvasanneal.ops.reference import linear_draw as reference


class _Tally(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in reference.Tally._fields)


def weigh_chunk(
    logits_RC: Tensor, first: int, bits_R: Tensor, scale_R: Tensor, softcap: float, tally: reference.Tally
) -> None:
    pointers = _Tally(*(field.data_ptr() for field in tally))
    rows, size = logits_RC.shape
    chunk = logits_RC.dtype, logits_RC, rows, size, first
    call("weigh_chunk", *chunk, bits_R, scale_R, softcap, pointers, tally.peaks_RN.shape[1])


def add_embeddings(sum_RD: Tensor, decay_R: Tensor, weights_RC: Tensor, table_CD: Tensor) -> None:
    if products.torch_multiplies(weights_RC.dtype):
        reference.add_embeddings(sum_RD, decay_R, weights_RC, table_CD)
    else:
        products.add_product(sum_RD.mul_(decay_R[:, None]), weights_RC, table_CD)
