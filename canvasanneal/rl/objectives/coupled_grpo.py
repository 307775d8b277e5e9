"""Coupled-GRPO (DiffuCoder): each token is scored fully masked, and in one of two complementary views."""

import numpy as np
from torch import Tensor

from canvasanneal.rl.config import ObjectiveConfig
from canvasanneal.rl.objectives.parts import (
    Maskable,
    Masking,
    Objective,
    Scores,
    Terms,
    clipped_terms,
    even_weights,
    k3,
    leave_one_out,
    row_weights,
)

_RATES = (0.2, 0.8)


def draw(group: Maskable, config: ObjectiveConfig, rng: np.random.Generator) -> list[Masking]:
    open_GN, rate = group.open_GN, rng.uniform(*_RATES)
    chosen_GN = rng.random(open_GN.shape) < rate
    return [
        Masking(open_GN),
        Masking(open_GN & chosen_GN, rate=rate),
        Masking(open_GN & ~chosen_GN, rate=1 - rate),
    ]


def loss(scores: Scores, config: ObjectiveConfig) -> Terms:
    def coupled(logprobs_BVGN: Tensor) -> Tensor:
        return (logprobs_BVGN / scores.rate_BV[..., None, None]).sum(dim=1) / 2

    now_BGN, reference = coupled(scores.now_BVGN), scores.reference_BVGN
    return clipped_terms(
        now_BGN - coupled(scores.old_BVGN),
        leave_one_out(scores)[..., None],
        None if reference is None else k3(coupled(reference) - now_BGN),
        even_weights(scores.live_BGN) * row_weights(scores, config, "tokens")[..., None],
        config,
    )


OBJECTIVE = Objective(loss, draw, skips_tied_groups=True)
