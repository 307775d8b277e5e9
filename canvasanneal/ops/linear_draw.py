"""A head's draw, argmax, entropy and average embedding, in one pass over its table.

Shapes: R rows, D hidden, V vocabulary in N spans, C a chunk of whole spans. Nothing waits for a GPU.

This is online softmax, as in FlashAttention, with the table as both keys and values. A chunk's logits become
weights where they lie, and multiply the same part of the table. Each span draws a token as it passes, and at
the end one span is drawn by its mass, so the token is the one that `sampling.draw` gives for the same key.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from canvasanneal.errors import InputError
from canvasanneal.kernels.constants import FAINTEST, SPAN
from canvasanneal.ops import autocast
from canvasanneal.ops.backends import backend_for, implementation
from canvasanneal.ops.logprobs import (
    check_temperatures,
    checked_softcap,
    products,
    row_temperatures,
)
from canvasanneal.ops.reference import linear_draw as reference
from canvasanneal.ops.reference.sampling import pick, splitmix64
from canvasanneal.ops.registry import check_floats, check_int64, check_integers, check_shapes, operator

_OP = "linear_draw"
# A chunk's tokens and bytes. The tokens do not depend on the rows, so a row is summed in one order in any
# batch. A GPU reads and writes its running sum once a chunk, so there chunks are wide; in bf16 16,384 rows
# share one reading of the table. A CPU keeps a chunk and its part of the table in the cache.
_GPU_CHUNK, _CPU_CHUNK = (4 * SPAN, 2**29), (SPAN, 2**24)


class Draws(NamedTuple):
    """What `linear_draw` finds for each row."""

    tokens: Tensor
    logprobs: Tensor
    argmax: Tensor
    entropy: Tensor
    embeddings: Tensor


def linear_draw(
    hidden: Tensor,
    weight: Tensor,
    keys: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    softcap: float | None = None,
    average: bool = True,
    chunk_bytes: int | None = None,
) -> Draws:
    """A token for each row from p = softmax(softcap · tanh(hidden @ weight.T / softcap) / temperature).

    The shapes are [R, D], [V, D] and [R] integer keys; the temperature is a positive number or [R]. A draw
    depends only on its row, key and temperature. The results have no gradient:

    - `tokens` and `argmax`, int64 [R]. Of equal logits, the argmax is the first.
    - `logprobs`, log p of the tokens, and `entropy`, of p in nats, both fp32 [R].
    - `embeddings`, p @ weight, [R, D] in the inputs' dtype. Without `average` it is [R, 0], at half the work.

    Logits exist `chunk_bytes` at a time. A row whose logits hold NaN gives tokens in range, and NaN. In fp16
    a chunk's sum can overflow if a column of the weight has a mean beyond ±4.
    """
    hidden, weight = autocast.lower(hidden, weight)
    check_floats(_OP, hidden, weight)
    check_integers(_OP, keys=keys)
    if check_shapes(_OP, hidden_RD=hidden, weight_VD=weight, keys_R=keys)["V"] == 0:
        raise InputError(f"{_OP}: weight has no rows")
    columns, default_bytes = _GPU_CHUNK if hidden.is_cuda else _CPU_CHUNK
    chunk_bytes = chunk_bytes or default_bytes
    check_int64(_OP, chunk_bytes=chunk_bytes)
    rows = max(chunk_bytes // (min(columns, weight.shape[0]) * hidden.element_size()), 1)
    inputs = hidden.detach(), weight.detach(), keys.long(), row_temperatures(_OP, hidden, temperature)
    return Draws(*_linear_draw(*inputs, checked_softcap(_OP, softcap), bool(average), rows, columns))


def _empty_draws(hidden_RD: Tensor, average: bool) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    rows, width = hidden_RD.shape
    tokens_R, logprobs_R = (hidden_RD.new_empty(rows, dtype=dtype) for dtype in (torch.int64, torch.float32))
    embeddings_RD = hidden_RD.new_empty(rows, width if average else 0)
    return tokens_R, logprobs_R, torch.empty_like(tokens_R), torch.empty_like(logprobs_R), embeddings_RD


def _fake(hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _empty_draws(hidden, rest[-3])


@operator(_fake)
def _linear_draw(
    hidden_RD: Tensor,
    weight_VD: Tensor,
    keys_R: Tensor,
    temperature_R: Tensor,
    softcap: float,
    average: bool,
    rows: int,
    columns: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    check_temperatures(_OP, temperature_R)
    results, per_row = _empty_draws(hidden_RD, average), (hidden_RD, splitmix64(keys_R), 1 / temperature_R)
    if len(hidden_RD) == 0:
        return results
    blocks = -(-len(hidden_RD) // rows)  # of equal size, since a short one would read the table for little
    for hidden, bits, scale, *outs in zip(
        *(x.tensor_split(blocks) for x in (*per_row, *results)), strict=True
    ):
        parts = _draw_block(hidden, weight_VD, bits, scale, softcap, average, columns)
        for result, part in zip(outs, parts, strict=True):
            result.copy_(part)
    return results


def _draw_block(
    hidden_RD: Tensor,
    weight_VD: Tensor,
    bits_R: Tensor,
    scale_R: Tensor,
    softcap: float,
    average: bool,
    columns: int,
) -> Draws:
    device = hidden_RD.device
    backend, product = implementation("linear_draw", device), products(device)
    add_embeddings = (reference if backend_for(device) == "triton" else backend).add_embeddings
    tally = reference.Tally.start(len(hidden_RD), len(weight_VD), device)
    sum_RD = scale_R.new_zeros(len(hidden_RD), hidden_RD.shape[1] if average else 0)
    for first in range(0, len(weight_VD), columns):
        weight_CD = weight_VD[first : first + columns]
        chunk_RC = product.linear(hidden_RD, weight_CD, None)
        backend.weigh_chunk(chunk_RC, first, bits_R, scale_R, softcap, tally)
        if average:
            add_embeddings(sum_RD, tally.decay_R, chunk_RC, weight_CD)
        del chunk_RC  # before the next is made

    peak_R1, scale_R1 = tally.peaks_RN[:, -1:], scale_R[:, None]
    gaps_RN = ((tally.peaks_RN - peak_R1) * scale_R1).clamp_min(FAINTEST)
    shares_RN = gaps_RN.exp().where(gaps_RN > FAINTEST, 0)
    masses_RN = tally.masses_RN * shares_RN
    mass_R, moment_R = masses_RN.sum(1), (tally.moments_RN * shares_RN + masses_RN * gaps_RN).sum(1)
    span_R1, log_mass_R = pick(masses_RN, bits_R >> 40)[:, None], mass_R.log()
    return Draws(
        tokens=tally.tokens_RN.gather(1, span_R1)[:, 0],
        logprobs=tally.gaps_RN.add_(gaps_RN).gather(1, span_R1)[:, 0] - log_mass_R,
        argmax=tally.argmax_R,
        entropy=log_mass_R - moment_R / mass_R,
        embeddings=sum_RD.div_(mass_R[:, None]),
    )
