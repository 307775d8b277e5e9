"""Scores of graded completions, with intervals over problems.

Copies of a problem count once, with their mean. A reply with no verdict counts as wrong: a grader tends to
fail on wrong replies, so leaving those out would favour the worse model.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from statistics import fmean
from typing import Any

from canvasanneal.evaluation.replies import Group, Groups
from canvasanneal.evaluation.statistics import paired_bootstrap, pass_at_k, stratified_interval
from canvasanneal.grouping import grouped
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.held_out import problem_ids

Answers = dict[int, Group]
"""Every example's completions at one length, by the example's index."""
Copies = list[Group]
"""The completions of each example that states one problem."""


def finished_lengths(groups: Groups, problems: int) -> dict[int, Answers]:
    by_length: dict[int, Answers] = defaultdict(dict)
    for (length, index), group in groups.items():
        by_length[length][index] = group
    return {length: answers for length, answers in by_length.items() if len(answers) == problems}


def summarise(answers: Answers, task: Task, examples: Sequence[Example]) -> dict[str, Any]:
    """Accuracy overall and by category, with pass@k. A further held-out set counts only as a category."""
    ids = problem_ids(task, examples)

    def problems(indices: Iterable[int]) -> list[Copies]:
        return [[answers[index] for index in copies] for copies in grouped(indices, ids.__getitem__).values()]

    categories = grouped(answers, lambda index: task.category(examples[index]))
    members = {name: indices for name, indices in categories.items() if name}
    means = {name: parts for name, parts in task.category_means.items() if set(parts) <= set(members)}
    own = problems(index for index in answers if not task.is_further(examples[index]))
    generations = [generation for group in answers.values() for generation in group]
    return {
        **_score([own], _accuracy),
        "ungraded": sum(generation.correct is None for generation in generations),
        "cut_off": fmean(generation.cut_off for generation in generations),
        "categories": {
            name: _score([problems(members[part]) for part in parts], _accuracy)
            for name, parts in ({name: (name,) for name in members} | means).items()
        },
        **_of_several_samples(own),
        **_of_episodes([row for row in generations if row.transcript is not None]),
    }


def compare(
    answers: Answers, baseline: Answers, task: Task, examples: Sequence[Example]
) -> dict[str, Any] | None:
    """The paired difference, over the problems that both were asked: a long prompt may fit only one model."""
    both = [index for index in answers if index in baseline and not task.is_further(examples[index])]
    if not all(_is_graded([side[index] for index in both]) for side in (answers, baseline)):
        return None
    problems = grouped(both, problem_ids(task, examples).__getitem__).values()
    ours, theirs = (
        [fmean(_accuracy(side[index]) for index in copies) for copies in problems]
        for side in (answers, baseline)
    )
    found = paired_bootstrap(ours, theirs)
    return {**asdict(found), "interval": list(found.interval), "examples": len(problems)}


def _of_episodes(rows: Group) -> dict[str, Any]:
    if not rows:
        return {}
    means = {
        "turns": fmean(sum(said["role"] == "assistant" for said in row.transcript or ()) for row in rows),
        "tool_calls": fmean(row.tool_calls or 0 for row in rows),
        "failed_calls": fmean(row.failed_calls or 0 for row in rows),
    }
    return {"episodes": means | {"endings": dict(Counter(row.ending for row in rows).most_common())}}


def _of_several_samples(problems: Sequence[Copies]) -> dict[str, Any]:
    groups = [group for copies in problems for group in copies]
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
        "pass_at": {str(k): _score([problems], partial(_pass_at, k)) for k in ks},
        "majority": _score([problems], _majority) if can_vote else None,
    }


def _is_graded(groups: Iterable[Group]) -> bool:
    return any(row.correct is not None for group in groups for row in group)


def _accuracy(group: Group) -> float:
    return fmean(bool(row.correct) for row in group)


def _pass_at(k: int, group: Group) -> float:
    return pass_at_k(len(group), sum(bool(row.correct) for row in group), k)


def _majority(group: Group) -> float:
    """The chance that the commonest answer is right, with ties broken at random.

    This is majority voting, or self-consistency (Wang et al., 2023).
    """
    voters = (row for row in group if row.extracted is not None)
    votes = grouped(voters, lambda row: tuple(str(row.extracted).split())).values() or [group]
    most = max(map(len, votes))
    return fmean(_accuracy(alike) for alike in votes if len(alike) == most)


def _score(strata: Sequence[Sequence[Copies]], measure: Callable[[Group], float]) -> dict[str, Any]:
    """The unweighted mean of the strata's means. It is unknown if no reply of a stratum could be graded."""
    graded = [sum(map(_is_graded, problems)) for problems in strata]
    scores = [[fmean(map(measure, copies)) for copies in problems] for problems in strata]
    return {
        "accuracy": fmean(map(fmean, scores)) if all(graded) else None,
        "interval": list(stratified_interval(scores)) if all(graded) else None,
        "examples": sum(map(len, strata)),
        "graded": sum(graded),
    }
