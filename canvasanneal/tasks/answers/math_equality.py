"""Whether two LaTeX answers have the same value, decided by math-verify in a process that can be killed."""

import logging
import math
import re
from functools import lru_cache
from typing import Any

from canvasanneal.tasks.rewards.worker import Worker

TIME_LIMIT = 5.0

_TOWER = re.compile(r"(?<!\d)\d++(?:\^[{(]*+\d++){2,}+")
_MAX_EXPONENT = 10_000
_TINY = 1e-4


@lru_cache(maxsize=65_536)  # a group's completions repeat few answers
def same_value(gold: str, answer: str) -> bool:
    """An answer that cannot be decided within the time limit is wrong."""
    if (compact := "".join(answer.split())) == "".join(gold.split()):
        return True
    return not _has_huge_tower(compact) and _worker.map([(gold, answer)])[0] is True


def _has_huge_tower(answer: str) -> bool:
    """The usual way to stall a grader, such as 7^{7^{7^{7}}}, is not worth waiting out the limit for."""
    for tower in _TOWER.findall(answer):
        exponent = 1.0
        for level in reversed(re.findall(r"\d+", tower)[1:]):
            if exponent * math.log(max(float(level), 1.0)) > math.log(_MAX_EXPONENT):
                return True
            exponent = float(level) ** exponent
    return False


def _compare(gold: str, answer: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # LaTeX only: the library's reader of plain expressions hands them to eval. Our timer replaces its own.
    latex = [LatexExtractionConfig(boxed_match_priority=0)]
    values = [parse(rf"$\boxed{{{text}}}$", latex, parsing_timeout=0) for text in (gold, answer)]
    return verify(*values, timeout_seconds=None) and not _are_tiny_and_apart(values[0][0], values[1][0])


def _are_tiny_and_apart(gold: Any, answer: Any) -> bool:
    """The library's tolerance is absolute, so it takes 1/2^{98} for 1/2^{97}."""
    if not all(getattr(value, "is_number", False) and value.is_finite for value in (gold, answer)):
        return False
    size, gap = (abs(value.doit().evalf()) for value in (gold, gold - answer))
    return bool(_TINY * size < gap and size < _TINY and not (gold - answer).equals(0))


def _warm_up() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timers are off
    _compare(r"\frac{x}{2}", r"\sqrt{2}")


_worker = Worker(_compare, TIME_LIMIT, prepare=_warm_up)
