"""What the logs say of a round."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.tasks.rewards.grading import Grade, logged_means

_ROWS_SHOWN = 2


def attempts(rollouts: Rollouts) -> list[list[tuple[bool, Grade]]]:
    """Every completion that was sampled for each group, kept or not: whether it had help, and its grade."""
    hinted_BG = rollouts.teacher_BGN.any(dim=2).tolist()
    return [
        [(start.mask_ratio < 1 or hinted, grade) for hinted, grade in zip(hinted_G, grades, strict=True)]
        + dropped
        for start, hinted_G, grades, dropped in zip(
            rollouts.starts, hinted_BG, rollouts.grades, rollouts.dropped, strict=True
        )
    ]


def round_metrics(rollouts: Rollouts) -> dict[str, Any]:
    groups = attempts(rollouts)
    pairs = [(helped, grade) for group in groups for helped, grade in group if not grade.error]
    graded = [grade for _, grade in pairs]
    parts = dict.fromkeys(part for grade in graded for part in grade.parts)
    return {
        "reward": _mean([grade.total for grade in graded]),
        **{f"reward/{part}": _mean([grade.parts.get(part, 0.0) for grade in graded]) for part in parts},
        **{f"logged/{name}": value for name, value in logged_means(graded).items()},
        "reward_pure": _mean([grade.total for helped, grade in pairs if not helped]),
        "reward_guided": _mean([grade.total for helped, grade in pairs if helped]),
        "reward_errors": sum(map(len, groups)) - len(graded),
        "mask_ratio": fmean(start.mask_ratio for start in rollouts.starts),
        "guided_fraction": fmean(map(_had_help, groups)),
        "full_canvas_fraction": fmean(rollouts.fills_canvas_B.tolist()),
        "no_signal_fraction": fmean((rollouts.advantages_BG == 0).all(dim=1).tolist()),
        "completion_length": fmean(rollouts.live_BGN.sum(dim=2).flatten().tolist()),
    }


def round_samples(rollouts: Rollouts, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """A few completions of one pure and one guided group."""
    shown = {_had_help(group): b for b, group in enumerate(attempts(rollouts))}
    samples = []
    for b in shown.values():
        for row, grade in enumerate(rollouts.grades[b][:_ROWS_SHOWN]):
            tokens_N, step_N = rollouts.tokens_BGN[b, row], rollouts.commit_step_BGN[b, row]
            samples.append(
                {
                    "prompt": rollouts.starts[b].example.prompt,
                    "mask_ratio": rollouts.starts[b].mask_ratio,
                    "teacher_prefix": tokenizer.decode(tokens_N[: int((step_N < 0).cumprod(dim=0).sum())]),
                    "teacher_tokens": int((step_N < 0).sum()),
                    "completion": tokenizer.decode(tokens_N),
                    "reward": float(rollouts.rewards_BG[b, row]),
                    "correct": grade.correct,
                    **({"logged": grade.logged} if grade.logged else {}),
                    "tokens": tokenizer.spell(tokens_N),
                    "commit_step": step_N.tolist(),
                }
            )
    return samples


def _had_help(group: Sequence[tuple[bool, Grade]]) -> bool:
    return any(helped for helped, _ in group)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
