"""Ways to compare the answer in a reply with a gold one, for tasks that users define."""

import json
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from canvasanneal.tasks.answers.boxes import boxed_answer
from canvasanneal.tasks.answers.matching import in_order
from canvasanneal.tasks.answers.math_equality import gold_answer, plainest, same_value
from canvasanneal.tasks.answers.numerals import gold_number, spelling
from canvasanneal.tasks.answers.quantities import MAX_ANSWER_CHARS, read_number
from canvasanneal.tasks.answers.replies import declared
from canvasanneal.tasks.data.row import distinct_keys


class Checker(NamedTuple):
    gold: Callable[[str], str | None]
    """The gold answer in a cell's text, or None if it holds none."""
    matches: Callable[[str, str], bool]
    """Whether the gold answer and the stated one are equal."""
    expected: str
    """What a cell must hold, for an error message."""
    request: str
    """What the model is asked for."""
    stated: Callable[[str, str], str] = lambda answer, question: answer
    """The part of an answer to a question that is judged."""
    spelled: Callable[[str], str] = str
    """The judged part, with one spelling for each number."""


def same_json(value: Any, gold: Any) -> bool:
    """Equality of JSON values: 1 is 1.0, but is neither true nor "1"."""
    if isinstance(value, dict) and isinstance(gold, dict):
        return value.keys() == gold.keys() and all(same_json(value[key], gold[key]) for key in gold)
    if isinstance(value, list) and isinstance(gold, list):
        return in_order(value, gold, same_json)
    return isinstance(value, bool) == isinstance(gold, bool) and value == gold


def _plain(text: str) -> str:
    """The text without the differences that a reader cannot see."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _same_text(gold: str, answer: str) -> bool:
    # Normalising takes quadratic time on a run of accents, and at best makes one character of four.
    stated = (" ".join(text.split()) for text in (answer, boxed_answer(answer) or ""))
    return any(len(text) <= 4 * len(gold) and _plain(text) == _plain(gold) for text in stated)


def _spelled_number(answer: str) -> str:
    return answer if (value := read_number(answer)) is None else spelling(value)


def _gold_json(text: str) -> str | None:
    return text if _same_json_text(text, text) else None


def _same_json_text(gold: str, answer: str) -> bool:
    try:
        return same_json(_json_value(answer), _json_value(gold))
    except (ValueError, ArithmeticError, RecursionError):
        return False


def _json_value(text: str) -> Any:
    bare = re.sub(r"\A```(?i:json)?|```\Z", "", text.strip())
    # int refuses NaN and Infinity.
    return json.loads(bare, parse_float=Decimal, parse_constant=int, object_pairs_hook=distinct_keys)


CHECKERS = {
    "exact": Checker(str, _same_text, "text", "only the result"),
    "number": Checker(
        lambda text: gold_number(text.rpartition("####")[2]),
        lambda gold, answer: read_number(answer) == Fraction(gold),
        "a number such as 1200, 2.5 or 3/4, alone or after ####",
        "only a number",
        declared,
        _spelled_number,
    ),
    "math": Checker(
        gold_answer,
        same_value,
        rf"a final answer, alone or in \boxed{{}}, of up to {MAX_ANSWER_CHARS} characters",
        "only the result, in LaTeX,",
        declared,
        plainest,
    ),
    "json": Checker(_gold_json, _same_json_text, "a JSON value, with text in double quotes", "only JSON"),
}
