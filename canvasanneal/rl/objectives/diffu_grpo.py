"""diffu-GRPO (Zhao et al., 2025), as Eq. 5 and 6: clipped token ratios of the one-step likelihood."""

from canvasanneal.rl.config import ObjectiveConfig
from canvasanneal.rl.objectives.parts import (
    Objective,
    Scores,
    Terms,
    clipped_terms,
    even_weights,
    k3,
    row_weights,
)


def loss(scores: Scores, config: ObjectiveConfig) -> Terms:
    now, reference = scores.now_BVGN, scores.reference_BVGN
    return clipped_terms(
        now - scores.old_BVGN,
        scores.advantages_BG[:, None, :, None] * scores.correction_BVGN,
        None if reference is None else k3(reference - now),
        even_weights(scores.scored_BVGN) * row_weights(scores, config, "completions")[:, None, :, None],
        config,
    )


OBJECTIVE = Objective(loss, skips_tied_groups=True)
