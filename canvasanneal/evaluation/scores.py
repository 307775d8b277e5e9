"""From graded completions to scores with intervals over problems. A reply with no verdict counts nowhere."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from canvasanneal.evaluation.replies import Group, Groups
from canvasanneal.evaluation.statistics import paired_bootstrap, pass_at_k, stratified_interval
from canvasanneal.tasks.base import Example, Task

Answers = dict[int, Group]
"""Every problem's completions at one length, by the problem's index."""


def finished_lengths(groups: Groups, problems: int) -> dict[int, Answers]:
    by_length: dict[int, Answers] = defaultdict(dict)
    for (length, index), group in groups.items():
        by_length[length][index] = group
    return {length: answers for length, answers in by_length.items() if len(answers) == problems}


def summarise(answers: Answers, task: Task, examples: Sequence[Example]) -> dict[str, Any]:
    """A further held-out set counts under its own category alone."""
    own = [group for index, group in answers.items() if not task.is_further(examples[index])]
    generations = [generation for group in answers.values() for generation in group]
    return {
        **_score([map(_accuracy, own)]),
        "ungraded": sum(generation.correct is None for generation in generations),
        "cut_off": fmean(generation.cut_off for generation in generations),
        "categories": _categories(answers, task, examples),
        **_of_several_samples(own),
    }


def compare(answers: Answers, baseline: Answers, indices: Iterable[int]) -> dict[str, Any] | None:
    """Over those problems on which both models have a verdict: a long prompt may have fitted only one."""
    pairs = [(_accuracy(answers.get(index, [])), _accuracy(baseline.get(index, []))) for index in indices]
    both = [(ours, theirs) for ours, theirs in pairs if ours is not None and theirs is not None]
    if not both:
        return None
    found = paired_bootstrap([ours for ours, _ in both], [theirs for _, theirs in both])
    return {**asdict(found), "interval": list(found.interval), "examples": len(both)}


def _of_several_samples(groups: Sequence[Group]) -> dict[str, Any]:
    samples = max(map(len, groups), default=1)
    if samples == 1:
        return {"pass_at": {}}
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))} - {1})
    # The first release stored no answers, and a user's task may not say how to find its own.
    can_vote = all(
        row.question is not None and (row.extracted is not None or not row.correct)
        for group in groups
        for row in group
    )
    return {
        "pass_at": {str(k): _score([[_pass_at(k, group) for group in groups]]) for k in ks},
        "majority": _score([map(_majority, groups)]) if can_vote else None,
    }


def _verdicts(group: Group) -> list[bool]:
    return [row.correct for row in group if row.correct is not None]


def _accuracy(group: Group) -> float | None:
    return fmean(verdicts) if (verdicts := _verdicts(group)) else None


def _pass_at(k: int, group: Group) -> float | None:
    verdicts = _verdicts(group)
    return pass_at_k(len(verdicts), sum(verdicts), k) if len(verdicts) >= k else None


def _majority(group: Group) -> float | None:
    """The chance that the commonest answer is right, with ties broken at random (Wang et al., 2023)."""
    votes: dict[str, list[bool]] = defaultdict(list)
    for row in group:
        if row.correct is not None and row.extracted is not None:
            votes[" ".join(row.extracted.split())].append(row.correct)
    if not votes:
        return _accuracy(group)
    most = max(map(len, votes.values()))
    return fmean(fmean(verdicts) for verdicts in votes.values() if len(verdicts) == most)


def _categories(answers: Mapping[int, Group], task: Task, examples: Sequence[Example]) -> dict[str, Any]:
    members: dict[str, list[float | None]] = defaultdict(list)
    for index, group in answers.items():
        if category := task.category(examples[index]):
            members[category].append(_accuracy(group))
    means = {name: parts for name, parts in task.category_means.items() if set(parts) <= set(members)}
    return {
        name: _score([members[part] for part in parts])
        for name, parts in ({name: (name,) for name in members} | means).items()
    }


def _score(strata: Iterable[Iterable[float | None]]) -> dict[str, Any]:
    """The unweighted mean of the strata's means. None stands for a problem that could not be graded."""
    asked = list(map(list, strata))
    graded = [[score for score in scores if score is not None] for scores in asked]
    return {
        "accuracy": fmean(map(fmean, graded)) if all(graded) else None,
        "interval": list(stratified_interval(graded)) if all(graded) else None,
        "examples": sum(map(len, asked)),
        "graded": sum(map(len, graded)),
    }
