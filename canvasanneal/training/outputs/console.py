"""What a run shows in the terminal. Only the leading rank speaks."""

import math
from collections import deque
from datetime import timedelta
from statistics import fmean
from typing import Any

from canvasanneal import distributed
from canvasanneal.errors import escape_controls

_ROUNDS_REMEMBERED = 20
_VERDICTS = {True: "right", False: "wrong", None: "not graded"}


def say(text: str) -> None:
    if distributed.rank() == 0:
        print(text, flush=True)


def say_accuracy(what: str, result: dict[str, Any]) -> None:
    say(f"{what}: {_accuracy(result, ', from a blank canvas')}")
    for name, score in result["categories"].items():
        say(escape_controls(f"  {name}: {_accuracy(score)}"))
    if result["ungraded"]:
        reason = escape_controls(result["error"])
        effect = ", and count as wrong" * bool(result["graded"])
        say(f"  {result['ungraded']} replies could not be graded{effect}: {reason}")


def say_evaluation(when: str, result: dict[str, Any]) -> None:
    say_accuracy(f"Held-out accuracy {when}", result)
    for sample in result["samples"]:
        # As literals, so that a model's control characters cannot drive the terminal.
        say(f"  {_VERDICTS[sample['correct']]}  {sample['prompt']!r:.100} -> {sample['completion']!r:.200}")


def _accuracy(score: dict[str, Any], remark: str = "") -> str:
    graded, asked = score["graded"], score["examples"]
    examples = f"{asked} examples" if graded == asked else f"{graded} of {asked} examples graded"
    if score["accuracy"] is None:
        return f"unknown ({examples})"
    low, high = score["interval"]
    return f"{score['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}; {examples}{remark})"


class Pace:
    """An estimate of the time left. A round's first step does all its sampling, so it is counted apart."""

    def __init__(self, steps: int, steps_per_round: int) -> None:
        self._steps, self._steps_per_round = steps, steps_per_round
        self._rollouts: deque[float] = deque(maxlen=_ROUNDS_REMEMBERED)
        self._first_updates: deque[float] = deque(maxlen=_ROUNDS_REMEMBERED)
        self._later_updates: deque[float] = deque(maxlen=_ROUNDS_REMEMBERED * steps_per_round)

    def describe(self, step: int, metrics: dict[str, Any]) -> str:
        size = self._steps_per_round
        if (step - 1) % size:
            self._later_updates.append(metrics["update_time"])
        else:
            self._first_updates.append(metrics["update_time"])
            self._rollouts.append(metrics.get("rollout_time", 0.0))
        rollout, first, later = map(_settled, (self._rollouts, self._first_updates, self._later_updates))
        rounds_left = math.ceil(self._steps / size) - math.ceil(step / size)
        left = rounds_left * (rollout + first) + (self._steps - step - rounds_left) * later
        update = f"update {(first + (size - 1) * later) / size:.2f}s  {timedelta(seconds=round(left))} left"
        return f"rollout {rollout:.2f}s  {update}" if rollout else update


def _settled(seconds: deque[float]) -> float:
    """The mean without the oldest, which may also have compiled kernels and captured graphs."""
    return fmean(list(seconds)[1:] or seconds or [0.0])
