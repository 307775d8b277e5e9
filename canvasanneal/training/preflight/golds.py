"""The gold answers of a run's examples."""

import re

from canvasanneal.errors import InputError
from canvasanneal.prompts import Problem
from canvasanneal.tasks.base import Example, Task

# GSM8K's mark, a box after other text, or a second sentence with an equation.
_WORKED = re.compile(r"####|\S\s+\$*\\boxed|[a-z]{2}[.:]\s[^=.:]*=")
_MOST_WORDS = 20


def gold_reply(task: Task, example: Example) -> str | None:
    """The reply that earns the full reward, or None where the example has no answer to write."""
    try:
        return task.of(example).solution(example)
    except InputError:
        return None


def worked_golds(task: Task, problems: list[Problem]) -> str | None:
    """A warning if gold answers hold their reasoning, which a reply would have to repeat to be right."""
    worked = [each.example for each in problems if _is_worked(task.of(each.example), each.example)]
    if not worked:
        return None
    return (
        f"{len(worked):,} of {len(problems):,} gold answers look like whole worked solutions, which no reply "
        f"will match; the first is at {worked[0].source}. Keep only the final answer in that column, or set "
        "task.checker to number (it reads what follows ####) or math (it reads the last \\boxed{})"
    )


def _is_worked(task: Task, example: Example) -> bool:
    gold = example.answer
    if not isinstance(gold, str) or not task.judges or task.settings.checker == "json" or task.reply(example):
        return False
    return sum(word.isalpha() for word in gold.split()) > _MOST_WORDS or bool(_WORKED.search(gold))
