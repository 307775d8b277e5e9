"""A norm and a SwiGLU that also do their neighbours' work, for the models' own use.

They save passes over memory in rollouts. The learner's passes take the same steps one op at a time.
T tokens, D hidden width, F inner width.
"""

import torch
from torch import Tensor

from canvasanneal.ops import autocast
from canvasanneal.ops.moe import Slots
from canvasanneal.ops.norm import add_rms_norm
from canvasanneal.ops.quantize import Quantized, quantize
from canvasanneal.ops.reference import norm
from canvasanneal.ops.reference import swiglu as reference_swiglu
from canvasanneal.ops.reference.quantize import empty_quantized
from canvasanneal.ops.registry import check_floats, check_shapes, define, empty_as
from canvasanneal.ops.swiglu import swiglu


def _fake_norm(_: Tensor, weights: Tensor, shared: Tensor, residual: Tensor, *rest: object) -> tuple:
    return empty_as(residual), empty_as(residual), *empty_quantized(residual if rest[-1] else residual[:0])


_norm = define(norm.fused_rms_norm, _fake_norm)
_swiglu = define(reference_swiglu.quantized_swiglu, lambda gate, *_: (empty_as(gate), *empty_quantized(gate)))


def fused_rms_norm(
    x: Tensor | Slots, residual_TD: Tensor | None, weight_D: Tensor, eps: float, quantizes: bool
) -> tuple[Tensor, Quantized | None, Tensor]:
    """`add_rms_norm`'s result, its quantised form if that is asked for, and the next residual."""
    if isinstance(x, Tensor) and (not quantizes or residual_TD is None or torch.is_grad_enabled()):
        out_TD, sum_TD = add_rms_norm(x, residual_TD, weight_D, eps)
        return out_TD, quantize(out_TD) if quantizes else None, sum_TD
    y, weights_TS, shared_TD = x if isinstance(x, Slots) else (x, None, None)
    y, shared_TD, residual_TD, weight_D = autocast.widest(y, shared_TD, residual_TD, weight_D)
    named_y = {"y_TD" if weights_TS is None else "y_TSD": y, "weights_TS": weights_TS}
    check_shapes("fused_rms_norm", **named_y, shared_TD=shared_TD, residual_TD=residual_TD, weight_D=weight_D)
    check_floats("fused_rms_norm", y, shared_TD, residual_TD, weight_D)
    out_TD, sum_TD, *quantized = _norm(y, weights_TS, shared_TD, residual_TD, weight_D, eps, quantizes)
    return out_TD, Quantized(*quantized) if quantizes else None, sum_TD


def fused_swiglu(
    gate_TF: Tensor, up_TF: Tensor, quantizes: bool, gelu: bool = False
) -> tuple[Tensor, Quantized | None]:
    """`swiglu`'s result, and its quantised form if that is asked for."""
    if not quantizes or torch.is_grad_enabled():
        out_TF = swiglu(gate_TF, up_TF, gelu=gelu)
        return out_TF, quantize(out_TF) if quantizes else None
    check_shapes("fused_swiglu", gate_TF=gate_TF, up_TF=up_TF)
    check_floats("fused_swiglu", gate_TF, up_TF)
    out_TF, *quantized = _swiglu(gate_TF, up_TF, gelu)
    return out_TF, Quantized(*quantized)
