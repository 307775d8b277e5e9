"""Why a run is not learning. Each finding is made once, and names the setting to change."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean, variance
from typing import Any

import numpy as np
import torch

from canvasanneal.evaluation.statistics import paired_bootstrap
from canvasanneal.prompts import token_counts
from canvasanneal.training.config import RunConfig, TrainConfig
from canvasanneal.training.engines.base import WEIGHTS, Engine
from canvasanneal.training.preflight.checks import Setup
from canvasanneal.training.preflight.golds import gold_reply

_WINDOW = 5  # rounds
_SHARES = (
    "no_signal_fraction",
    "all_right_fraction",
    "overrun_fraction",
    "full_canvas_fraction",
    "guided_fraction",
)
_RUNAWAY_KL = 1.0  # nats a token
_GOLDS_COUNTED = 256
_TENSORS, _VALUES = 16, 32  # in the sample of the weights
_STEPS_TO_MOVE = 20
_LEAST_TRAVEL = 1e-4  # of the weights' size, over the run: a fortieth of what bf16 can tell apart
_ROUNDS_COMPARED = 20  # at most, at each end of a run
_CLEAR = 0.05  # the one-sided p-value of a fall in accuracy
_CLEAR_SPREADS = 3.0  # the standard errors of a fall in reward, whose rounds are not independent


@dataclass
class Diagnosis:
    """The findings and recent metrics. It is checkpointed with the run, so its fields are JSON values."""

    found: list[str] = field(default_factory=list)
    last_round: int = 0
    recent: list[dict[str, float]] = field(default_factory=list)
    """The shares of the latest rounds."""
    first_rewards: list[float] = field(default_factory=list)
    last_rewards: list[float] = field(default_factory=list)
    """The rewards of the earliest and the latest rounds, without the teacher's help."""
    first_weights: list[float] = field(default_factory=list)

    def begin(self, engine: Engine) -> None:
        self.first_weights = _weight_sample(engine)

    def observe(
        self, step: int, steps: int, metrics: dict[str, Any], engine: Engine, config: RunConfig
    ) -> Iterator[str]:
        """The new findings after an update. Every rank must iterate to the end."""
        findings = {}
        if step == min(_STEPS_TO_MOVE, steps) and self.first_weights:
            findings["weights"] = self._still_weights(engine, step, steps, config)
        if isinstance(config, TrainConfig):
            if (kl := metrics.get("kl") or 0.0) > _RUNAWAY_KL:
                findings["kl"] = (
                    f"the KL to the reference is running away, at {kl:.3g} nats a token. Try a lower "
                    "optimizer.learning_rate, fewer updates_per_round or a higher objective.kl_weight"
                )
            if metrics["round"] != self.last_round:
                self._add_round(metrics)
            if len(self.recent) == _WINDOW or (self.recent and step == steps):
                findings |= _round_findings(self.recent, config)
        for kind, finding in findings.items():
            if finding and kind not in self.found:
                self.found.append(kind)
                yield f"step {step}: {finding}"

    def decline(
        self, before: dict[str, Any] | None, after: dict[str, Any] | None, config: RunConfig
    ) -> str | None:
        """A finding if the run ends clearly below its start: in held-out accuracy, or else in reward."""
        fall = _accuracy_fall(before, after) if before and after else self._reward_fall()
        remedy = " or a higher objective.kl_weight" * isinstance(config, TrainConfig)
        return fall and (
            f"the run ends clearly below its start: {fall}. Try a lower optimizer.learning_rate, a larger "
            f"batch_size{remedy}; validation.every keeps the best weights"
        )

    def _add_round(self, metrics: dict[str, Any]) -> None:
        self.last_round = metrics["round"]
        if metrics["reward"] is not None:  # rewards that are missing have not tied
            self.recent = [*self.recent, {name: metrics.get(name) or 0.0 for name in _SHARES}][-_WINDOW:]
        if (reward := metrics["reward_pure"]) is not None:
            self.first_rewards = [*self.first_rewards, reward][: 2 * _ROUNDS_COMPARED]
            self.last_rewards = [*self.last_rewards, reward][-_ROUNDS_COMPARED:]

    def _reward_fall(self) -> str | None:
        if (count := len(self.first_rewards) // 2) < _WINDOW:
            return None
        first, last = self.first_rewards[:count], self.last_rewards[-count:]
        start, end, error = fmean(first), fmean(last), math.sqrt((variance(first) + variance(last)) / count)
        if start - end <= _CLEAR_SPREADS * error:
            return None
        return f"reward_pure fell from {start:.3g} to {end:.3g}, over {count} rounds at each end"

    def _still_weights(self, engine: Engine, step: int, steps: int, config: RunConfig) -> str | None:
        first, now = np.array(self.first_weights), np.array(_weight_sample(engine))
        decayed = first * (first @ now) / max(first @ first, 1e-30)  # weight decay is no learning
        travel = np.abs(now - decayed).mean() / max(np.abs(first).mean(), 1e-30) * steps / step
        if travel >= _LEAST_TRAVEL:
            return None
        return (
            f"the weights are hardly moving: at this pace the run changes them by {travel:.1g} of their "
            f"size. Raise optimizer.learning_rate from {config.optimizer.learning_rate:g}, or steps; "
            "if grad_norm is 0, no group has advantages"
        )


def long_golds(setup: Setup[RunConfig]) -> str | None:
    """A finding if most gold replies do not fit the canvas."""
    problems, length = setup.training, setup.config.sampling.length
    some = problems[:: math.ceil(len(problems) / _GOLDS_COUNTED)]
    golds = filter(None, (gold_reply(setup.task, each.example) for each in some))
    counts = np.array(token_counts(setup.tokenizer, golds))
    if 2 * (counts > length).sum() <= len(counts):
        return None
    return (
        f"{(counts > length).mean():.0%} of the gold replies do not fit the canvas of {length} tokens: "
        f"raise sampling.length, to {math.ceil(np.percentile(counts, 90)) + 1} or more for nine in ten"
    )


def _round_findings(recent: list[dict[str, float]], config: TrainConfig) -> dict[str, str]:
    """The findings about the latest rounds, by kind."""
    tied, all_right, overrun, full, guided = (fmean(x.get(name, 0.0) for x in recent) for name in _SHARES)
    findings = {}
    if guided and full > guided / 4:
        findings["room"] = (
            f"in {full / guided:.0%} of the guided groups the teacher leaves no room to answer: raise "
            f"curriculum.reserve from {config.curriculum.reserve}, or sampling.length"
        )
    if overrun > 0.5:
        findings["overrun"] = (
            f"{overrun:.0%} of the replies do not fit the canvas of {config.sampling.length} tokens, and are "
            "wrong: raise sampling.length, or teach the model to end a reply with SFT"
        )
    # Most groups have zero advantages, but not all (see `Health`) and not by being right.
    if len(recent) == _WINDOW and 0.5 < tied < 1 and all_right <= 0.75 * tied:
        is_maxrl = config.objective.advantages == "maxrl"
        maxrl = "" if is_maxrl else "objective.advantages maxrl, "
        reward = "objective.advantages reward, " if is_maxrl else ""
        findings["ties"] = (
            f"most groups are tied, and teach nothing: {tied:.0%} in the last {_WINDOW} rounds, with "
            f"{all_right:.0%} all right. If the share has grown, try {maxrl}a lower optimizer.learning_rate "
            f"or a higher sampling.temperature. If it began so, try {reward}a larger group_size or more SFT"
        )
    return findings


def _accuracy_fall(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    # A run that an earlier release began has no verdicts from before.
    verdicts = zip(after["verdicts"], before.get("verdicts", ""), strict=False)
    if not (pairs := [pair for pair in verdicts if "-" not in pair]):
        return None
    paired = paired_bootstrap(*np.array(pairs, dtype=float).T)
    if paired.wins >= paired.losses or paired.p_value / 2 >= _CLEAR:
        return None
    return (
        f"held-out accuracy fell from {before['accuracy']:.1%} to {after['accuracy']:.1%}, with "
        f"{paired.losses} problems lost and {paired.wins} won"
    )


def _weight_sample(engine: Engine) -> list[float]:
    """Values spread over the trained tensors, the same ones on every call and rank."""
    pieces = [piece for piece in engine.stored.pieces.values() if piece.parameter in engine.trained]
    chosen = np.random.default_rng(0).permutation(len(pieces))[:_TENSORS]
    flat = (pieces[i].of(engine.read(WEIGHTS, pieces[i].parameter)).flatten() for i in chosen)
    return torch.cat([x[:: len(x) // _VALUES + 1].cpu() for x in flat]).tolist()
