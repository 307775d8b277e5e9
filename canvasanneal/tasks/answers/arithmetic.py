"""Exact values of expressions of whole numbers, brackets and the four operations. Nothing is executed."""

import re
from collections import deque
from fractions import Fraction

_MAX_TOKENS = 200  # which also bounds the depth of recursion and the size of any value
_DECORATION = re.compile(r"\\(?:left|right|[bB]igg?[lr]?|[,;:! ()\[\]])|[$`]")
_TOKEN = re.compile(r"[0-9]{1,30}|\\[a-z]+|\S")
_SPELLINGS = {
    **dict.fromkeys([r"\times", r"\cdot", "×", "·", "⋅", "x"], "*"),
    **dict.fromkeys([r"\div", "÷"], "/"),
    **dict.fromkeys(["−", "–"], "-"),
    **dict.fromkeys([r"\dfrac", r"\tfrac"], r"\frac"),
}
_CLOSING = {"(": ")", "[": "]", "{": "}"}


def evaluate(expression: str) -> tuple[Fraction, list[int]] | None:
    """The value and the numbers used, or None for anything else, a division by zero included."""
    tokens = [_SPELLINGS.get(token, token) for token in _TOKEN.findall(_DECORATION.sub(" ", expression))]
    if len(tokens) > _MAX_TOKENS:
        return None
    rest = deque([*tokens, ""])
    try:
        value = _sum(rest)
    except (ValueError, ZeroDivisionError):
        return None
    return (value, [int(token) for token in tokens if token.isdigit()]) if len(rest) == 1 else None


def _sum(rest: deque[str]) -> Fraction:
    value = _product(rest)
    while rest[0] in ("+", "-"):
        value += _product(rest) if rest.popleft() == "+" else -_product(rest)
    return value


def _product(rest: deque[str]) -> Fraction:
    value = _factor(rest)
    while rest[0] in ("*", "/", "("):
        operator = "*" if rest[0] == "(" else rest.popleft()  # 2(3 + 4)
        value = value * _factor(rest) if operator == "*" else value / _factor(rest)
    return value


def _factor(rest: deque[str]) -> Fraction:
    token = rest.popleft()
    if token == "-":
        return -_factor(rest)
    if token == r"\frac":
        return _factor(rest) / _factor(rest)
    if token in _CLOSING:
        value = _sum(rest)
        if rest.popleft() == _CLOSING[token]:
            return value
    elif token.isascii() and token.isdigit():
        return Fraction(int(token))
    raise ValueError(token)
