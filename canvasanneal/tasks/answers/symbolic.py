"""Equality of two expressions by math-verify, which is kept from each of its guesses.

Left alone it drops letters that look like units, adds numbers that stand side by side, rounds to six places,
ignores bases, primes and letter case, and searches text that it cannot parse for a part that it can.
"""

import re
from fractions import Fraction
from typing import Any

_SPACE_BETWEEN_NUMBERS = re.compile(r"(?<![\^_\d.])[\d.]+\s+[\d.]")
_IGNORED = re.compile(r"""['"]|\.\.|\\[lc]?dots|\d\}?_|\.\d*\.|\\approx""")
_DECIMAL = re.compile(r"(?:\d*\.\d+|\d+(?=[eE][-+]?\d))(?:[eE][-+]?\d{1,3}(?!\d))?")
_BRACED_NUMBER = re.compile(r"(?<![\w}\]^])\{(\d+)\}")
_WHOLE_NUMBER = r"(?<![\^_\d])\d+|\\d?binom\{\d+\}\{\d+\}"
_PRODUCT = re.compile(
    rf"(?:{_WHOLE_NUMBER})(?=\s*(?:[({{\[]|\\d?binom|\\frac(?!\{{\d+\}}\{{\d+\}})))"
    r"|(?:\)|\\frac\{\d+\}\{\d+\})(?=\s*(?:[\d({]|\\frac|\\d?binom))"
)
_LETTER = re.compile(r"\\[a-zA-Z]+|([a-zA-Z])")


def same_expression(gold: str, answer: str) -> bool:
    from math_verify import verify

    letters = set(_LETTER.findall(f"{gold} {answer}"))
    first, second = (_parse(text, letters) for text in (gold, answer))
    if first is None or second is None or not verify(first, second, timeout_seconds=None):
        return False
    # Its numerical test rounds a small difference to nothing, so it takes 1/2^{98} for 1/2^{97}.
    is_scalar = all(getattr(x, "is_scalar", False) and hasattr(x, "as_coeff_Add") for x in (first, second))
    return first == second or not is_scalar or (first - second).doit().equals(0) is not False


def _parse(text: str, letters: set[str]) -> Any:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    if _SPACE_BETWEEN_NUMBERS.search(text) or _IGNORED.search(text):
        return None
    if len(text) == 1:
        text += "+0"  # a lone symbol would be compared by its name alone
    text = _BRACED_NUMBER.sub(r"(\1)", re.sub(r"\s+(?=\{)", "", text.replace("$", "")))
    text = _PRODUCT.sub(r"\g<0>\\cdot ", text).replace("%", r"\cdot\frac{1}{100}")
    text = _DECIMAL.sub(lambda x: r"{{\frac{{{}}}{{{}}}}}".format(*Fraction(x[0]).as_integer_ratio()), text)
    capitals = {letter.upper() for letter in letters if letter.islower()}  # the library would merge R with r
    text = _LETTER.sub(lambda letter: rf"\hat{{{letter[0]}}}" if letter[0] in capitals else letter[0], text)
    text = " ".join(text.replace("°", r"^\circ ").replace("**", "^").split())
    # LaTeX only: the library's reader of plain expressions hands them to eval. Our timer replaces its own.
    latex = LatexExtractionConfig(
        boxed_match_priority=-1,
        normalization_config=LatexNormalizationConfig(malformed_operators=True, boxed="none"),
    )
    values = parse(f"${text}$", [latex], "no_fallback", "first_match", parsing_timeout=0)
    return values[0] if values else None
