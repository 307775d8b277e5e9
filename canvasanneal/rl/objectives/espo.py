"""ESPO: one clipped ratio for each completion, from an estimate of its evidence lower bound."""

import numpy as np
from torch import Tensor

from canvasanneal.rl.config import ObjectiveConfig
from canvasanneal.rl.objectives.parts import (
    Maskable,
    Masking,
    Objective,
    Scores,
    Terms,
    choose,
    clipped_terms,
    even_weights,
    leave_one_out,
    row_weights,
)


def draw(group: Maskable, config: ObjectiveConfig, rng: np.random.Generator) -> list[Masking]:
    """Pairs of complementary views. Their sizes are uniform on 0..N, and evenly spaced over the group."""
    open_GN, size = group.open_GN, len(group.open_GN)
    maskings = []
    for _ in range(config.draws):
        shares_G = (rng.random() + np.arange(size) / size) % 1
        chosen_GN = choose(open_GN, np.floor(shares_G * (open_GN.sum(axis=1) + 1)), rng)
        maskings += [Masking(chosen_GN), Masking(open_GN & ~chosen_GN)]
    return maskings


def loss(scores: Scores, config: ObjectiveConfig) -> Terms:
    length_BG = scores.scored_BVGN[:, :2].sum(dim=(1, 3)).clamp(min=1)

    def bound(logprobs_BVGN: Tensor) -> Tensor:
        return (length_BG + 1) * (logprobs_BVGN * even_weights(scores.scored_BVGN)).sum(dim=3).mean(dim=1)

    now_BG, reference = bound(scores.now_BVGN), scores.reference_BVGN
    return clipped_terms(
        (now_BG - bound(scores.old_BVGN)) / length_BG,
        leave_one_out(scores),
        None if reference is None else (now_BG - bound(reference)).square() / (2 * length_BG),
        scores.scored_BVGN.any(dim=3).any(dim=1) * row_weights(scores, config, "completions"),
        config,
    )


OBJECTIVE = Objective(loss, draw, scores_past_end=True, skips_tied_groups=True)
