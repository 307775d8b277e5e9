"""From graded completions to scores with intervals. The unit of resampling is the problem."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from canvasanneal.evaluation.statistics import paired_bootstrap, pass_at_k, stratified_interval
from canvasanneal.evaluation.store import Group, Groups
from canvasanneal.tasks.base import Example, Task

Answers = dict[int, Group]
"""Every problem's completions at one length, by the problem's index."""


def finished_lengths(groups: Groups, problems: int) -> dict[int, Answers]:
    by_length: dict[int, Answers] = defaultdict(dict)
    for (length, index), group in groups.items():
        by_length[length][index] = group
    return {length: answers for length, answers in by_length.items() if len(answers) == problems}


def summarise(answers: Answers, task: Task, examples: Sequence[Example]) -> dict[str, Any]:
    generations = [generation for group in answers.values() for generation in group]
    samples = len(generations) // len(answers)
    right = [sum(generation.correct for generation in group) for group in answers.values()]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))} - {1})
    return {
        **_score([list(_accuracies(answers).values())]),
        "ungraded": sum(generation.error is not None for generation in generations),
        "cut_off": fmean(generation.cut_off for generation in generations),
        "pass_at": {str(k): _score([[pass_at_k(samples, count, k) for count in right]]) for k in ks},
        "categories": _categories(_accuracies(answers), task, examples),
    }


def compare(answers: Answers, baseline: Answers) -> dict[str, Any]:
    """Over the problems that both models were asked: a long prompt may have fitted only one of them."""
    ours, theirs = _accuracies(answers), _accuracies(baseline)
    both = [index for index in ours if index in theirs]
    found = paired_bootstrap([ours[index] for index in both], [theirs[index] for index in both])
    return {**asdict(found), "interval": list(found.interval), "examples": len(both)}


def _accuracies(answers: Answers) -> dict[int, float]:
    return {index: fmean(generation.correct for generation in group) for index, group in answers.items()}


def _categories(accuracies: Mapping[int, float], task: Task, examples: Sequence[Example]) -> dict[str, Any]:
    members: dict[str, list[float]] = defaultdict(list)
    for index, accuracy in accuracies.items():
        if category := task.category(examples[index]):
            members[category].append(accuracy)
    means = {name: parts for name, parts in task.category_means.items() if set(parts) <= set(members)}
    return {
        name: _score([members[part] for part in parts])
        for name, parts in ({name: (name,) for name in members} | means).items()
    }


def _score(strata: Sequence[Sequence[float]]) -> dict[str, Any]:
    return {
        "accuracy": fmean(map(fmean, strata)),
        "interval": list(stratified_interval(strata)),
        "examples": sum(map(len, strata)),
    }
