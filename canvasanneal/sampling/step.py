"""One denoising step, all on the device: it never waits for the host, so a CUDA graph can replay it.

A row lives in a slot of W cells, prompt first. One more slot, the last, takes whatever padding writes.
Shapes: S slots with that one, L block length, T tokens that run, R outputs read, N draws.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from canvasanneal.kernels.constants import Remasking
from canvasanneal.models.packing import Batch, Packed, Ranges, Spanned
from canvasanneal.models.policy import Policy
from canvasanneal.ops.sampling import commit
from canvasanneal.sampling.uniform.step import CanvasPlan, Predictions, redraw

Array = TypeVar("Array")


class Plan(NamedTuple, Generic[Array]):
    """What a step does, as int64 indices. The host knows how many masks a block has, but not where."""

    positions_T: Array
    cells_T: Array
    store_T: Array
    """Where in a cache each token's key and value go."""
    token_bounds: Array
    read_bounds: Array
    key_bounds: Array
    """For a block model, each token's ranges of the cache, in the order of their text."""
    rank_R: Array
    """Which mask a read is for: slot * L + its rank among the block's masks. With editing, among those
    that the block opened with."""
    base_R: Array
    """The token whose output predicts the block's first position."""
    floor_R: Array
    """The row's first token, which a shifted read cannot precede."""
    pick_N: Array
    """The read that a draw uses. Rows that share a pass share reads."""
    slot_N: Array
    key_N: Array
    block_S: Array
    """The first cell of each slot's current block."""
    k_S: Array


class Longest(NamedTuple):
    """Upper bounds on one row's ranges, which size the attention kernel's grid."""

    tokens: int
    reads: int
    keys: int


class Fixed(NamedTuple):
    """The settings that all rows share, and that a graph holds as constants."""

    block_length: int
    threshold: float | None
    remasking: Remasking
    editing_threshold: float | None = None


@dataclass(frozen=True)
class State:
    """Everything that a step reads or changes, besides its plan."""

    fixed: Fixed
    tokens_SW: Tensor
    block_SL: Tensor
    """Each slot's current block, as the latest step left it."""
    draws_SL3: Tensor
    """The score, log-probability and entropy of that step's draws; -inf where it made none."""
    temperature_S: Tensor
    top_p_S: Tensor
    top_k_S: Tensor
    cache: Tensor | None
    seated_SW: Tensor | None
    """With editing, each row as it was seated. Only the cells that were masks then are ever written."""
    predictions: Predictions | None
    """Under uniform noise, where a step leaves its results."""

    @classmethod
    def allocate(cls, model: Policy, slots: int, width: int, fixed: Fixed, cached: bool) -> "State":
        blocks, device = (slots + 1, fixed.block_length), model.device
        cache_shape = model.cache_shape((slots + 1) * width) if cached else None
        tokens_SW = torch.full((slots + 1, width), model.eos_id, device=device)
        return cls(
            fixed,
            tokens_SW=tokens_SW,
            block_SL=torch.zeros(blocks, device=device, dtype=torch.int64),
            draws_SL3=torch.zeros((*blocks, 3), device=device, dtype=torch.float32),
            temperature_S=torch.zeros(slots + 1, device=device, dtype=torch.float32),
            top_p_S=torch.ones(slots + 1, device=device, dtype=torch.float32),
            top_k_S=torch.zeros(slots + 1, device=device, dtype=torch.int64),
            cache=None if cache_shape is None else torch.empty(cache_shape, dtype=model.dtype, device=device),
            seated_SW=None if fixed.editing_threshold is None else tokens_SW.clone(),
            predictions=None if model.has_mask else Predictions.allocate(model, *blocks),
        )


def denoise(model: Policy, state: State, plan: Plan[Tensor] | CanvasPlan[Tensor], longest: Longest) -> None:
    # Below autograd the ops skip their Python gradient wrappers, as in inference mode, but tensors that
    # outlive the step (weights that DeepSpeed gathers, a library's caches) stay usable for training.
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        if isinstance(plan, CanvasPlan):
            assert state.predictions
            redraw(model, state.predictions, state.cache, plan, longest.keys)
        else:
            _denoise(model, state, plan, longest)


def _denoise(model: Policy, state: State, plan: Plan[Tensor], longest: Longest) -> None:
    tokens, (block_length, threshold, remasking, editing_threshold) = state.tokens_SW.view(-1), state.fixed
    cells_SL = plan.block_S[:, None] + torch.arange(block_length, device=tokens.device)
    before_SL = tokens.take(cells_SL)
    open_SL = before_SL if state.seated_SW is None else state.seated_SW.take(cells_SL)
    masks_first_SL = (open_SL != model.mask_id).to(torch.uint8).argsort(dim=1, stable=True)
    column_R = masks_first_SL.take(plan.rank_R)
    read_R = torch.maximum(plan.base_R + column_R, plan.floor_R)
    batch = _batch(model, state, plan, longest, tokens.take(plan.cells_T), read_R)
    column_N, slot_N = column_R.take(plan.pick_N), plan.slot_N
    drawn_N, *figures = model.draw(
        batch,
        plan.pick_N,
        plan.key_N + column_N,
        state.temperature_S.take(slot_N),
        top_p=state.top_p_S.take(slot_N),
        top_k=state.top_k_S.take(slot_N),
        remasking=remasking,
    )

    place_N = torch.add(column_N, slot_N, alpha=block_length)
    # Not `put_`, which torch's deterministic mode refuses.
    drawn_SL = before_SL.view(-1).index_copy(0, place_N, drawn_N).view(-1, block_length)
    state.draws_SL3.fill_(-torch.inf).view(-1, 3).index_copy_(0, place_N, torch.stack(figures, 1))
    score_SL = state.draws_SL3.select(2, 0)
    after_SL = commit(
        before_SL,
        drawn_SL,
        score_SL,
        plan.k_S,
        mask_id=model.mask_id,
        threshold=threshold,
        editing_threshold=editing_threshold,
    )
    tokens.index_copy_(0, cells_SL.view(-1), state.block_SL.copy_(after_SL).view(-1))


def _batch(
    model: Policy, state: State, plan: Plan[Tensor], longest: Longest, ids_T: Tensor, read_R: Tensor
) -> Batch:
    if model.block_size:
        spans = plan.key_bounds.int().view(len(ids_T), -1, 2)
        return Spanned(ids_T, plan.positions_T, spans, read_R, longest.keys, state.cache, plan.store_T)
    return Packed(
        ids_T=ids_T,
        positions_T=plan.positions_T,
        tokens=Ranges(plan.token_bounds.int(), longest.tokens),
        read_R=read_R,
        reads=Ranges(plan.read_bounds.int(), longest.reads),
        keys=Ranges(plan.key_bounds.int(), longest.keys),
        cache=state.cache,
        cells_T=plan.store_T,
    )
