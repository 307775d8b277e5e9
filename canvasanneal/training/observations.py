"""Prompts for supervised training as an episode has them, with what an environment's `reset` adds."""

from collections.abc import Sequence
from contextlib import closing

from canvasanneal.errors import InputError
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.prompts import Problem
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.environments.hosts import Environments
from canvasanneal.tasks.environments.remote import Lost
from canvasanneal.turns import conversation_of, encode_observed


def with_observations(problems: Sequence[Problem], task: Task, tokenizer: Tokenizer) -> list[Problem]:
    """The problems with their whole first prompts. An environment is reset where none was recorded."""
    result = []
    with closing(Environments(task)) as environments:
        for problem in problems:
            example, own = problem.example, task.of(problem.example)
            if own.settings.environment_factory:
                said = conversation_of(tokenizer, task, example)
                observation = own.added(example, example.observation or _reset(environments, example))
                problem = Problem(example, *encode_observed(tokenizer, said, observation))
            result.append(problem)
    return result


def _reset(environments: Environments, example: Example) -> str:
    host = environments.open(example)
    try:
        observation = host.reset(example, example.seed).result()
    except Lost as fault:
        raise InputError(f"{example.source}: {fault}") from None
    host.release()
    return observation
