"""Held-out accuracy of a model that is already in memory, as training reports it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from canvasanneal import distributed
from canvasanneal.evaluation.statistics import bootstrap_interval
from canvasanneal.models.policy import Policy
from canvasanneal.prompts import Problem
from canvasanneal.sampling.batcher import text_settings
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.sampler import sample
from canvasanneal.tasks.rewards.grading import Grader

_SAMPLES_KEPT = 3


def measure_accuracy(
    policy: Policy, problems: Sequence[Problem], grader: Grader, sampling: SamplingConfig
) -> dict[str, Any]:
    """Exact greedy decoding from a blank canvas, shared among the ranks. Every rank gets the result."""
    assert policy.tokenizer is not None
    greedy = replace(text_settings(policy, sampling), temperature=0.0, cache=None, threshold=None)
    share = distributed.my_share([len(problem.prompt) + greedy.length for problem in problems])
    completions = sample(policy, [problems[index].prompt for index in share], **asdict(greedy)).tokens
    texts = [policy.tokenizer.decode(completion) for completion in completions]
    ids = list(map(policy.tokenizer.live_ids, completions))
    scores = grader.submit(texts, [problems[index].example for index in share], ids).result()
    graded = distributed.merge(dict(zip(share, zip(texts, scores, strict=True), strict=True)))

    correct = [score.correct for _, score in graded]
    return {
        "accuracy": sum(correct) / len(correct),
        "interval": list(bootstrap_interval(correct)),
        "examples": len(correct),
        "ungraded": sum(score.error is not None for _, score in graded),
        "samples": [
            {"prompt": problem.example.prompt, "completion": text, "correct": score.correct}
            for problem, (text, score) in zip(problems[:_SAMPLES_KEPT], graded, strict=False)
        ],
    }
