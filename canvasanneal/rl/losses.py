"""The parts that policy-gradient losses share. B groups, G completions a group."""

from numbers import Real

import torch
from torch import Tensor

from canvasanneal.errors import require
from canvasanneal.rl.objective import Config, Loss, Objective, Scores

_MAX_EXPONENT = 20.0
_RUNS_OWN = {"step", "round", "loss", "kl", "grad_norm", "learning_rate", "sampler_gap"}
_RUNS_OWN |= {"distillation_loss", "masked_loss", "rollout_time", "update_time"}


def objective_terms(objective: Objective, scores: Scores, config: Config) -> dict[str, Tensor]:
    """A micro-batch's shares of the `loss` with its KL penalty, the `kl`, and the objective's metrics."""
    loss, logged = result if isinstance(result := objective.loss(scores, config), tuple) else (result, {})
    require(isinstance(loss, Tensor) and loss.ndim == 0, "an objective's loss must be a scalar tensor")
    terms = {"loss": loss}
    if scores.reference_BVGN is not None:
        kl = (objective.kl or token_kl)(scores, config)
        terms = {"loss": loss + config.kl_weight * kl, "kl": kl}
    for name, value in logged.items():
        require(name not in _RUNS_OWN, f"the objective logs {name}, which the run logs too: rename it")
        is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        require(is_number, f"the objective logs {name}, which must be one number")
        terms[name] = torch.as_tensor(value, dtype=torch.float64)
    return terms


def ppo_loss(log_ratio: Tensor, advantages: Tensor, weights: Tensor, config: Config) -> Loss:
    """PPO's clipped loss, the weighted sum of −min(ρA, clip(ρ)A), and its `clip_fraction`."""
    ratio = _bounded_exp(log_ratio)
    free = ratio * advantages
    clipped = ratio.clamp(1 - config.clip, 1 + (config.clip_high or config.clip)) * advantages
    surrogate = (torch.minimum(free, clipped) * weights).sum()
    return -surrogate, {"clip_fraction": ((clipped < free) * weights).sum()}


def k3(gap: Tensor) -> Tensor:
    """The KL estimate e^d − d − 1 at a sampled token, d = ℓ_ref − ℓ."""
    return _bounded_exp(gap) - 1 - gap


def token_kl(scores: Scores, config: Config) -> Tensor:
    """Eq. 6's KL penalty, averaged over each completion's scored tokens and over the views."""
    per_view = k3(scores.reference_BVGN - scores.now_BVGN) * even_weights(scores.scored_BVGN)
    return per_view.mean(dim=1).sum() / scores.total_rows


def even_weights(marked: Tensor) -> Tensor:
    """Weights that average over the marked positions of the last dimension; all 0 where there are none."""
    return marked / marked.sum(dim=-1, keepdim=True).clamp(min=1)


def row_weights(scores: Scores, config: Config, published: str) -> Tensor:
    """Each completion's share [B, G] of the batch's mean, which is over "completions" or "tokens"."""
    if (config.average or published) == "tokens":
        return scores.live_BGN.sum(dim=2) / scores.total_tokens
    return torch.full_like(scores.advantages_BG, 1 / scores.total_rows)


def leave_one_out(scores: Scores) -> Tensor:
    """RLOO's advantages [B, G]: each reward less the mean of the others in its group."""
    size_B1 = scores.graded_BG.sum(dim=1, keepdim=True)
    return scores.advantages_BG * size_B1 / (size_B1 - 1).clamp(min=1)


def _bounded_exp(exponent: Tensor) -> Tensor:
    """exp, continued along its tangent where it would soon overflow; a clamp would lose the gradient."""
    capped = exponent.clamp(max=_MAX_EXPONENT)
    return capped.exp() * (1 + (exponent - capped))
