"""Sampling and grading groups of completions.

Shapes: G completions a group, N canvas positions.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.sampling.batcher import text_settings
from canvasanneal.sampling.sampler import sample
from canvasanneal.tasks.rewards.functions import TrainerState
from canvasanneal.tasks.rewards.grading import Grade, Grader
from canvasanneal.training.config import TrainConfig


@dataclass(frozen=True)
class Plan:
    """A group before its rollouts. Every rank works out the same plans."""

    key: int
    """The group's number in the whole run, which keys its noise."""
    problem: Problem
    trace: Tensor
    mask_ratio: float
    canvas_N: Tensor
    prefilled: int
    """How many positions the teacher wrote."""
    steps_done: int = 0
    """Updates made before its round, which reward functions may ask for."""

    @property
    def guided(self) -> bool:
        return self.mask_ratio < 1

    @property
    def fills_canvas(self) -> bool:
        """Whether the group is set on a trace that, followed to its end, leaves no room to answer."""
        return self.prefilled > 0 and len(self.trace) == len(self.canvas_N)

    @property
    def expected_work(self) -> int:
        """Tokens in a denoising step, times the positions left to fill."""
        return (len(self.problem.prompt) + len(self.canvas_N)) * (len(self.canvas_N) - self.prefilled + 1)


class Group(NamedTuple):
    tokens_GN: Tensor
    commit_step_GN: Tensor
    """-1 where the teacher wrote."""
    counted_GN: Tensor
    """False where a token is kept out of the objective."""
    texts: list[str]


class Grades(NamedTuple):
    scores: list[Grade]
    """Of the group's completions."""
    pure: list[Grade]
    """Of all that were sampled for it from a blank canvas, whether or not they were kept."""
    guided: list[Grade]

    @property
    def sampled(self) -> int:
        return len(self.pure) + len(self.guided)


class Rollouts(NamedTuple):
    groups: list[Group]
    grades: Callable[[], list[Grades]]
    """Waits for the rewards, which are graded beside other work."""


def roll_out(
    policy: Policy, plans: Sequence[Plan], size: int, grader: Grader, config: TrainConfig
) -> Rollouts:
    """`size` completions of each plan's canvas."""
    assert policy.tokenizer is not None
    samples = sample(
        policy,
        [plan.problem.prompt for plan in plans],
        canvases=[plan.canvas_N for plan in plans],
        keys=[plan.key for plan in plans],
        group_size=size,
        seed=config.seed,
        **asdict(text_settings(policy, config.sampling)),
    )
    rows = samples.tokens.tolist()
    texts = [policy.tokenizer.decode(row) for row in rows]
    ids = list(map(policy.tokenizer.live_ids, samples.tokens)) if config.task.rewards else None
    state = TrainerState(plans[0].steps_done if plans else 0, config.steps)
    grading = grader.submit(texts, [plan.problem.example for plan in plans for _ in range(size)], ids, state)
    spans = [slice(start, start + size) for start in range(0, len(texts), size)]
    everything_GN = torch.ones(size, config.sampling.length, dtype=torch.bool)

    def grades() -> list[Grades]:
        scores = [grading.result()[span] for span in spans]
        return [
            Grades(mine, [], mine) if plan.guided else Grades(mine, mine, [])
            for plan, mine in zip(plans, scores, strict=True)
        ]

    # Clones, since a view would carry the whole batch to the other ranks.
    groups = [
        Group(samples.tokens[span].clone(), samples.commit_step[span].clone(), everything_GN, texts[span])
        for span in spans
    ]
    return Rollouts(groups, grades)
