"""CISPO's loss: a token's ratio is clipped as a weight, so no token loses its gradient.

canvasanneal train --objective.name own_objective.py:OBJECTIVE
"""

from typing import Any

from torch import Tensor

import canvasanneal as ca


def loss(scores: Any, config: Any) -> Tensor:
    """Log-probabilities are [groups, views, completions, positions], and 0 where nothing is scored."""
    weights = (scores.now_BVGN - scores.old_BVGN).exp().clamp(max=1 + config.clip).detach()
    advantages = scores.advantages_BG[:, None, :, None]
    # Dividing by the whole batch's tokens makes micro-batches and ranks add up to one update.
    return -(weights * advantages * scores.now_BVGN).sum() / scores.total_tokens


OBJECTIVE = ca.Objective(loss)
