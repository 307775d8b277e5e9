"""Built-in rewards without their process, whose start costs a tiny run as much as its training."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from canvasanneal.tasks import builtin
from canvasanneal.tasks.rewards import grading
from canvasanneal.tasks.rewards.worker import Worker, attempt


def _worker(function, *limits):
    task = function.args[0] if isinstance(function, partial) else None
    if not type(task).__module__.startswith(builtin.__name__):
        return Worker(function, *limits)
    return SimpleNamespace(map=lambda calls: [attempt(function, *call) for call in calls], close=lambda: None)


def builtin_rewards_in_process():
    """A context in which only a user's tasks and reward functions get a worker process."""
    return patch.object(grading, "Worker", _worker)
