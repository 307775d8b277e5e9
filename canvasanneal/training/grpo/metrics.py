"""What the logs say of a round."""

from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from canvasanneal.conversation import read_reply
from canvasanneal.models.policy import Policy
from canvasanneal.rl.rollouts import Rollouts
from canvasanneal.tasks.base import Task
from canvasanneal.tasks.environments.transcript import episode_metrics
from canvasanneal.tasks.rewards.grading import Grade, logged_means
from canvasanneal.training.health import OF_TOOLS
from canvasanneal.training.preflight.golds import gold_reply


def round_metrics(rollouts: Rollouts, model: Policy, task: Task) -> dict[str, Any]:
    groups = rollouts.attempts
    pairs = [(helped, grade) for group in groups for helped, grade in group if not grade.error]
    graded = [grade for _, grade in pairs]
    parts = dict.fromkeys(part for grade in graded for part in grade.parts)
    rewards = [[grade.total for grade in group if not grade.error] for group in rollouts.grades]
    verdicts = [[grade.correct for grade in group if grade.judged] for group in rollouts.grades]
    cut_off_BG = _cut_off(rollouts, model)
    drawn_BGN = rollouts.live_BGN & ~rollouts.teacher_BGN
    return {
        "reward": _mean([grade.total for grade in graded]),
        **{f"reward/{part}": _mean([g.parts[part] for g in graded if part in g.parts]) for part in parts},
        **{f"logged/{name}": value for name, value in logged_means(graded).items()},
        "reward_pure": _mean([grade.total for helped, grade in pairs if not helped]),
        "reward_guided": _mean([grade.total for helped, grade in pairs if helped]),
        "reward_std": _mean([stdev(group) for group in rewards if len(group) > 1]),
        "reward_errors": sum(map(len, groups)) - len(graded),
        "mask_ratio": fmean(start.mask_ratio for start in rollouts.starts),
        "guided_fraction": fmean(map(_had_help, groups)),
        "full_canvas_fraction": fmean(_leave_no_room(rollouts, model, task)),
        "no_signal_fraction": fmean((rollouts.advantages_BGN == 0).flatten(1).all(dim=1).tolist()),
        "solved_fraction": _mean([any(group) for group in verdicts if group]),
        "all_right_fraction": _mean([all(group) for group in verdicts if group]),
        "completion_length": fmean(rollouts.live_BGN.sum(dim=2).flatten().tolist()),
        "cut_off_fraction": fmean(cut_off_BG.flatten().tolist()),
        "overrun_fraction": fmean((cut_off_BG & ~rollouts.correct_BG).flatten().tolist()),
        "entropy": _mean(rollouts.entropy_BGN[drawn_BGN].tolist()),
        **episode_metrics([grade.transcript for group in groups for _, grade in group if grade.transcript]),
    }


def reward_faults(rollouts: Rollouts) -> dict[str, str | None]:
    """The reason that none of a source's completions has a reward, by source; None if one has.

    A source's tools are at fault once most of the episodes that used them were lost.
    """
    sources: dict[str, list[Grade]] = {}
    for start, grades in zip(rollouts.starts, rollouts.grades, strict=True):
        sources.setdefault(start.example.subset, []).extend(grades)
    faults: dict[str, str | None] = {}
    for source, grades in sources.items():
        played = [grade.transcript for grade in grades if grade.transcript]
        if used := [
            each for each in played if each.error or any(said["role"] == "tool" for said in each.messages)
        ]:
            lost = [each.error for each in used if each.error]
            faults[source + OF_TOOLS] = lost[0] if 2 * len(lost) > len(used) else None
        faults[source] = grades[0].error if all(grade.error for grade in grades) else None
    return faults


def round_samples(rollouts: Rollouts, model: Policy, task: Task, every_group: bool) -> list[dict[str, Any]]:
    """Every completion of each group, or of one pure and one guided group of each source."""
    tokenizer, groups = model.tokenizer, rollouts.attempts
    assert tokenizer is not None
    kinds = [
        (start.example.subset, _had_help(group)) for start, group in zip(rollouts.starts, groups, strict=True)
    ]
    shown = range(len(groups)) if every_group else {kind: b for b, kind in enumerate(kinds)}.values()
    samples = []
    for b in sorted(shown):
        start = rollouts.starts[b]
        for row, grade in enumerate(rollouts.grades[b]):
            played = int((rollouts.context_BGT[b, row] >= 0).sum()) * rollouts.length
            tokens_N, step_N = rollouts.tokens_BGN[b, row, :played], rollouts.commit_step_BGN[b, row, :played]
            given = int((step_N[-rollouts.length :] < 0).cumprod(dim=0).sum())
            reply = read_reply(tokenizer, start.opening, tokens_N[-rollouts.length :].tolist(), given)
            samples.append(
                {
                    "group": b,
                    "category": task.category(start.example),
                    "prompt": start.example.prompt,
                    "gold": task.of(start.example).gold(start.example),
                    "mask_ratio": start.mask_ratio,
                    "teacher_prefix": reply[: reply.given],
                    "teacher_tokens": int((step_N < 0).sum()),
                    "completion": str(reply),
                    "cut_off": reply.cut_off,
                    "extracted": grade.extracted,
                    "correct": grade.correct if grade.judged else None,
                    "reward": float(rollouts.rewards_BG[b, row]),
                    "reward_parts": grade.parts,
                    "advantage": float(rollouts.advantages_BG[b, row]),
                    **({"logged": grade.logged} if grade.logged else {}),
                    **({"error": grade.error} if grade.error else {}),
                    **(grade.transcript.logged() if grade.transcript else {}),
                    "tokens": tokenizer.spell(tokens_N),
                    "commit_step": step_N.tolist(),
                }
            )
    return samples


def _leave_no_room(rollouts: Rollouts, model: Policy, task: Task) -> Iterator[bool]:
    """Whether the teacher left each group too few positions to close the reasoning and give the gold."""
    assert model.tokenizer is not None
    for start, teacher_GN in zip(rollouts.starts, rollouts.teacher_BGN, strict=True):
        written, trace, needed = int(teacher_GN.sum(dim=1).min()), start.example.trace or "", 1
        is_measured = task.settings.data_version > 1  # a stored run's curve keeps its meaning
        if is_measured and written and trace and (gold := gold_reply(task, start.example)):
            closing = task.of(start.example).words[1]
            is_open = trace.endswith(closing) and closing not in model.tokenizer.decode(start.trace[:written])
            needed = max(1, len(model.tokenizer.encode(closing * is_open + gold.removeprefix(trace))))
        yield written > 0 and not start.turn_ends and rollouts.length - written < needed


def _cut_off(rollouts: Rollouts, model: Policy) -> Tensor:
    """Which completions [B, G] have a turn with no end token."""
    stops_BGTL = torch.isin(rollouts.tokens_BGN, torch.tensor(model.stop_ids)).unflatten(
        2, (-1, rollouts.length)
    )
    return (~stops_BGTL.any(dim=3) & (rollouts.context_BGT >= 0)).any(dim=2)


def _had_help(group: Sequence[tuple[bool, Grade]]) -> bool:
    return any(helped for helped, _ in group)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
