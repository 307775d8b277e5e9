"""The norms between two parts of a layer that norms each part's output as well as its input, as Gemma's does.

For the models' own use. T tokens, S slots, D hidden width, W weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.kernels.constants import MOST_READERS
from canvasanneal.ops import autocast
from canvasanneal.ops.moe import Slots
from canvasanneal.ops.norm import rms_norm
from canvasanneal.ops.quantize import Quantized
from canvasanneal.ops.reference import sandwich as reference
from canvasanneal.ops.reference.quantize import empty_quantized
from canvasanneal.ops.registry import check_dtype, check_floats, check_shapes, define, empty_as


def _fake(*arguments: Any) -> list[Tensor]:
    *_, residual_TD, _, readers, _, quantizes = arguments
    quantized = [part for _ in range(quantizes) for part in empty_quantized(residual_TD)]
    return [empty_as(residual_TD) for _ in range(1 + len(readers))] + quantized


def _fake_backward(grad_TD: Tensor, reader_grads: list[Tensor], *rest: Any) -> tuple:
    rows = 1 + len(reader_grads) if rest[-1] else 0
    return empty_as(grad_TD), empty_as(grad_TD), grad_TD.new_empty(rows, grad_TD.shape[1])


_forward = define(reference.sandwich_norm, _fake)
_backward = define(reference.sandwich_norm_backward, _fake_backward)


class Branches(NamedTuple):
    """A part of two branches, whose output is the sum of their norms."""

    y: Tensor | Slots
    y_weight_D: Tensor
    beside_TD: Tensor
    beside_weight_D: Tensor


def sandwich_norm(
    output: Tensor | Branches,
    post_D: Tensor,
    residual_TD: Tensor,
    gain_T: Tensor | None,
    readers: Sequence[Tensor],
    eps: float,
    quantizes: int = 0,
) -> tuple[Tensor, list[Tensor], list[Quantized]]:
    """The new stream, its `rms_norm` under each of `readers`, and the first `quantizes` of those in int8.

    The stream is (residual + rms_norm(output, post)) · gain. The fp32 gain gets no gradient.
    """
    op = "sandwich_norm"
    y, *branches = output if isinstance(output, Branches) else (output,)
    y, weights_TS = y[:2] if isinstance(y, Slots) else (y, None)
    y, post_D, residual_TD, *others = autocast.widest(y, post_D, residual_TD, *branches, *readers)
    branches, readers = others[: len(branches)], others[len(branches) :]
    if not 0 <= quantizes <= len(readers) <= MOST_READERS or not readers:
        raise InputError(f"{op}: give 1 to {MOST_READERS} readers, and quantise no more than there are")
    named = {"y_TD" if weights_TS is None else "y_TSD": y, "weights_TS": weights_TS}
    named |= zip(Branches._fields[1:], branches, strict=False)
    named |= {f"reader{number}_D": weight_D for number, weight_D in enumerate(readers)}
    check_shapes(op, **named, post_D=post_D, residual_TD=residual_TD, gain_T=gain_T)
    check_floats(op, y, post_D, residual_TD, *others)
    if gain_T is not None:
        check_dtype(op, torch.float32, gain_T=gain_T)
    if branches and torch.is_grad_enabled():  # the backward kernel takes one branch
        y, branches = rms_norm(y, branches[0], eps) + rms_norm(branches[1], branches[2], eps), []
    stream_TD, *rest = _forward(y, weights_TS, branches, post_D, residual_TD, gain_T, readers, eps, quantizes)
    outs, quantized = rest[: len(readers)], rest[len(readers) :]
    return stream_TD, outs, list(map(Quantized, quantized[::2], quantized[1::2]))


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    y_TD, _, _, post_D, _, gain_T, readers, ctx.eps, _ = inputs
    ctx.mark_non_differentiable(*output[1 + len(readers) :])
    ctx.save_for_backward(y_TD, post_D, output[0], gain_T, *readers)


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple:
    y_TD, post_D, stream_TD, gain_T, *readers = ctx.saved_tensors
    wanted = ctx.needs_input_grad[3] or any(ctx.needs_input_grad[6])
    dy_TD, dresidual_TD, dweights_WD = _backward(
        grads[0], grads[1 : 1 + len(readers)], y_TD, post_D, stream_TD, gain_T, readers, ctx.eps, wanted
    )
    dpost_D, *dreaders = dweights_WD.unbind() if wanted else [None] * (1 + len(readers))
    return dy_TD, None, [], dpost_D, dresidual_TD, None, dreaders, None, None


torch.library.register_autograd(_forward, _gradients, setup_context=_save)
