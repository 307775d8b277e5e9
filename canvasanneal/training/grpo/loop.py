"""CanvasAnneal: Algorithm 1."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from canvasanneal.rl.advantages import with_advantages
from canvasanneal.rl.guidance import Guidance, revises
from canvasanneal.rl.rollouts import Rollouts, Start
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.grpo.actor import Actor
from canvasanneal.training.grpo.learner import Learner


def anneal(
    engine: Engine, guidance: Guidance, actor: Actor, learner: Learner, rounds: range
) -> Iterator[tuple[Rollouts, dict[str, Any]]]:
    """Yields after each update, with the round that it learned from. Every rank holds the whole round."""
    config, scorer = learner.config, learner.scorer
    for number in rounds:
        with engine.whole_policy() as policy:
            starts = actor.starts(number)
            ratios = guidance.mask_ratios(policy, starts)  # draw m (Eq. 10 and 11)
            starts = [written(guidance, *pair) for pair in zip(starts, ratios, strict=True)]  # Eq. 7 and 8
            rollouts = actor.sample(policy, starts, config.group_size)
            if revises(guidance):
                guidance.revise(policy, rollouts := rollouts.graded())
            rollouts = scorer.with_frozen_scores(policy, rollouts)  # under the old and reference policies
        rollouts = with_advantages(rollouts.graded(), scorer.objective, config.objective)  # Eq. 4
        guidance.observe(rollouts)
        for step in config.steps_of(number):  # μ updates
            yield rollouts, learner.update(engine, step, rollouts)  # Eq. 6


def written(guidance: Guidance, start: Start, mask_ratio: float) -> Start:
    """The start, with the guidance's canvas for that mask ratio."""
    mask_ratio = float(mask_ratio) if len(start.trace) else 1.0
    return replace(start, mask_ratio=mask_ratio, canvas_N=guidance.canvas(start, mask_ratio))
