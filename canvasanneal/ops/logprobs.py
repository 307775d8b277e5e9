"""Log-probabilities of target tokens, without a vocabulary-sized softmax.

Shapes: R = A·B or T rows, V vocabulary, C a chunk of it, D hidden, G targets a row.
A row's normaliser is kept as its peak logit and its mass, Σ exp(z − peak), which stay exact for large logits.
"""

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
    hidden: Tensor, weight: Tensor, targets: Tensor, *, chunk_bytes: int | None = None
) -> Tensor:
    """`token_logprobs` of `hidden @ weight.T`: [T, D], [V, D] and [T] or [T, G] give fp32, shaped as targets.

    A row's G targets share one product. Logits exist `chunk_bytes` at a time; if one chunk holds them all
    they are kept for the backward pass, which otherwise computes them again.
    """
    hidden, weight = autocast.lower(hidden, weight)
    check_floats("linear_logprobs", hidden, weight)
    check_integers("linear_logprobs", targets=targets)
    targets_TG = targets[:, None] if targets.ndim == 1 else targets
    if check_shapes("linear_logprobs", hidden_TD=hidden, weight_VD=weight, targets_TG=targets_TG)["V"] == 0:
        raise InputError("linear_logprobs: weight has no rows")
    chunk_bytes = chunk_bytes or default_chunk_bytes(hidden.device)
    check_int64("linear_logprobs", chunk_bytes=chunk_bytes)
    columns = chunk_bytes // (max(hidden.shape[0], 1) * hidden.element_size())
    columns = max(columns // 128, 1) * 128  # aligned rows suit the matrix units
    return _linear_logprobs(hidden, weight, targets_TG.long(), columns)[0].view(targets.shape)


def default_chunk_bytes(device: torch.device) -> int:
    """Logits held at once. For 157,184 tokens in bf16 that is 1,707 rows on a GPU and 426 on a CPU."""
    return 2**29 if device.type == "cuda" else 2**27


def products(device: torch.device) -> ModuleType:
    """The module whose `linear` and `linear_backward` multiply by a head. Triton leaves them to cuBLAS."""
    return implementation("linear", device) if backend_for(device) == "native" else linear


def _check_targets(targets_RG: Tensor, vocab: int) -> None:
    valid_RG = ((targets_RG >= 0) & (targets_RG < vocab)) | (targets_RG == IGNORED)
    check_values(valid_RG, f"a target is out of range: use 0 to {vocab - 1}, or {IGNORED} to ignore it")


def _normalise(picked_RG: Tensor, peak_R: Tensor, mass_R: Tensor, targets_RG: Tensor) -> Tensor:
    return (picked_RG - peak_R[:, None] - mass_R.log()[:, None]).masked_fill_(targets_RG == IGNORED, 0)


def _upstream(grad_RG: Tensor, targets_RG: Tensor) -> Tensor:
    return grad_RG.masked_fill(targets_RG == IGNORED, 0).contiguous()


def _fake_outputs(targets_RG: Tensor) -> tuple[Tensor, ...]:
    shapes = targets_RG.shape, targets_RG.shape[:1], targets_RG.shape[:1]
    return tuple(targets_RG.new_empty(shape, dtype=torch.float32) for shape in shapes)


@operator(lambda logits, targets: _fake_outputs(targets))
def _token_logprobs(logits_ABV: Tensor, targets_RG: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _check_targets(targets_RG, logits_ABV.shape[-1])
    backend = implementation("logprobs", logits_ABV.device)
    picked_RG, peak_R, mass_R = backend.reduce_rows(logits_ABV, targets_RG.contiguous(), 0)
    return _normalise(picked_RG, peak_R, mass_R, targets_RG), peak_R, mass_R


@operator(lambda grad, logits, *_: logits.new_empty(logits.shape))
def _token_logprobs_backward(
    grad_RG: Tensor, logits_ABV: Tensor, targets_RG: Tensor, peak_R: Tensor, mass_R: Tensor
) -> Tensor:
    out_ABV = logits_ABV.new_empty(logits_ABV.shape)
    implementation("logprobs", logits_ABV.device).write_gradient(
        logits_ABV, targets_RG.contiguous(), 0, peak_R, mass_R, _upstream(grad_RG, targets_RG), out_ABV
    )
    return out_ABV


def _fake_linear(hidden: Tensor, weight: Tensor, targets: Tensor, columns: int) -> tuple[Tensor, ...]:
    kept = weight.shape[0] if columns >= weight.shape[0] else 0
    return *_fake_outputs(targets), hidden.new_empty(hidden.shape[0], kept)


@operator(_fake_linear)
def _linear_logprobs(
    hidden_TD: Tensor, weight_VD: Tensor, targets_TG: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_targets(targets_TG, len(weight_VD))
    backend, targets_TG = implementation("logprobs", hidden_TD.device), targets_TG.contiguous()
    # Chunks divide the vocabulary, not the rows: the weight is read once, and each row of its gradient comes
    # from a single product instead of a sum that would need an fp32 copy of the head.
    parts = []
    for first in range(0, len(weight_VD), columns):
        logits_TC = hidden_TD.new_empty(0)  # frees a chunk before the next is made
        logits_TC = products(hidden_TD.device).linear(hidden_TD, weight_VD[first : first + columns], None)
        parts.append(backend.reduce_rows(logits_TC[None], targets_TG, first))
    if len(parts) == 1:
        (picked_TG, peak_T, mass_T), kept_TV = parts[0], logits_TC
    else:
        picked, peaks, masses = map(torch.stack, zip(*parts, strict=True))
        picked_TG, peak_T, kept_TV = picked.sum(0), peaks.amax(0), hidden_TD.new_empty(len(hidden_TD), 0)
        mass_T = (masses * (peaks - peak_T).exp()).sum(0)
    return _normalise(picked_TG, peak_T, mass_T, targets_TG), peak_T, mass_T, kept_TV


def _fake_gradients(grad: Tensor, hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(map(optional_gradient, (hidden, weight), rest[-1]))


@operator(_fake_gradients)
def _linear_logprobs_backward(
    grad_TG: Tensor,
    hidden_TD: Tensor,
    weight_VD: Tensor,
    targets_TG: Tensor,
    peak_T: Tensor,
    mass_T: Tensor,
    kept_TV: Tensor,
    columns: int,
    wanted: list[bool],
) -> tuple[Tensor, Tensor]:
    backend, targets_TG = implementation("logprobs", hidden_TD.device), targets_TG.contiguous()
    grad_TG, product = _upstream(grad_TG, targets_TG), products(hidden_TD.device)

    def chunk_gradients(first: int, kept_TC: Tensor | None) -> tuple[Tensor, Tensor]:
        weight_CD = weight_VD[first : first + columns]
        logits_TC = product.linear(hidden_TD, weight_CD, None) if kept_TC is None else kept_TC
        out_TC = logits_TC if kept_TC is None else torch.empty_like(kept_TC)  # a graph may be run again
        backend.write_gradient(logits_TC[None], targets_TG, first, peak_T, mass_T, grad_TG, out_TC[None])
        return product.linear_backward(out_TC, hidden_TD if wanted[1] else None, weight_CD, wanted[0])

    if columns >= len(weight_VD):
        return chunk_gradients(0, kept_TV)
    d_hidden_TD = optional_gradient(hidden_TD, wanted[0]).zero_().float()
    d_weight_VD = optional_gradient(weight_VD, wanted[1])
    for first in range(0, len(weight_VD), columns):
        part_TD, d_weight_VD[first : first + columns] = chunk_gradients(first, None)
        d_hidden_TD += part_TD
    return d_hidden_TD.to(hidden_TD.dtype), d_weight_VD


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*(value for value in inputs if isinstance(value, Tensor)), *output[1:])
    ctx.settings = [value for value in inputs if not isinstance(value, Tensor)]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill a chunk with zeros for the kept logits


def _token_gradients(ctx: Any, grad_RG: Tensor, *_: None) -> tuple[Tensor, None]:
    return _token_logprobs_backward(grad_RG, *ctx.saved_tensors), None


def _linear_gradients(ctx: Any, grad_TG: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:2])
    d_hidden_TD, d_weight_VD = _linear_logprobs_backward(grad_TG, *ctx.saved_tensors, *ctx.settings, wanted)
    return d_hidden_TD if wanted[0] else None, d_weight_VD if wanted[1] else None, None, None


torch.library.register_autograd(_token_logprobs, _token_gradients, setup_context=_save)
torch.library.register_autograd(_linear_logprobs, _linear_gradients, setup_context=_save)
