"""CanvasAnneal: Algorithm 1."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from canvasanneal.rl.advantages import round_advantages
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.training.engines.base import Engine
from canvasanneal.training.grpo.actor import Actor
from canvasanneal.training.grpo.guidance.base import Guidance
from canvasanneal.training.grpo.learner import Learner


def anneal(
    engine: Engine, guidance: Guidance, actor: Actor, learner: Learner, rounds: range
) -> Iterator[tuple[Rollouts, dict[str, Any]]]:
    """Yields after each update, with the round that it learned from."""
    config = learner.config
    for number in rounds:
        with engine.whole_policy() as policy:
            starts = actor.starts(number)
            ratios = guidance.mask_ratios(policy, starts)  # draw m (Eq. 10 and 11)
            starts = [guidance.write(*pair) for pair in zip(starts, ratios, strict=True)]  # Eq. 7 and 8
            rollouts = actor.sample(policy, actor.my_share(starts), together=True)
            rollouts = guidance.revise(policy, actor, rollouts)
            rollouts = learner.with_frozen_scores(policy, rollouts)  # under the old and reference policies
        rollouts = actor.gather(rollouts.graded())
        rollouts = replace(rollouts, advantages_BG=round_advantages(rollouts, config.objective))  # Eq. 4
        guidance.observe(rollouts)
        for step in config.steps_of(number):  # μ updates
            yield rollouts, learner.update(engine, step, rollouts)  # Eq. 6
