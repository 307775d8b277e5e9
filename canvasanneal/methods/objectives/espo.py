"""ESPO: one PPO ratio for each completion, from an estimate of its evidence lower bound (ELBO)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from canvasanneal import methods
from canvasanneal.methods import Config, Maskable, Masking, Scores


@dataclass
class Options:
    draws: int = 2
    """Pairs of complementary maskings over which each completion's ELBO is averaged."""

    def __post_init__(self) -> None:
        methods.require(self.draws > 0, f"objective.draws must be positive, not {self.draws}")


def draw(group: Maskable, config: Config, rng: np.random.Generator) -> list[Masking]:
    """Pairs of complementary views. Their sizes are uniform on 0..N, and evenly spaced over the group."""
    open_GN, size = group.open_GN, len(group.open_GN)
    maskings = []
    for _ in range(config.draws):
        shares_G = (rng.random() + np.arange(size) / size) % 1
        chosen_GN = methods.choose(open_GN, np.floor(shares_G * (open_GN.sum(axis=1) + 1)), rng)
        maskings += [Masking(chosen_GN), Masking(open_GN & ~chosen_GN)]
    return maskings


def loss(scores: Scores, config: Config) -> methods.Loss:
    log_ratio_BG = (_elbo(scores.now_BVGN, scores) - _elbo(scores.old_BVGN, scores)) / _length(scores)
    return methods.ppo_loss(log_ratio_BG, methods.leave_one_out(scores), _weights(scores, config), config)


def kl(scores: Scores, config: Config) -> Tensor:
    gap_BG = _elbo(scores.now_BVGN, scores) - _elbo(scores.reference_BVGN, scores)
    return (gap_BG.square() / (2 * _length(scores)) * _weights(scores, config)).sum()


def _length(scores: Scores) -> Tensor:
    return scores.scored_BVGN[:, :2].sum(dim=(1, 3)).clamp(min=1)


def _elbo(logprobs_BVGN: Tensor, scores: Scores) -> Tensor:
    mean_BG = (logprobs_BVGN * methods.even_weights(scores.scored_BVGN)).sum(dim=3).mean(dim=1)
    return (_length(scores) + 1) * mean_BG


def _weights(scores: Scores, config: Config) -> Tensor:
    return scores.scored_BVGN.any(dim=3).any(dim=1) * methods.row_weights(scores, config, "completions")


OBJECTIVE = methods.Objective(
    loss, draw, options=Options, kl=kl, scores_past_end=True, skips_tied_groups=True
)
