"""The denoising losses that may go beside any objective: on the teacher's tokens, and on right replies.

Shapes: G completions a group, T turns a completion, L canvas positions, N = T * L, W views.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.rl.likelihood import IGNORED, View
from canvasanneal.rl.losses import even_weights
from canvasanneal.rl.noise import draw_masks
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.grpo.minibatches import Piece
from canvasanneal.training.keyed import Stream

_METRICS = {"distillation": "distillation_loss", "masked_loss": "masked_loss"}


def supervised_terms(config: TrainConfig) -> dict[str, str]:
    """The metric of each term that is switched on, by the setting that weighs it."""
    return {term: metric for term, metric in _METRICS.items() if getattr(config.objective, term)}


def supervised_pieces(
    config: TrainConfig, skeleton: Policy, rollouts: Rollouts, step: int, group: int, rows_G: np.ndarray
) -> Iterator[Piece]:
    if config.objective.distillation and (rollouts.commit_step_BGN[group] < 0).any():
        rng = Stream.DISTILLATION.rng(config.seed, step, group)
        view = teacher_view(rollouts, group, skeleton.mask_id, config.sampling.causal, rng)
        yield Piece(group, rows_G, [view.only(rows_G)], "distillation")
    right_G = rollouts.correct_BG[group].numpy()
    if config.objective.masked_loss and len(right := np.flatnonzero(rows_G & right_G)):
        # One reply stands for the others, and each solved problem counts the same.
        rng, weight = Stream.MASKED_LOSS.rng(config.seed, step, group), len(right) / right_G.mean()
        view = reply_view(rollouts, group, row := rng.choice(right), skeleton, rng)
        yield Piece(group, np.arange(len(rows_G)) == row, [view], "masked_loss", weight)


def supervised_loss(term: str, pieces: Sequence[Piece], logprobs_WGN: Tensor, total_rows: int) -> Tensor:
    """One term's share of the batch's mean cross-entropy, from pieces of any term."""
    scored_WGN = torch.as_tensor(np.array([piece.views[0].scored_GN for piece in pieces])).to(
        logprobs_WGN.device
    )
    losses_W = -(logprobs_WGN * even_weights(scored_WGN)).sum(dim=(1, 2)) / total_rows
    return (losses_W * losses_W.new_tensor([piece.weight * (piece.term == term) for piece in pieces])).sum()


def teacher_view(
    rollouts: Rollouts, group: int, mask_id: int, causal: bool, rng: np.random.Generator
) -> View:
    """The teacher's tokens masked at a uniform rate, as in Eq. 2, on a canvas that is otherwise blank."""
    contexts, tokens_GN, step_GN, _ = rollouts.arrays(group)
    teacher_GN = step_GN < 0
    noise_GN = np.where(teacher_GN, rng.random(tokens_GN.shape[1]), np.inf)
    hidden_GN = teacher_GN & (noise_GN <= np.maximum(rng.random(), noise_GN.min(axis=1, keepdims=True)))
    canvas_GN = np.where(teacher_GN & ~hidden_GN, tokens_GN, mask_id)
    return View(contexts, canvas_GN, np.where(hidden_GN, tokens_GN, IGNORED), tokens_GN, causal=causal)


def reply_view(rollouts: Rollouts, group: int, row: int, model: Policy, rng: np.random.Generator) -> View:
    """One completion, padded and masked as SFT's targets are. The teacher's tokens stay visible."""
    contexts, tokens_GN, step_GN, live_GN = rollouts.arrays(group)
    padded_GN = np.where(live_GN, tokens_GN, model.eos_id)
    masked_GN, length = np.zeros_like(live_GN), rollouts.length
    for context, live_L, masked_L in zip(
        contexts.length_GT[row], *(x[row].reshape(-1, length) for x in (live_GN, masked_GN)), strict=True
    ):
        if context < 0:
            break
        # A block model's target ends with the block of its end token.
        size = model.block_size
        span = model.blocks.end(context, int(live_L.sum())) - context if size else length
        masked_L[:span] = draw_masks(span, size, rng)[0][:length]
    masked_GN &= step_GN >= 0
    canvas_GN = np.where(masked_GN, model.mask_id, padded_GN)
    return View(contexts, canvas_GN, np.where(masked_GN, padded_GN, IGNORED), padded_GN)
