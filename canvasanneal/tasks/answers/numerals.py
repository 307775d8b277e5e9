"""Numbers as people and models write them, read exactly."""

import re
from decimal import Decimal
from fractions import Fraction

_THOUSANDS = re.compile(r"(?<=\d)(?:,\\!|\{,\}|\\,|[,\u202f\u2009\u00a0])(?=\d{3}(?!\d))")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d++)\}\{(\d++)\}")
_NUMBER = re.compile(r"((?<![\w)}])-)?(\d++(?:\.\d++)?|\.\d++)(?:/(\d++))?")
_UNIT_POWER = re.compile(r"(?<=[a-z])\}?\^\{?[23](?!\d)")
_MAX_DIGITS = 100
_GOLD = re.compile(
    r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,20}|\d{1,50})(?:\.\d{0,20})?|\.\d{1,20})(?:[eE][-+]?[01]?\d)?"
)
_GOLD_FRACTION = re.compile(r"-?\d{1,40}/[1-9]\d{0,39}")


def gold_number(text: str) -> str | None:
    """A cell that is one number and nothing else, such as `1,200.50`, in its plainest spelling."""
    text = text.strip().replace("−", "-")
    if _GOLD_FRACTION.fullmatch(text):
        return str(Fraction(text))
    if not _GOLD.fullmatch(text):
        return None
    plain = f"{Decimal(text.replace(',', '')):f}"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def numbers_in(text: str) -> list[Fraction]:
    r"""The values in a text, such as `1,000`, `-$3.50`, `1/2` and `\frac{1}{2}`."""
    text = text.replace("\\$", "").replace("$", "").replace("−", "-")
    text = _FRACTION.sub(r"\1/\2", _THOUSANDS.sub("", text))
    return [
        Fraction(sign + digits) / int(denominator or 1)
        for sign, digits, denominator in _NUMBER.findall(text)
        if len(digits) + len(denominator) <= _MAX_DIGITS and int(denominator or 1)
    ]


def stated_numbers(answer: str) -> set[Fraction]:
    """All of them, so that a list of candidates is wrong; but only 18 of `9 * 2 = 18` or of `18 m^2`."""
    return set(numbers_in(_UNIT_POWER.sub("", answer.rpartition("=")[2])))
