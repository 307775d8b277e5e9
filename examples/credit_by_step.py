"""Credit by denoising step: the earlier a step, the less of its completion's advantage it gets.

canvasanneal train --objective.name credit_by_step.py:OBJECTIVE --objective.discount 0.8
"""

from dataclasses import dataclass, replace

from torch import Tensor

from canvasanneal.methods import Config, Loss, Rollouts, Scores, default_advantages
from canvasanneal.methods.objectives import trajectory


@dataclass
class Options(trajectory.Options):
    discount: float = 0.9
    """The share of the next step's credit that a step gets."""


def advantages(rollouts: Rollouts, config: Config) -> Tensor:
    step_BGN = rollouts.commit_step_BGN
    last_BG1 = step_BGN.where(rollouts.live_BGN, 0).amax(dim=2, keepdim=True)
    return default_advantages(rollouts, config)[..., None] * config.discount ** (last_BG1 - step_BGN).relu()


def loss(scores: Scores, config: Config) -> Loss:
    value, metrics = trajectory.OBJECTIVE.loss(scores, config)
    # Dividing by the whole batch's tokens makes micro-batches and ranks add up to one mean.
    credit = (scores.advantages_BGN.abs() * scores.live_BGN).sum() / scores.total_tokens
    return value, {**metrics, "credit": credit}


OBJECTIVE = replace(trajectory.OBJECTIVE, loss=loss, advantages=advantages, options=Options)
