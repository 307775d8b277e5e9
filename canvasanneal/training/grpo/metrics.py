"""A finished round of rollouts: what its updates and the logs need of it.

Shapes: B groups, G completions a group, N canvas positions, U updates a round, V views an update.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.rl.advantages import group_advantages
from canvasanneal.rl.likelihood import live_positions
from canvasanneal.rl.views import Completions
from canvasanneal.tasks.rewards.grading import Grade, logged_means
from canvasanneal.training.grpo.actor import Grades, Group, Plan

_ROWS_SHOWN = 2


class Scored(NamedTuple):
    """What the rank that rolled a group out tells the others."""

    group: Group
    grades: Grades
    old_UVGN: Tensor
    reference_UVGN: Tensor


class Round(NamedTuple):
    """The rollout buffer. Every rank holds all of it, so any number of ranks can resume from it."""

    tokens_BGN: Tensor
    live_BGN: Tensor
    teacher_BGN: Tensor
    counted_BGN: Tensor
    advantages_BG: Tensor
    graded_BG: Tensor
    """False where a reward failed."""
    old_BUVGN: Tensor
    """Scores under the rollout policy for every update but the first, whose own scores those are."""
    reference_BUVGN: Tensor
    """Empty where there is no KL penalty."""

    @classmethod
    def of(cls, scored: Sequence[Scored], stop_ids: Collection[int]) -> "Round":
        parts = zip(*(completions_of(each.group, stop_ids) for each in scored), strict=True)
        tokens, live, teacher, counted = (torch.stack(list(map(torch.from_numpy, part))) for part in parts)
        rewards_BG = torch.tensor(
            [list(map(_reward, each.grades.scores)) for each in scored], dtype=torch.float64
        )
        return cls(
            tokens,
            live,
            teacher,
            counted,
            torch.stack([group_advantages(rewards_G) for rewards_G in rewards_BG]),
            rewards_BG.isfinite(),
            torch.stack([each.old_UVGN for each in scored]),
            torch.stack([each.reference_UVGN for each in scored]),
        )

    @classmethod
    def restore(cls, stored: Callable[[str], Tensor]) -> "Round":
        return cls(*(stored(f"round/{name}") for name in cls._fields))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((f"round/{name}", tensor) for name, tensor in self._asdict().items())

    def groups(self) -> list[Completions]:
        parts = (self.tokens_BGN, self.live_BGN, self.teacher_BGN, self.counted_BGN)
        return [Completions(*group) for group in zip(*(part.numpy() for part in parts), strict=True)]


def completions_of(group: Group, stop_ids: Collection[int]) -> Completions:
    live_GN, teacher_GN = live_positions(group.tokens_GN, stop_ids), group.commit_step_GN < 0
    return Completions(group.tokens_GN.numpy(), live_GN.numpy(), teacher_GN.numpy(), group.counted_GN.numpy())


def round_metrics(plans: Sequence[Plan], grades: Sequence[Grades], buffer: Round) -> dict[str, Any]:
    """Rewards are those of everything that was sampled, whether or not it was kept."""
    pure = [score for group in grades for score in group.pure if not score.error]
    guided = [score for group in grades for score in group.guided if not score.error]
    graded = pure + guided
    parts = dict.fromkeys(part for score in graded for part in score.parts)
    return {
        "reward": _mean([score.total for score in graded]),
        **{f"reward/{part}": _mean([score.parts.get(part, 0.0) for score in graded]) for part in parts},
        **{f"logged/{name}": value for name, value in logged_means(graded).items()},
        "reward_pure": _mean([score.total for score in pure]),
        "reward_guided": _mean([score.total for score in guided]),
        "reward_errors": sum(group.sampled for group in grades) - len(graded),
        "mask_ratio": fmean(plan.mask_ratio for plan in plans),
        "guided_fraction": fmean(bool(group.guided) for group in grades),
        "full_canvas_fraction": fmean(plan.fills_canvas for plan in plans),
        "no_signal_fraction": fmean((buffer.advantages_BG == 0).all(dim=1).tolist()),
        "completion_length": fmean(buffer.live_BGN.sum(dim=2).flatten().tolist()),
    }


def round_samples(
    plans: Sequence[Plan], scored: Sequence[Scored], tokenizer: Tokenizer
) -> tuple[dict[str, Any], ...]:
    """A few completions of one pure and one guided group."""
    shown = {bool(each.grades.guided): (plan, each) for plan, each in zip(plans, scored, strict=True)}
    return tuple(
        {
            "prompt": plan.problem.example.prompt,
            "mask_ratio": plan.mask_ratio,
            "teacher_prefix": tokenizer.decode(group.tokens_GN[row, : int(teacher_N.cumprod(dim=0).sum())]),
            "teacher_tokens": int(teacher_N.sum()),
            "completion": group.texts[row],
            "reward": _reward(grades.scores[row]),
            "correct": grades.scores[row].correct,
            **({"logged": grades.scores[row].logged} if grades.scores[row].logged else {}),
            "tokens": tokenizer.spell(group.tokens_GN[row]),
            "commit_step": group.commit_step_GN[row].tolist(),
        }
        for plan, (group, grades, *_) in shown.values()
        for row, teacher_N in enumerate(group.commit_step_GN[:_ROWS_SHOWN] < 0)
    )


def _reward(score: Grade) -> float:
    return math.nan if score.error else score.total


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
