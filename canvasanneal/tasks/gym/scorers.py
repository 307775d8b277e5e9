"""Whether an answer earns full marks, without running it as code.

Nine of the library's scorers hand the answer to `eval`, or to SymPy's `parse_expr`, which calls it. Six
are replaced here, and three get only formulas that `inert_formula` has rebuilt. The others compare text, or
read it with `json`, `int`, `float`, `Decimal`, `numpy.loadtxt` or a parser of their own.
"""

import ast
import io
import json
import re
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from typing import Any

from canvasanneal.tasks.answers.arithmetic import evaluate
from canvasanneal.tasks.gym import library

Entry = dict[str, Any]

_FORMULAS = ("intermediate_integration", "polynomial_multiplication", "simple_integration")
_CIRCULAR = ("sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh")
_FUNCTIONS = {"exp", "log", "ln", "sqrt", "Abs", *_CIRCULAR, *(f"a{name}" for name in _CIRCULAR)}
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.UAdd, ast.USub)
_MOST_FORMULA_CHARS = 2000


def has_full_marks(name: str, options_json: str, answer: str, entry: Entry) -> bool:
    if name in _FORMULAS:
        if (formula := inert_formula(answer)) is None:
            return False
        answer = formula
    if name in ("rubiks_cube", "rush_hour") and re.search(r"\d{3}", answer):  # they make a move so many times
        return False
    score = _REPLACED.get(name) or _library_scorer(name, options_json)
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            return bool(score(answer, entry) == 1)
    except Exception:  # many scorers raise on an answer of the wrong form
        return False


def inert_formula(text: str) -> str | None:
    """The text, rebuilt from its syntax tree, if that has only numbers, letters, arithmetic and functions.

    With no attribute, string or other name, it can reach nothing but SymPy's arithmetic.
    """
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval") if len(text) <= _MOST_FORMULA_CHARS else None
        return ast.unparse(tree) if tree and _is_inert(tree.body) else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _is_inert(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) in (int, float)
        case ast.Name(name):
            return re.fullmatch("[A-Za-z]|pi", name) is not None
        case ast.UnaryOp(operator, operand):
            return isinstance(operator, _OPERATORS) and _is_inert(operand)
        case ast.BinOp(left, operator, right):
            return isinstance(operator, _OPERATORS) and _is_inert(left) and _is_inert(right)
        case ast.Call(ast.Name(name), [argument], []):
            return name in _FUNCTIONS and _is_inert(argument)
    return False


@cache
def _library_scorer(name: str, options_json: str) -> Callable[[str, Entry], float]:
    return library.create(name, json.loads(options_json), seed=0, size=10).score_answer


def _is_gold(answer: str, entry: Entry) -> bool:
    return answer == entry["answer"].strip()


def _is_gold_in_any_case(answer: str, entry: Entry) -> bool:
    return answer.lower().split() == entry["answer"].lower().split()


def _is_the_word(answer: str, entry: Entry) -> bool:
    return _is_gold_in_any_case(answer.replace(" ", ""), entry)


def _reaches_target(answer: str, entry: Entry) -> bool:
    value, used = evaluate(answer) or (None, [])
    return value == entry["metadata"].get("target", 24) and sorted(used) == sorted(
        entry["metadata"]["numbers"]
    )


def _is_the_probability(answer: str, entry: Entry) -> bool:
    above, _, below = answer.partition("/")
    gold = float(entry["answer"])
    return abs(float(above) / float(below or 1) - gold) <= min(1e-4, gold / 2)  # 1e-4 is the library's


def _is_the_complex_number(answer: str, entry: Entry) -> bool:
    return complex("".join(answer.lower().split()).replace("i", "j")) == complex(*entry["metadata"]["result"])


def _is_the_sorted_list(answer: str, entry: Entry) -> bool:
    stated, gold = (json.loads(text.replace("'", '"')) for text in (answer, entry["answer"]))
    return isinstance(stated, list) and list(map(float, stated)) == list(map(float, gold))


_REPLACED: dict[str, Callable[[str, Entry], bool]] = {
    # These evaluate the answer.
    "binary_matrix": _is_gold,
    "countdown": _reaches_target,
    "n_queens": lambda answer, entry: answer in entry["metadata"]["valid_answers"],
    "puzzle24": _reaches_target,
    "spiral_matrix": _is_gold,
    "string_insertion": _is_gold,
    # These give full marks to the wrong answers named.
    "coin_flip": _is_the_probability,  # 0
    "complex_arithmetic": _is_the_complex_number,  # nan
    "figlet_font": _is_the_word,  # any with ten right letters
    "game_of_life_halting": _is_gold_in_any_case,  # any text
    "letter_jumble": _is_gold_in_any_case,  # the answer with more words after it
    "number_sorting": _is_the_sorted_list,  # NaNs, and numbers that are out by up to 1
}
