"""Coupled-GRPO (DiffuCoder): each token is scored fully masked, and in one of two complementary views."""

import numpy as np
from torch import Tensor

from canvasanneal import methods
from canvasanneal.methods import Config, Maskable, Masking, Scores

_RATES = (0.2, 0.8)


def draw(group: Maskable, config: Config, rng: np.random.Generator) -> list[Masking]:
    open_GN, rate = group.open_GN, rng.uniform(*_RATES)
    chosen_GN = rng.random(open_GN.shape) < rate
    return [
        Masking(open_GN),
        Masking(open_GN & chosen_GN, rate=rate),
        Masking(open_GN & ~chosen_GN, rate=1 - rate),
    ]


def loss(scores: Scores, config: Config) -> methods.Loss:
    log_ratio_BGN = _coupled(scores.now_BVGN, scores) - _coupled(scores.old_BVGN, scores)
    advantages_BG1 = methods.leave_one_out(scores)[..., None]
    return methods.ppo_loss(log_ratio_BGN, advantages_BG1, _weights(scores, config), config)


def kl(scores: Scores, config: Config) -> Tensor:
    gap_BGN = _coupled(scores.reference_BVGN, scores) - _coupled(scores.now_BVGN, scores)
    return (methods.k3(gap_BGN) * _weights(scores, config)).sum()


def _coupled(logprobs_BVGN: Tensor, scores: Scores) -> Tensor:
    return (logprobs_BVGN / scores.rate_BV[..., None, None]).sum(dim=1) / 2


def _weights(scores: Scores, config: Config) -> Tensor:
    return methods.even_weights(scores.live_BGN) * methods.row_weights(scores, config, "tokens")[..., None]


OBJECTIVE = methods.Objective(loss, draw, kl=kl, skips_tied_groups=True)
