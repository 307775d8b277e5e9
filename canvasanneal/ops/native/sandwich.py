"""Launchers for csrc/sandwich.cpp, with the letters of ops/reference/sandwich.py. C chunks of tokens."""

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from canvasanneal.kernels.constants import MOST_READERS
from canvasanneal.ops.native.library import call
from canvasanneal.ops.native.norm import CHUNK
from canvasanneal.ops.reference.grouped_linear import sum_slots
from canvasanneal.ops.reference.quantize import empty_quantized


class Readers(ctypes.Structure):
    """The norms of the new stream, as csrc/sandwich.cpp takes them."""

    _fields_ = (
        ("count", ctypes.c_int64),
        *((name, ctypes.c_void_p * MOST_READERS) for name in ("weights", "rows", "values", "scales")),
    )

    def __init__(self, *columns: Sequence[Tensor]) -> None:
        self.tensors = [[x.contiguous() for x in column] for column in columns]  # held: they may be copies
        super().__init__(len(columns[0]), *(tuple(map(Tensor.data_ptr, column)) for column in self.tensors))


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


def sandwich_norm(
    y: Tensor,
    weights_TS: Tensor | None,
    branches: list[Tensor],
    post_D: Tensor,
    residual_TD: Tensor,
    gain_T: Tensor | None,
    readers: list[Tensor],
    eps: float,
    quantizes: int,
) -> list[Tensor]:
    y_TD = y if weights_TS is None else sum_slots(y, weights_TS)  # on a CPU the experts sum their own slots
    stream_TD, *outs = (y.new_empty(y_TD.shape) for _ in range(1 + len(readers)))
    quantized = [part for _ in range(quantizes) for part in empty_quantized(y_TD)]
    inputs = _dense(y_TD, *(branches or (None, None, None)), post_D, residual_TD, gain_T)
    results = stream_TD, Readers(readers, outs, quantized[::2], quantized[1::2])
    call("sandwich_norm", y.dtype, *inputs, *y_TD.shape, float(eps), *results)
    return [stream_TD, *outs, *quantized]


def sandwich_norm_backward(
    grad_TD: Tensor,
    reader_grads: list[Tensor],
    y_TD: Tensor,
    post_D: Tensor,
    stream_TD: Tensor,
    gain_T: Tensor | None,
    readers: list[Tensor],
    eps: float,
    weight_grad: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, hidden), rows = y_TD.shape, (1 + len(readers)) * weight_grad
    dy_TD, dresidual_TD = y_TD.new_empty(tokens, hidden), y_TD.new_empty(tokens, hidden)
    parts_CWD = y_TD.new_zeros(math.ceil(tokens / CHUNK), rows, hidden, dtype=torch.float32)
    inputs = grad_TD.contiguous(), Readers(readers, reader_grads), *_dense(y_TD, post_D, stream_TD, gain_T)
    results = dy_TD, dresidual_TD, parts_CWD if weight_grad else None
    call("sandwich_norm_backward", y_TD.dtype, *inputs, tokens, hidden, float(eps), CHUNK, *results)
    return dy_TD, dresidual_TD, parts_CWD.sum(0).to(y_TD.dtype)
