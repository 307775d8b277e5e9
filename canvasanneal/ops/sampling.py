"""Drawing tokens and committing the best draws: the end of a denoising step.

Shapes: B canvases of L positions, R = A·B rows of logits, V vocabulary, D hidden. Nothing waits for a GPU.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence, Sized
from numbers import Integral, Real

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.kernels.constants import REMASKINGS, Remasking
from canvasanneal.ops import autocast
from canvasanneal.ops.backends import implementation
from canvasanneal.ops.logprobs import default_chunk_bytes, products
from canvasanneal.ops.registry import (
    check_floats,
    check_int64,
    check_integers,
    check_shapes,
    check_values,
    operator,
)

_CACHED_ROWS = 32  # of logits: a larger copy leaves a CPU's cache, and its allocator maps fresh pages for it


def unmask_topk(
    logits: Tensor,
    tokens: Tensor,
    k: int | Sequence[int] | Tensor,
    *,
    mask_id: int,
    temperature: float = 0.0,
    seed: int = 0,
    top_p: float = 1.0,
    top_k: int | None = None,
    remasking: Remasking = "low_confidence",
) -> Tensor:
    """One step of remasking: [B, L, V] logits and [B, L] tokens give new tokens.

    Each masked position draws a token, never `mask_id`. A row keeps its `k` (an int, or [B]) draws of the
    highest score, or all if fewer are masked; ties go to the lower position. By default the score is the
    draw's untempered probability: see `draw`. Logits of filled positions are not read.
    """
    op = "unmask_topk"
    check_integers(op, tokens=tokens)
    device = tokens.device
    try:
        k_B = torch.as_tensor(k, device=device) if isinstance(k, Sized) else torch.full((), k, device=device)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{op}: k must be a 64-bit integer, or one for each row, not {k!r}") from error
    k_B = k_B.expand(tokens.shape[:1]) if k_B.ndim == 0 else k_B
    vocab = check_shapes(op, logits_BLV=logits, tokens_BL=tokens, k_B=k_B)["V"]
    check_floats(op, logits)
    check_integers(op, k=k_B)
    if vocab - 1 > torch.iinfo(tokens.dtype).max:
        raise InputError(f"{op}: tokens of {tokens.dtype} cannot hold the ids of a vocabulary of {vocab}")
    if isinstance(seed, Integral) and 2**63 <= seed < 2**64:
        seed = int(seed) - 2**64
    check_int64(op, mask_id=mask_id, seed=seed, top_k=1 if top_k is None else top_k)
    for name, value in ("temperature", temperature), ("top_p", top_p):
        if not isinstance(value, (Real, Tensor)):
            raise InputError(f"{op}: {name} must be a number, not {value!r}")
    _check_remasking(remasking)
    settings = mask_id, temperature, seed, top_p, top_k, remasking
    return _unmask_topk(logits.detach(), tokens.long(), k_B.long(), *settings).to(tokens.dtype)


def draw(
    logits_RV: Tensor,
    keys_R: Tensor,
    *,
    mask_id: int,
    temperature: float | Tensor,
    top_p: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    remasking: Remasking = "low_confidence",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's token, never `mask_id`; its score; its tempered log-probability; the row's entropy.

    A draw depends only on its row's logits, int64 key and settings, each a number or [R]. Temperature 0 takes
    the first best token, and is untempered. Otherwise the draw is among the `top_k` best tokens (0 in a
    tensor is all), and of those the fewest that hold `top_p` of their tempered mass. A token that ties with
    the last one kept is kept too. The three fp32 results are of the whole softmax, whatever was cut.

    The entropy and the score are untempered. By `remasking`, the score is the token's log-probability, minus
    the entropy, the lead in probability of the best token that can be drawn over the next, or uniform noise.

    A row with nothing to draw from (NaN, +inf, or only -inf beside the mask) gives a token in range and NaN.
    """
    check_shapes("draw", logits_RV=logits_RV)
    check_floats("draw", logits_RV)
    _check_remasking(remasking)
    per_row = _per_row(logits_RV, keys_R, temperature, top_p, top_k)
    return _draw(logits_RV.detach()[None], *per_row, mask_id, remasking)


def head_draw(
    hidden_RD: Tensor,
    weight_VD: Tensor,
    keys_R: Tensor,
    *,
    mask_id: int,
    temperature: float | Tensor,
    top_p: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    remasking: Remasking = "low_confidence",
    chunk_bytes: int | None = None,
    pick_N: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`draw` from `hidden @ weight.T`, holding `chunk_bytes` of logits at a time.

    Given `pick_N`, draw n is from row `pick_N[n]`, the keys and settings are those of the draws, and draws
    from one row share its product.
    """
    hidden_RD, weight_VD = autocast.lower(hidden_RD, weight_VD)
    check_shapes("head_draw", hidden_RD=hidden_RD, weight_VD=weight_VD)
    check_floats("head_draw", hidden_RD, weight_VD)
    _check_remasking(remasking)
    chunk_bytes = chunk_bytes or default_chunk_bytes(hidden_RD.device)
    chunk_rows = max(chunk_bytes // (weight_VD.shape[0] * weight_VD.element_size()), 1)
    hidden_RD, weight_VD = hidden_RD.detach(), weight_VD.detach()
    drawn_from = hidden_RD if pick_N is None else hidden_RD.index_select(0, pick_N)
    per_row = _per_row(drawn_from, keys_R, temperature, top_p, top_k)
    # Sorting the draws by chunk would make a GPU wait, so there they share only if one chunk has every row.
    if (
        pick_N is None
        or len(pick_N) <= len(hidden_RD)
        or not (hidden_RD.is_cpu or len(hidden_RD) <= chunk_rows)
    ):
        return _head_draw(drawn_from, weight_VD, *per_row, mask_id, remasking, chunk_rows)
    return _shared_head_draw(hidden_RD, weight_VD, pick_N, *per_row, mask_id, remasking, chunk_rows)


def commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    score_BL: Tensor,
    k_B: Tensor,
    *,
    mask_id: int,
    threshold: float | None = None,
    editing_threshold: float | None = None,
) -> Tensor:
    """New int64 tokens, in which each row's k masked positions of the highest score hold their draws.

    Ties go to the lower position and NaN counts as -inf. With a `threshold`, a probability, each row with
    k > 0 instead commits its best position and all whose score reaches the threshold's logarithm.

    With an `editing_threshold`, also a probability, a filled position takes its draw too if its score is
    above that one's logarithm, whatever k is. A score of -inf keeps a token from being edited.
    """
    check_shapes("commit", tokens_BL=tokens_BL, drawn_BL=drawn_BL, score_BL=score_BL, k_B=k_B)
    tensors = tokens_BL.long(), drawn_BL.long(), score_BL.float(), k_B.long()
    return _commit(*tensors, mask_id, threshold, editing_threshold)


def _log(probability: float) -> float:
    return math.log(probability) if probability > 0 else -math.inf


def _check_remasking(remasking: str) -> None:
    if remasking not in REMASKINGS:
        raise InputError(f"remasking must be one of {', '.join(REMASKINGS)}, not {remasking!r}")


def _per_row(
    rows_RX: Tensor,
    keys_R: Tensor,
    temperature: float | Tensor,
    top_p: float | Tensor,
    top_k: int | Tensor | None,
) -> tuple[Tensor, ...]:
    """Keys, temperatures, top-p and top-k, as the back ends take them."""
    if not isinstance(temperature, Tensor) and not 0 <= temperature <= 1e38:
        raise InputError(f"temperature must be from 0 to 1e38, not {temperature}")
    if not isinstance(top_p, Tensor) and not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p}")
    if not isinstance(top_k, Tensor | None) and top_k < 1:
        raise InputError(f"top_k must be at least 1, or None, not {top_k}")
    shape, device = rows_RX.shape[:1], rows_RX.device

    def spread(value: float | Tensor, dtype: torch.dtype) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full(shape, value, dtype=dtype, device=device)
        return (value.expand(shape) if value.ndim == 0 else value).to(dtype)

    per_row = {
        "keys_R": keys_R.long(),
        "temperature_R": spread(temperature, torch.float32),
        "top_p_R": spread(top_p, torch.float32),
        "top_k_R": spread(0 if top_k is None else top_k, torch.int64),
    }
    check_shapes("draw", rows_RX=rows_RX, **per_row)
    return tuple(per_row.values())


def _empty_draws(keys_R: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    score_R = keys_R.new_empty(keys_R.shape, dtype=torch.float32)
    return keys_R.new_empty(keys_R.shape), score_R, torch.empty_like(score_R), torch.empty_like(score_R)


def _run_draw(
    logits_ABV: Tensor,
    per_row: Iterable[Tensor],
    mask_id: int,
    remasking: str,
    active_R: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A row that is not active is not read, and gives `mask_id`, -inf, -inf and 0."""
    if logits_ABV.shape[-1] <= (mask_id == 0):
        raise InputError("the vocabulary must hold a token other than the mask")
    if active_R is None:
        active_R = logits_ABV.new_ones(logits_ABV.shape[:2].numel(), dtype=torch.bool)
    backend = implementation("sampling", logits_ABV.device)
    return backend.draw(logits_ABV, *(x_R.contiguous() for x_R in per_row), active_R, mask_id, remasking)


@operator(lambda logits, keys, *_: _empty_draws(keys))
def _draw(
    logits_ABV: Tensor,
    keys_R: Tensor,
    temperature_R: Tensor,
    top_p_R: Tensor,
    top_k_R: Tensor,
    mask_id: int,
    remasking: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _run_draw(logits_ABV, (keys_R, temperature_R, top_p_R, top_k_R), mask_id, remasking)


@operator(lambda hidden, weight, keys, *_: _empty_draws(keys))
def _head_draw(
    hidden_RD: Tensor,
    weight_VD: Tensor,
    keys_R: Tensor,
    temperature_R: Tensor,
    top_p_R: Tensor,
    top_k_R: Tensor,
    mask_id: int,
    remasking: str,
    chunk_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    per_row = keys_R, temperature_R, top_p_R, top_k_R

    def chunk(hidden_CD: Tensor, per_row: Iterable[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits_CV = products(hidden_RD.device).linear(hidden_CD, weight_VD, None)
        return _run_draw(logits_CV[None], per_row, mask_id, remasking)

    if 0 < len(keys_R) <= chunk_rows:
        return chunk(hidden_RD, per_row)
    results = _empty_draws(keys_R)
    for first in range(0, len(keys_R), chunk_rows):
        rows = slice(first, first + chunk_rows)
        for result_R, part in zip(
            results, chunk(hidden_RD[rows], (x_R[rows] for x_R in per_row)), strict=True
        ):
            result_R[rows] = part
    return results


@operator(lambda hidden, weight, pick, keys, *_: _empty_draws(keys))
def _shared_head_draw(
    hidden_RD: Tensor,
    weight_VD: Tensor,
    pick_N: Tensor,
    keys_N: Tensor,
    temperature_N: Tensor,
    top_p_N: Tensor,
    top_k_N: Tensor,
    mask_id: int,
    remasking: str,
    chunk_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    per_draw, results = (keys_N, temperature_N, top_p_N, top_k_N), _empty_draws(keys_N)
    for first in range(0, len(hidden_RD), chunk_rows):
        logits_CV = products(hidden_RD.device).linear(hidden_RD[first : first + chunk_rows], weight_VD, None)
        own = torch.arange(len(pick_N), device=pick_N.device)
        if len(hidden_RD) > chunk_rows:
            own = own[(pick_N >= first) & (pick_N < first + chunk_rows)]
        for draws in own.split(min(chunk_rows, _CACHED_ROWS) if hidden_RD.is_cpu else chunk_rows):
            picked_CV = logits_CV.index_select(0, pick_N.take(draws) - first)
            parts = _run_draw(picked_CV[None], (x_N.take(draws) for x_N in per_draw), mask_id, remasking)
            for result_N, part in zip(results, parts, strict=True):
                result_N.index_copy_(0, draws, part)
    return results


@operator(lambda tokens, *_: tokens.new_empty(tokens.shape))
def _commit(
    tokens_BL: Tensor,
    drawn_BL: Tensor,
    score_BL: Tensor,
    k_B: Tensor,
    mask_id: int,
    threshold: float | None,
    editing_threshold: float | None = None,
) -> Tensor:
    log_threshold = None if threshold is None else _log(threshold)
    log_editing = math.inf if editing_threshold is None else _log(editing_threshold)
    tensors = (tensor.contiguous() for tensor in (tokens_BL, drawn_BL, score_BL, k_B))
    return implementation("sampling", tokens_BL.device).commit(*tensors, mask_id, log_threshold, log_editing)


@operator(lambda logits, tokens, *_: tokens.new_empty(tokens.shape))
def _unmask_topk(
    logits_BLV: Tensor,
    tokens_BL: Tensor,
    k_B: Tensor,
    mask_id: int,
    temperature: float,
    seed: int,
    top_p: float,
    top_k: int | None,
    remasking: str,
) -> Tensor:
    check_values(k_B >= 0, "k must be at least 0")
    # Hashed, so that neighbouring seeds share no keys.
    first_key = int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=7).digest())
    keys_R = torch.arange(first_key, first_key + tokens_BL.numel(), device=tokens_BL.device)
    active_R = ((tokens_BL == mask_id) & (k_B[:, None] > 0)).flatten()
    per_row = _per_row(keys_R[:, None], keys_R, temperature, top_p, top_k)
    drawn_R, score_R, *_ = _run_draw(logits_BLV, per_row, mask_id, remasking, active_R)
    check_values(
        ~score_R.isnan(), "the logits of a masked position hold NaN or +inf, or only -inf beside the mask's"
    )
    return _commit(tokens_BL, drawn_R.view_as(tokens_BL), score_R.view_as(tokens_BL), k_B, mask_id, None)
