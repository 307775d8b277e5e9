"""One pass over every open canvas, all on the device, so that a CUDA graph can replay it.

Shapes: S slots with the spare one, L canvas length, T tokens that run, R outputs read, D hidden size.
"""

from typing import Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from canvasanneal.models.gemma import DiffusionGemma
from canvasanneal.models.packing import Spanned
from canvasanneal.models.policy import Policy

Array = TypeVar("Array")


class CanvasPlan(NamedTuple, Generic[Array]):
    """What a step does, as int64 arrays. The host knows every token, since it reads each step's draws."""

    ids_T: Array
    positions_T: Array
    store_T: Array
    key_bounds: Array
    canvas_from_T: Array
    signal_T: Array
    """The place in `Predictions` of each token's signal."""
    read_R: Array
    place_R: Array
    """The place in `Predictions` of each read: slot * L + column."""
    key_R: Array
    temperature_R: Array
    """The bits of a float64."""
    is_given_R: Array
    """Empty if every canvas is at its last step, which needs no signal and so only half of the head."""


class Predictions(NamedTuple):
    """What the latest step found at each position of each slot's canvas."""

    tokens_SL2: Tensor
    """The draw and the argmax."""
    figures_SL2: Tensor
    """The draw's log-probability and the entropy, both tempered."""
    signal_SLD: Tensor
    """The mean of the embeddings under those probabilities. A further slot stays zero, for no signal."""

    @classmethod
    def allocate(cls, model: Policy, slots: int, length: int) -> Self:
        device = model.device
        return cls(
            torch.zeros(slots, length, 2, dtype=torch.int64, device=device),
            torch.zeros(slots, length, 2, dtype=torch.float32, device=device),
            torch.zeros(slots + 1, length, model.hidden_size, dtype=model.dtype, device=device),
        )


def redraw(
    model: Policy, predictions: Predictions, cache: Tensor | None, plan: CanvasPlan[Tensor], extent: int
) -> None:
    assert isinstance(model, DiffusionGemma)
    tokens_P2, figures_P2, signal_PD = (x.flatten(0, 1) for x in predictions)
    batch = Spanned(
        plan.ids_T,
        plan.positions_T,
        plan.key_bounds.int().view(len(plan.ids_T), -1, 2),
        plan.read_R,
        extent,
        cache,
        plan.store_T,
        plan.canvas_from_T,
        signal_PD.index_select(0, plan.signal_T),
    )
    goes_on = len(plan.is_given_R) > 0
    draws = model.redraw(batch, plan.key_R, plan.temperature_R.view(torch.float64).float(), goes_on)
    if goes_on:  # a given token is certain, whatever the model predicts there
        given_RD = model.embed_tokens(functional.embedding, plan.ids_T.take(plan.read_R))
        signal_RD = given_RD.where(plan.is_given_R[:, None].bool(), draws.embeddings)
        signal_PD.index_copy_(0, plan.place_R, signal_RD)
    tokens_P2.index_copy_(0, plan.place_R, torch.stack([draws.tokens, draws.argmax], 1))
    figures_P2.index_copy_(0, plan.place_R, torch.stack([draws.logprobs, draws.entropy], 1))
