"""Log-probabilities of target tokens, without a vocabulary-sized softmax.

Shapes: R = A·B or T rows, V vocabulary, C a chunk of it, D hidden, G targets a row.
A row's scale is one over its temperature. Its normaliser is kept as its peak logit and its mass,
Σ exp((z − peak)·scale), which stay exact for large logits.
"""

from numbers import Real
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops import autocast
from canvasanneal.ops.backends import backend_for, implementation
from canvasanneal.ops.reference import linear
from canvasanneal.ops.registry import (
    check_floats,
    check_int64,
    check_integers,
    check_shapes,
    check_values,
    operator,
    optional_gradient,
)

IGNORED = -100
_COLDEST, _HOTTEST = 1e-30, 1e30  # a temperature and its reciprocal must both be normal fp32 numbers
_TEMPERATURES = f"temperature must be from {_COLDEST} to {_HOTTEST}"


def token_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """`log_softmax(logits)` at `targets`: [..., V] and [...] give fp32 [...].

    A target of -100 gives 0 and no gradient, whatever its row holds.
    """
    check_floats("token_logprobs", logits)
    check_integers("token_logprobs", targets=targets)
    if logits.ndim == 0 or logits.shape[-1] == 0 or logits.shape[:-1] != targets.shape:
        shapes = f"{tuple(logits.shape)} and {tuple(targets.shape)}"
        raise InputError(
            f"token_logprobs: logits must be [..., V] with V > 0 and targets [...], not {shapes}"
        )
    if logits.device != targets.device:
        raise InputError(
            f"token_logprobs: targets are on {targets.device}, but logits are on {logits.device}"
        )
    # Kernels take two row dimensions, so that a slice such as logits[:, :-1] is read where it lies.
    logits_ABV = logits.flatten(0, -3) if logits.ndim >= 3 else logits.reshape(1, -1, logits.shape[-1])
    return _token_logprobs(logits_ABV, targets.reshape(-1, 1).long())[0].view(targets.shape)


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    *,
    softcap: float | None = None,
    chunk_bytes: int | None = None,
) -> Tensor:
    """`token_logprobs` of `(hidden @ weight.T + bias) / temperature`, in fp32 and shaped as the targets.

    The shapes are [T, D], [V, D], [T] or [T, G], and [V]. The temperature, a number or [T], divides in fp32,
    as the sampler's does. A row's G targets share one product. Logits exist `chunk_bytes` at a time; if one
    chunk holds them all they are kept for the backward pass, which otherwise computes them again.

    With a `softcap`, each logit z becomes softcap · tanh(z / softcap) in fp32, before the temperature.
    """
    op = "linear_logprobs"
    hidden, weight, bias = autocast.lower(hidden, weight, bias)
    check_floats(op, hidden, weight, bias)
    check_integers(op, targets=targets)
    targets_TG = targets[:, None] if targets.ndim == 1 else targets
    if check_shapes(op, hidden_TD=hidden, weight_VD=weight, targets_TG=targets_TG, bias_V=bias)["V"] == 0:
        raise InputError(f"{op}: weight has no rows")
    chunk_bytes = chunk_bytes or default_chunk_bytes(hidden.device)
    check_int64(op, chunk_bytes=chunk_bytes)
    columns = chunk_bytes // (max(hidden.shape[0], 1) * hidden.element_size())
    columns = max(columns // 128, 1) * 128  # aligned rows suit the matrix units
    settings = row_temperatures(op, hidden, temperature), checked_softcap(op, softcap), columns
    return _linear_logprobs(hidden, weight, bias, targets_TG.long(), *settings)[0].view(targets.shape)


def checked_softcap(op: str, softcap: float | None) -> float:
    """The soft cap as the back ends take it, with 0 for none."""
    if softcap is None:
        return 0.0
    if not isinstance(softcap, Real) or not _COLDEST <= softcap <= _HOTTEST:
        raise InputError(f"{op}: softcap must be None or from {_COLDEST} to {_HOTTEST}, not {softcap!r}")
    return float(softcap)


def row_temperatures(op: str, hidden_TD: Tensor, temperature: float | Tensor) -> Tensor:
    """Each row's temperature in fp32. A tensor's values are left to `check_temperatures`."""
    if not isinstance(temperature, Tensor):
        if not isinstance(temperature, Real) or not _COLDEST <= temperature <= _HOTTEST:
            raise InputError(f"{op}: {_TEMPERATURES}, not {temperature!r}")
        return hidden_TD.new_full(hidden_TD.shape[:1], temperature, dtype=torch.float32)
    if temperature.requires_grad:
        raise InputError(f"{op}: the temperature gets no gradient: detach it")
    temperature_T = temperature.expand(hidden_TD.shape[:1]) if temperature.ndim == 0 else temperature
    check_shapes(op, hidden_TD=hidden_TD, temperature_T=temperature_T)
    return temperature_T.float()


def check_temperatures(op: str, temperature_T: Tensor) -> None:
    check_values((temperature_T >= _COLDEST) & (temperature_T <= _HOTTEST), f"{op}: {_TEMPERATURES}")


def default_chunk_bytes(device: torch.device) -> int:
    """Logits held at once. For 157,184 tokens in bf16 that is 1,707 rows on a GPU and 426 on a CPU."""
    return 2**29 if device.type == "cuda" else 2**27


def products(device: torch.device) -> ModuleType:
    """The module whose `linear` and `linear_backward` multiply by a head. Triton leaves them to cuBLAS."""
    return implementation("linear", device) if backend_for(device) == "native" else linear


def _check_targets(targets_RG: Tensor, vocab: int) -> None:
    valid_RG = ((targets_RG >= 0) & (targets_RG < vocab)) | (targets_RG == IGNORED)
    check_values(valid_RG, f"a target is out of range: use 0 to {vocab - 1}, or {IGNORED} to ignore it")


def _normalise(
    picked_RG: Tensor, scale_R: Tensor, peak_R: Tensor, mass_R: Tensor, targets_RG: Tensor
) -> Tensor:
    logprobs_RG = (picked_RG - peak_R[:, None]) * scale_R[:, None] - mass_R.log()[:, None]
    return logprobs_RG.masked_fill_(targets_RG == IGNORED, 0)


def _upstream(grad_RG: Tensor, targets_RG: Tensor) -> Tensor:
    return grad_RG.masked_fill(targets_RG == IGNORED, 0).contiguous()


def _fake_outputs(targets_RG: Tensor) -> tuple[Tensor, ...]:
    shapes = targets_RG.shape, targets_RG.shape[:1], targets_RG.shape[:1]
    return tuple(targets_RG.new_empty(shape, dtype=torch.float32) for shape in shapes)


@operator(lambda logits, targets: _fake_outputs(targets))
def _token_logprobs(logits_ABV: Tensor, targets_RG: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _check_targets(targets_RG, logits_ABV.shape[-1])
    backend = implementation("logprobs", logits_ABV.device)
    ones_R = targets_RG.new_ones(len(targets_RG), dtype=torch.float32)
    picked_RG, peak_R, mass_R = backend.reduce_logits(logits_ABV, targets_RG.contiguous(), 0, 0.0, ones_R)
    return _normalise(picked_RG, ones_R, peak_R, mass_R, targets_RG), peak_R, mass_R


@operator(lambda grad, logits, *_: logits.new_empty(logits.shape))
def _token_logprobs_backward(
    grad_RG: Tensor, logits_ABV: Tensor, targets_RG: Tensor, peak_R: Tensor, mass_R: Tensor
) -> Tensor:
    out_ABV, grad_RG = logits_ABV.new_empty(logits_ABV.shape), _upstream(grad_RG, targets_RG)
    implementation("logprobs", logits_ABV.device).write_logit_gradient(
        logits_ABV, targets_RG.contiguous(), 0, 0.0, torch.ones_like(peak_R), peak_R, mass_R, grad_RG, out_ABV
    )
    return out_ABV


def _fake_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    kept = weight.shape[0] if rest[-1] >= weight.shape[0] else 0
    return *_fake_outputs(targets), hidden.new_empty(hidden.shape[0], kept)


def _chunk_logits(hidden_TD: Tensor, weight_VD: Tensor, bias_V: Tensor | None, chunk: slice) -> Tensor:
    bias_C = None if bias_V is None else bias_V[chunk]
    return products(hidden_TD.device).linear(hidden_TD, weight_VD[chunk], bias_C)


@operator(_fake_linear)
def _linear_logprobs(
    hidden_TD: Tensor,
    weight_VD: Tensor,
    bias_V: Tensor | None,
    targets_TG: Tensor,
    temperature_T: Tensor,
    softcap: float,
    columns: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_targets(targets_TG, len(weight_VD))
    check_temperatures("linear_logprobs", temperature_T)
    backend, targets_TG = (
        implementation("logprobs", hidden_TD.device),
        targets_TG.contiguous(),
    )
    scale_T = temperature_T.reciprocal()
    # Chunks divide the vocabulary, not the rows: the weight is read once, and each row of its gradient comes
    # from a single product instead of a sum that would need an fp32 copy of the head.
    parts = []
    for first in range(0, len(weight_VD), columns):
        logits_TC = hidden_TD.new_empty(0)  # frees a chunk before the next is made
        logits_TC = _chunk_logits(hidden_TD, weight_VD, bias_V, slice(first, first + columns))
        parts.append(backend.reduce_logits(logits_TC[None], targets_TG, first, softcap, scale_T))
    if len(parts) == 1:
        (picked_TG, peak_T, mass_T), kept_TV = parts[0], logits_TC
    else:
        picked, peaks, masses = map(torch.stack, zip(*parts, strict=True))
        picked_TG, peak_T, kept_TV = picked.sum(0), peaks.amax(0), hidden_TD.new_empty(len(hidden_TD), 0)
        mass_T = (masses * ((peaks - peak_T) * scale_T).exp()).sum(0)
    return _normalise(picked_TG, scale_T, peak_T, mass_T, targets_TG), peak_T, mass_T, kept_TV


def _fake_gradients(grad: Tensor, hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(map(optional_gradient, (hidden, weight, weight.new_empty(weight.shape[0])), rest[-1]))


@operator(_fake_gradients)
def _linear_logprobs_backward(
    grad_TG: Tensor,
    hidden_TD: Tensor,
    weight_VD: Tensor,
    bias_V: Tensor | None,
    targets_TG: Tensor,
    temperature_T: Tensor,
    peak_T: Tensor,
    mass_T: Tensor,
    kept_TV: Tensor,
    softcap: float,
    columns: int,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of the hidden states, the weight and the bias. One that is not `wanted` has no elements."""
    backend, product = (
        implementation("logprobs", hidden_TD.device),
        products(hidden_TD.device),
    )
    targets_TG, scale_T = targets_TG.contiguous(), temperature_T.reciprocal()
    per_row = scale_T, peak_T, mass_T, _upstream(grad_TG * scale_T[:, None], targets_TG)

    def chunk_gradients(chunk: slice, kept_TC: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        logits_TC = _chunk_logits(hidden_TD, weight_VD, bias_V, chunk) if kept_TC is None else kept_TC
        out_TC = logits_TC if kept_TC is None else torch.empty_like(kept_TC)  # a graph may be run again
        backend.write_logit_gradient(
            logits_TC[None], targets_TG, chunk.start, softcap, *per_row, out_TC[None]
        )
        dx_TD, dweight_CD = product.linear_backward(
            out_TC, hidden_TD if wanted[1] else None, weight_VD[chunk], wanted[0]
        )
        return dx_TD, dweight_CD, out_TC.sum(0) if wanted[2] else out_TC.new_empty(0)

    if columns >= len(weight_VD):
        return chunk_gradients(slice(0, None), kept_TV)
    d_hidden_TD = optional_gradient(hidden_TD, wanted[0]).zero_().float()
    d_weight_VD = optional_gradient(weight_VD, wanted[1])
    d_bias_V = weight_VD.new_empty(len(weight_VD) if wanted[2] else 0)
    for first in range(0, len(weight_VD), columns):
        chunk = slice(first, first + columns)
        part_TD, d_weight_VD[chunk], d_bias_V[chunk] = chunk_gradients(chunk, None)
        d_hidden_TD += part_TD
    return d_hidden_TD.to(hidden_TD.dtype), d_weight_VD, d_bias_V


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill a chunk with zeros for the kept logits


def _linear_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _save(ctx, inputs[:-2], output)
    ctx.settings = inputs[-2:]


def _token_gradients(ctx: Any, grad_RG: Tensor, *_: None) -> tuple[Tensor, None]:
    return _token_logprobs_backward(grad_RG, *ctx.saved_tensors), None


def _linear_gradients(ctx: Any, grad_TG: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    grads = _linear_logprobs_backward(grad_TG, *ctx.saved_tensors, *ctx.settings, wanted)
    return *(grad if want else None for grad, want in zip(grads, wanted, strict=True)), *[None] * 4


torch.library.register_autograd(_token_logprobs, _token_gradients, setup_context=_save)
torch.library.register_autograd(_linear_logprobs, _linear_gradients, setup_context=_linear_save)
