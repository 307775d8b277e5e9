"""Held-out accuracy of a model that is already in memory, as training reports it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import rich

from canvasanneal import distributed
from canvasanneal.evaluation.generation import complete, grade
from canvasanneal.evaluation.replies import Generation
from canvasanneal.evaluation.scores import summarise
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.sampling.batcher import text_settings
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.tasks.held_out import problem_ids
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.terminal import progress

_SAMPLES_KEPT = 3


def measure_accuracy(
    policy: Policy, problems: Sequence[Problem], grader: Grader, sampling: SamplingConfig
) -> dict[str, Any]:
    """The scores of exact greedy decoding from a blank canvas. The ranks share the work and the result."""
    greedy = replace(
        text_settings(policy, sampling), temperature=0.0, cache=None, threshold=None, causal=False
    )
    share = distributed.my_share([len(problem.prompt) + greedy.length for problem in problems])
    examples, mine = [problem.example for problem in problems], {index: problems[index] for index in share}
    label = "Evaluating" if distributed.size() == 1 else "Evaluating on rank 0"
    with progress(label, len(share), distributed.rank() == 0, rich.get_console()) as advance:
        groups = complete(policy, mine, grader.environments, greedy, samples=1, seed=0, advance=advance)
        rows: list[Generation] = []
        # An environment holds a process until it is graded, so those are graded as they end.
        if not any(grader.task.of(example).settings.environment_factory for example in examples):
            groups = iter([sorted(chain(*groups), key=lambda row: row.index)])
        grade(groups, examples, grader, receive=rows.extend)
    rows = distributed.merge({row.index: row for row in rows})

    result = summarise({row.index: [row] for row in rows}, grader.task, examples)
    del result["pass_at"]
    firsts = dict(zip(reversed(problem_ids(grader.task, examples)), reversed(rows), strict=True))
    counted = {row.index for row in firsts.values() if row.correct is not None}
    return result | {
        "error": next((row.error for row in rows if row.correct is None), None),
        "verdicts": "".join(str(int(bool(row.correct))) if row.index in counted else "-" for row in rows),
        "samples": [
            {"prompt": row.question, "completion": row.text}
            | {"gold": row.gold, "extracted": row.extracted, "correct": row.correct}
            | ({"transcript": row.transcript} if row.transcript else {})
            for row in rows[:_SAMPLES_KEPT]
        ],
    }


def is_sound(result: dict[str, Any]) -> bool:
    """Whether most examples, and some of each set, got a verdict. If not, it should not choose a model."""
    sets = result["categories"].values()
    return 2 * result["graded"] > result["examples"] and all(score["graded"] for score in sets)


def as_metrics(prefix: str, result: dict[str, Any]) -> dict[str, Any]:
    """Each accuracy, and the number of graded examples behind it."""
    scores = {"": result} | {f"/{name}": score for name, score in result["categories"].items()}
    fields = ("accuracy", "graded")
    return {f"{prefix}_{field}{end}": score[field] for end, score in scores.items() for field in fields}
