"""Each prompt's own mask ratio, as `rl.adaptive` describes."""

from collections.abc import Sequence
from statistics import fmean, median

import numpy as np
from torch import Tensor

from canvasanneal import distributed
from canvasanneal.models.policy import Policy
from canvasanneal.rl import adaptive
from canvasanneal.rl.likelihood import IGNORED, blank_view
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.training.batching import frozen_logprobs
from canvasanneal.training.grpo.guidance.base import Guidance


class Adaptive(Guidance):
    _steered: Sequence[int] = ()
    """The slots of the latest round whose ratios the budget chose."""

    def mask_ratios(self, policy: Policy, starts: list[Start]) -> list[float]:
        floor, ratios, p_pure = self._floor(starts[0]), [1.0] * len(starts), self.config.curriculum.p_pure
        steered = [
            start for start in starts if start.rng.random() >= p_pure and len(start.trace) and floor < 1
        ]
        self._steered = [start.slot for start in steered]
        if steered:
            surprises = self._surprises(policy, steered)
            first = median(float(surprise.sum()) for surprise in surprises) / 2
            budget = self.state.setdefault("surprise_budget", max(first, 1.0))
            for slot, surprise in zip(self._steered, surprises, strict=True):
                ratios[slot] = max(floor, adaptive.affordable_mask_ratio(surprise, budget))
        return ratios

    def observe(self, rollouts: Rollouts) -> None:
        if not self._steered:
            return
        floor, right_BG, full_B = (
            self._floor(rollouts.starts[0]),
            rollouts.correct_BG,
            rollouts.fills_canvas_B,
        )
        ratios = {slot: rollouts.starts[slot].mask_ratio for slot in self._steered}
        self.state["surprise_budget"] = adaptive.next_budget(
            self.state["surprise_budget"],
            # Help that leaves no room to answer is too much, however wrong the group is.
            too_easy=fmean(m < 1 and bool(right_BG[slot].all() | full_B[slot]) for slot, m in ratios.items()),
            too_hard=fmean(m > floor and not right_BG[slot].any() for slot, m in ratios.items()),
        )

    def _floor(self, start: Start) -> float:
        """The last round is blank, even in a run of so few that it begins before the fade is over."""
        is_last = self.config.ends_curriculum(start.round)
        return adaptive.least_mask_ratio(1.0 if is_last else start.progress, self.config.guidance.fade)

    def _surprises(self, policy: Policy, starts: Sequence[Start]) -> list[Tensor]:
        """The one-step negative log-probability of each token of each trace."""
        length = self.config.sampling.length
        share = distributed.my_share([len(start.prompt) + length for start in starts])
        views = [
            blank_view(
                start.prompt.numpy(),
                np.pad(start.trace, (0, length - len(start.trace)), constant_values=IGNORED)[None],
                self.mask_id,
                self.config.sampling.causal,
            )
            for start in (starts[index] for index in share)
        ]
        scores = frozen_logprobs(policy, views, self.config.engine.micro_batch_tokens)
        return distributed.merge(
            {index: -row[0, : len(starts[index].trace)] for index, row in zip(share, scores, strict=True)}
        )


GUIDANCE = Adaptive()
