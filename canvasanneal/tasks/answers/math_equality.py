"""Whether two LaTeX answers have the same value. Algebra is done in a process that can be killed."""

import logging
import math
import re
from functools import lru_cache, partial

from canvasanneal.tasks.answers.boxes import boxes, last_box
from canvasanneal.tasks.answers.math_forms import same_form
from canvasanneal.tasks.answers.notation import tidy
from canvasanneal.tasks.answers.numerals import spelling
from canvasanneal.tasks.answers.quantities import MAX_ANSWER_CHARS, bare_number
from canvasanneal.tasks.answers.symbolic import same_expression
from canvasanneal.tasks.rewards.worker import Worker

TIME_LIMIT = 5.0

_TOWER = re.compile(r"(?<!\d)\d++(?:(?:\^|\*\*)[{(]*+\d++){2,}+")
_MAX_EXPONENT = 10_000
_MAX_BOXES = 20


class _NeedsAlgebra(Exception):
    pass


def gold_answer(text: str) -> str | None:
    """A cell's final answer: the different values that it boxes, else what follows `####`, else itself."""
    if last_box(text) is None:
        answer = text.rpartition("####")[2].strip()
    else:
        found = boxes(text)
        if len(found) > _MAX_BOXES or sum(map(len, found)) > MAX_ANSWER_CHARS:
            return None
        answer = ", ".join(
            box for i, box in enumerate(found) if not any(same_value(later, box) for later in found[i + 1 :])
        )
    return answer if 0 < len(answer) <= MAX_ANSWER_CHARS else None


def plainest(answer: str) -> str:
    """A number in its one spelling, and any other answer as it is."""
    value = bare_number(tidy(answer)) if len(answer) <= MAX_ANSWER_CHARS else None
    return answer if value is None else spelling(value)


@lru_cache(maxsize=65_536)  # a group's completions repeat few answers
def same_value(gold: str, answer: str) -> bool:
    """Whether two answers have one value. One that is too long, or is not decided in time, is wrong."""
    if not 0 < len(answer) <= MAX_ANSWER_CHARS:
        return False
    if gold == answer:
        return True
    gold, answer = tidy(gold), tidy(answer)
    try:
        return same_form(gold, answer, _give_up)
    except RecursionError:
        return False
    except _NeedsAlgebra:
        return not _has_huge_tower("".join(answer.split())) and _worker.map([(gold, answer)])[0] is True


def _give_up(gold: str, answer: str) -> bool:
    raise _NeedsAlgebra


def _has_huge_tower(answer: str) -> bool:
    """Whether it has a power like 7^{7^{7^{7}}}, which would stall the grader until the time limit."""
    for tower in _TOWER.findall(answer):
        exponent = 1.0
        for level in reversed(re.findall(r"\d+", tower)[1:]):
            if exponent * math.log(max(float(level), 1.0)) > math.log(_MAX_EXPONENT):
                return True
            exponent = float(level) ** exponent
    return False


def _warm_up() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timers are off
    same_expression(r"\frac{x}{2}", r"\sqrt{2}")


_worker = Worker(partial(same_form, algebra=same_expression), TIME_LIMIT, prepare=_warm_up)
