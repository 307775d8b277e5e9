"""A mask ratio for each prompt, aimed at groups that are partly right.

A prompt's student is left as much of the end of the trace as it finds unsurprising: the longest suffix whose
one-step surprise fits a budget. That costs one forward, and works on a prompt that was never seen before.
One budget serves all prompts, and feedback moves it until groups that are too easy and too hard balance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from torch import Tensor

from canvasanneal.methods import Guidance, Policy, Rollouts, Start, require

_LEAST_BUDGET = 0.1  # nats. Less would give no real help, and would take many rounds to climb back from.


@dataclass
class Options:
    fade: tuple[float, float] = (0.7, 0.9)
    """Between these shares of the run, the least mask ratio rises from 0 to 1."""

    def __post_init__(self) -> None:
        start, end = self.fade
        require(0 <= start < end <= 1, f"guidance.fade must be a rising range within [0, 1], not {self.fade}")


class Adaptive(Guidance):
    options = Options
    needs_mask = True
    _steered: Sequence[int] = ()
    """The slots of the latest round whose ratios the budget chose."""

    def mask_ratios(self, policy: Policy, starts: list[Start]) -> list[float]:
        floor, ratios, p_pure = self._floor(starts[0]), [1.0] * len(starts), self.config.curriculum.p_pure
        steered = [
            start for start in starts if start.rng.random() >= p_pure and len(start.trace) and floor < 1
        ]
        self._steered = [start.slot for start in steered]
        if steered:
            surprises = [-logprobs for logprobs in self.actor.trace_logprobs(policy, steered)]
            first = median(float(surprise.sum()) for surprise in surprises) / 2
            budget = self.state.setdefault("surprise_budget", max(first, 1.0))
            for slot, surprise in zip(self._steered, surprises, strict=True):
                ratios[slot] = max(floor, affordable_mask_ratio(surprise, budget))
        return ratios

    def observe(self, rollouts: Rollouts) -> None:
        if not self._steered:
            return
        floor, right_BG = self._floor(rollouts.starts[0]), rollouts.correct_BG
        ratios = {slot: rollouts.starts[slot].mask_ratio for slot in self._steered}
        # Help that leaves no room to answer is too much, however wrong the group is.
        has_too_much_B = right_BG.all(dim=1) | rollouts.teacher_BGN.flatten(1).all(dim=1)
        self.state["surprise_budget"] = next_budget(
            self.state["surprise_budget"],
            too_easy=fmean(m < 1 and bool(has_too_much_B[slot]) for slot, m in ratios.items()),
            too_hard=fmean(m > floor and not right_BG[slot].any() for slot, m in ratios.items()),
        )

    def _floor(self, start: Start) -> float:
        """The least mask ratio. The last round is blank, even if it begins before the fade is over."""
        return least_mask_ratio(1.0 if start.is_last else start.progress, self.config.guidance.fade)


def affordable_mask_ratio(surprise_M: Tensor, budget: float) -> float:
    """The share of a trace, from its end, whose negative log-probabilities sum to at most `budget`."""
    return int((surprise_M.flip(0).cumsum(0) <= budget).sum()) / len(surprise_M)


def least_mask_ratio(progress: float, fade: tuple[float, float]) -> float:
    """A floor that rises to 1, so that a run ends on a blank canvas however hard its prompts still are."""
    start, end = fade
    return min(1.0, max(0.0, (progress - start) / (end - start)))


def next_budget(budget: float, too_easy: float, too_hard: float) -> float:
    """The budget after shares of groups were all right with help to spare, and all wrong with help unused."""
    return max(_LEAST_BUDGET, budget * math.exp(too_easy - too_hard))


GUIDANCE = Adaptive()
