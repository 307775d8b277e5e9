"""diffu-GRPO (Zhao et al., 2025), as Eq. 5 and 6: PPO's clipped token ratios of the one-step likelihood."""

from torch import Tensor

from canvasanneal.methods import Config, Loss, Objective, Scores, even_weights, k3, ppo_loss, row_weights


def loss(scores: Scores, config: Config) -> Loss:
    advantages_BVGN = scores.advantages_BGN[:, None] * scores.correction_BVGN
    return ppo_loss(scores.now_BVGN - scores.old_BVGN, advantages_BVGN, _weights(scores, config), config)


def kl(scores: Scores, config: Config) -> Tensor:
    return (k3(scores.reference_BVGN - scores.now_BVGN) * _weights(scores, config)).sum()


def _weights(scores: Scores, config: Config) -> Tensor:
    return even_weights(scores.scored_BVGN) * row_weights(scores, config, "completions")[:, None, :, None]


OBJECTIVE = Objective(loss, kl=kl, skips_tied_groups=True)
