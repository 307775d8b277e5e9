"""Drawing tokens and committing the most confident: the end of a denoising step.

Shapes: B canvases of L positions, R = A·B rows of logits, V vocabulary, D hidden. Nothing waits for a GPU.
"""

import hashlib
import math
from collections.abc import Sequence, Sized

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.ops.backends import implementation
from canvasanneal.ops.registry import check_floats, check_shapes
from canvasanneal.ops.vocabulary import check_integers, check_values, default_chunk_bytes, operator, products


def unmask_topk(
    logits: Tensor,
    tokens: Tensor,
    k: int | Sequence[int] | Tensor,
    *,
    mask_id: int,
    temperature: float = 0.0,
    seed: int = 0,
) -> Tensor:
    """One step of low-confidence remasking: [B, L, V] logits and [B, L] tokens give new tokens.

    Each masked position draws a token, never `mask_id`. A row keeps its `k` (an int, or [B]) most confident
    draws, or all if fewer are masked. Confidence is the draw's untempered softmax probability; ties go to
    the lower position. Logits of filled positions are not read.
    """
    device = tokens.device
    k_B = torch.as_tensor(k, device=device) if isinstance(k, Sized) else torch.full((), k, device=device)
    k_B = k_B.expand(tokens.shape[:1]) if k_B.ndim == 0 else k_B
    check_shapes("unmask_topk", logits_BLV=logits, tokens_BL=tokens, k_B=k_B)
    check_floats("unmask_topk", logits)
    check_integers("unmask_topk", tokens=tokens, k=k_B)
    signed_seed = seed if seed < 2**63 else seed - 2**64
    new_BL = _unmask_topk(logits.detach(), tokens.long(), k_B.long(), mask_id, temperature, signed_seed)
    return new_BL.to(tokens.dtype)


def draw(
    logits_RV: Tensor,
    keys_R: Tensor,
    *,
    mask_id: int,
    temperature: float | Tensor,
    active_R: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each row, never `mask_id`, and its fp32 log-probability, untempered and tempered.

    A draw depends only on its row's logits, int64 key and temperature (a number, or [R]; 0 takes the first
    best token, and is untempered). An inactive row is not read, and gives `mask_id` and -inf. A row with no
    softmax (it holds NaN or +inf, or only -inf) gives a token in range and NaN.
    """
    check_shapes("draw", logits_RV=logits_RV)
    check_floats("draw", logits_RV)
    return _draw(logits_RV.detach()[None], *_per_row(logits_RV, keys_R, temperature, active_R), mask_id)


def head_draw(
    hidden_RD: Tensor,
    weight_VD: Tensor,
    keys_R: Tensor,
    *,
    mask_id: int,
    temperature: float | Tensor,
    active_R: Tensor | None = None,
    chunk_bytes: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`draw` from `hidden @ weight.T`, holding `chunk_bytes` of logits at a time."""
    check_shapes("head_draw", hidden_RD=hidden_RD, weight_VD=weight_VD)
    check_floats("head_draw", hidden_RD, weight_VD)
    chunk_bytes = chunk_bytes or default_chunk_bytes(hidden_RD.device)
    chunk_rows = max(chunk_bytes // (weight_VD.shape[0] * weight_VD.element_size()), 1)
    per_row = _per_row(hidden_RD, keys_R, temperature, active_R)
    return _head_draw(hidden_RD.detach(), weight_VD.detach(), *per_row, mask_id, chunk_rows)


def commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    log_confidence_BL: Tensor,
    k_B: Tensor,
    *,
    mask_id: int,
    threshold: float | None = None,
) -> Tensor:
    """New int64 tokens, in which each row's k most confident masked positions hold their draws.

    Ties go to the lower position and NaN counts as -inf. With a `threshold`, a probability, each row with
    k > 0 instead commits its best position and all that reach the threshold.
    """
    check_shapes("commit", tokens_BL=tokens_BL, drawn_BL=drawn_BL, confidence_BL=log_confidence_BL, k_B=k_B)
    return _commit(
        tokens_BL.long(), drawn_BL.long(), log_confidence_BL.float(), k_B.long(), mask_id, threshold
    )


def _per_row(
    rows_RX: Tensor, keys_R: Tensor, temperature: float | Tensor, active_R: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    shape, device = rows_RX.shape[:1], rows_RX.device
    if not isinstance(temperature, Tensor):
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be finite and at least 0, not {temperature}")
        temperature = torch.full(shape, temperature, dtype=torch.float32, device=device)
    temperature_R = temperature.expand(shape) if temperature.ndim == 0 else temperature
    if active_R is None:
        active_R = torch.ones(shape, dtype=torch.bool, device=device)
    check_shapes("draw", rows_RX=rows_RX, keys_R=keys_R, temperature_R=temperature_R, active_R=active_R)
    return keys_R.long(), temperature_R.float(), active_R.bool()


def _empty_draws(keys_R: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log_confidence_R = keys_R.new_empty(keys_R.shape, dtype=torch.float32)
    return keys_R.new_empty(keys_R.shape), log_confidence_R, torch.empty_like(log_confidence_R)


@operator(lambda logits, keys, *_: _empty_draws(keys))
def _draw(
    logits_ABV: Tensor, keys_R: Tensor, temperature_R: Tensor, active_R: Tensor, mask_id: int
) -> tuple[Tensor, Tensor, Tensor]:
    if logits_ABV.shape[-1] <= (mask_id == 0):
        raise InputError("the vocabulary must hold a token other than the mask")
    per_row = (tensor.contiguous() for tensor in (keys_R, temperature_R, active_R))
    return implementation("sampling", logits_ABV.device).draw(logits_ABV, *per_row, mask_id)


@operator(lambda hidden, weight, keys, *_: _empty_draws(keys))
def _head_draw(
    hidden_RD: Tensor,
    weight_VD: Tensor,
    keys_R: Tensor,
    temperature_R: Tensor,
    active_R: Tensor,
    mask_id: int,
    chunk_rows: int,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens_R, log_confidence_R, logprob_R = _empty_draws(keys_R)
    chunks: list[slice] | tuple[Tensor, ...]
    if hidden_RD.is_cpu and not active_R.all():  # only here is it free to learn which rows need the product
        chunks = active_R.nonzero()[:, 0].split(chunk_rows)
        tokens_R.fill_(mask_id)
        log_confidence_R.fill_(-math.inf)
        logprob_R.fill_(-math.inf)
    else:
        chunks = [slice(start, start + chunk_rows) for start in range(0, len(keys_R), chunk_rows)]
    with products(hidden_RD.device) as product:
        for rows in chunks:
            per_row = keys_R[rows], temperature_R[rows], active_R[rows]
            tokens_R[rows], log_confidence_R[rows], logprob_R[rows] = _draw(
                product.linear(hidden_RD[rows], weight_VD, None)[None], *per_row, mask_id
            )
    return tokens_R, log_confidence_R, logprob_R


@operator(lambda tokens, *_: tokens.new_empty(tokens.shape))
def _commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    log_confidence_BL: Tensor,
    k_B: Tensor,
    mask_id: int,
    threshold: float | None,
) -> Tensor:
    log_threshold = None if threshold is None else math.log(threshold) if threshold > 0 else -math.inf
    tensors = (tensor.contiguous() for tensor in (tokens_BL, drawn_BL, log_confidence_BL, k_B))
    return implementation("sampling", tokens_BL.device).commit(*tensors, mask_id, log_threshold)


@operator(lambda logits, tokens, *_: tokens.new_empty(tokens.shape))
def _unmask_topk(
    logits_BLV: Tensor, tokens_BL: Tensor, k_B: Tensor, mask_id: int, temperature: float, seed: int
) -> Tensor:
    check_values(k_B >= 0, "k must be at least 0")
    # Hashed, so that neighbouring seeds share no keys.
    first_key = int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=7).digest())
    keys_R = torch.arange(first_key, first_key + tokens_BL.numel(), device=tokens_BL.device)
    active_R = ((tokens_BL == mask_id) & (k_B[:, None] > 0)).flatten()
    per_row = _per_row(keys_R[:, None], keys_R, temperature, active_R)
    drawn_R, log_confidence_R, _ = _draw(logits_BLV, *per_row, mask_id)
    check_values(~log_confidence_R.isnan(), "the logits of a masked position hold NaN or +inf, or only -inf")
    return _commit(
        tokens_BL, drawn_R.view_as(tokens_BL), log_confidence_R.view_as(tokens_BL), k_B, mask_id, None
    )
