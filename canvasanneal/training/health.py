"""Signs that a run is going wrong, read from each update's metrics."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from canvasanneal.errors import RunError

OF_TOOLS = "/tools"
"""Ends the name under which the faults of a source's tools are counted."""
_SKIPS_BEFORE_ABORT = 3
_UNGRADED_ROUNDS_BEFORE_ABORT = 3
_SILENT_ROUNDS_BEFORE_WARNING = 3

logger = logging.getLogger(__name__)


class RewardsFail(RunError):
    """The run stops for its rewards to be mended."""


@dataclass
class Health:
    """The counts of faults, and the warnings. It is checkpointed, so its fields are JSON values."""

    skipped_updates: int = 0
    skips_in_a_row: int = 0
    silent_rounds: int = 0
    last_round: int = 0
    ungraded_rounds: dict[str, int] = field(default_factory=dict)
    """Each source's number of rounds in a row with no reward at all."""
    reward_faults: dict[str, str] = field(default_factory=dict)
    """The cause for each source that had none in the latest round."""
    warnings: list[str] = field(default_factory=list)

    def observe(
        self, step: int, metrics: dict[str, Any], is_last: bool, reward_faults: Mapping[str, str | None]
    ) -> None:
        self._watch_gradient(step, metrics["grad_norm"])
        if "round" in metrics:
            self._watch_rewards(step, metrics["round"], is_last, reward_faults)
            self._watch_signal(step, metrics, is_last)

    def _watch_gradient(self, step: int, norm: float) -> None:
        if math.isfinite(norm):
            self.skips_in_a_row = 0
            return
        self.skipped_updates += 1
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= _SKIPS_BEFORE_ABORT:
            raise RunError(
                f"the gradient was not finite at {self.skips_in_a_row} updates in a row, up to step {step}. "
                "None was applied and the checkpoints are intact; try a lower optimizer.learning_rate"
            )
        self.warn(f"step {step}: the gradient is not finite, so every rank skipped this update")

    @property
    def fault_is_new(self) -> bool:
        """Whether rewards failed in the latest round, and in none just before it."""
        return max((self.ungraded_rounds[source] for source in self.reward_faults), default=0) == 1

    def _watch_rewards(self, step: int, number: int, is_last: bool, faults: Mapping[str, str | None]) -> None:
        is_new = number != self.last_round
        if is_new:
            self.reward_faults = {source: cause for source, cause in faults.items() if cause}
            for source, cause in faults.items():
                self.ungraded_rounds[source] = self.ungraded_rounds.get(source, 0) + 1 if cause else 0
        for source, cause in self.reward_faults.items():
            count, label = self.ungraded_rounds[source], source.removesuffix(OF_TOOLS)
            whose = f" of {label}" if label else ""
            finding = f"no completion{whose} got a reward"
            if source != label:
                finding = f"most episodes{whose} that used their tools were lost"
            # A run must not end on a fault that has lasted, or that was there all along.
            if count >= _UNGRADED_ROUNDS_BEFORE_ABORT or (is_last and count >= min(2, number)):
                raise RewardsFail(
                    f"{finding} in {count} round(s) in a row, up to step {step}: "
                    f"{cause}. Mend that and add --resume, which goes back to where it began"
                )
            if is_new and count == 1:
                self.warn(f"step {step}: {finding} in this round: {cause}")

    def _watch_signal(self, step: int, metrics: dict[str, Any], is_last: bool) -> None:
        is_new, self.last_round = metrics["round"] != self.last_round, metrics["round"]
        if self.reward_faults:  # rewards that are missing have not tied
            return
        if is_new:
            self.silent_rounds = self.silent_rounds + 1 if metrics["no_signal_fraction"] == 1 else 0
        short_and_silent = is_last and self.silent_rounds == self.last_round < _SILENT_ROUNDS_BEFORE_WARNING
        if short_and_silent or (is_new and self.silent_rounds == _SILENT_ROUNDS_BEFORE_WARNING):
            # Only advantages that come from verdicts can all be 0 where rewards differ.
            what = "rewards"
            remedy = "a warm-up, a lower curriculum.p_pure or a higher sampling.temperature"
            if metrics.get("reward_std"):
                what, remedy = "verdicts", "objective.advantages reward, or another task.pass_mark,"
            self.warn(
                f"step {step}: no group carries signal, since {what} tied within every group for "
                f"{self.silent_rounds} round(s). Read samples.jsonl; {remedy} may help"
            )

    def warn(self, *findings: str | None) -> None:
        for finding in filter(None, findings):
            self.warnings.append(finding)
            logger.warning(finding)
