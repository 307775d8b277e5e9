"""Gold numbers in data files, and the numbers that a trace mentions."""

import re
from decimal import MAX_PREC, Context, Decimal
from fractions import Fraction

_THOUSANDS = re.compile(r"(?<=\d)(?:,\\!|\{,\}|\\,|[,\u202f\u2009\u00a0])(?=\d{3}(?!\d))")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d++)\}\{(\d++)\}")
_NUMBER = re.compile(r"((?<![\w)}])-)?(\d++(?:\.\d++)?|\.\d++)(?:/(\d++))?")
_MAX_DIGITS = 1_000
_GOLD = re.compile(
    r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,20}|\d{1,200})(?:\.\d{0,200})?|\.\d{1,200})(?:[eE][-+]?[0-3]?\d?\d)?"
)
_CURRENCY = re.compile(r"(?<![^-+])\\?[$€£¥₹] ?(?!\d+\.\d{3}$)")  # €1.200 may be 1200
_GOLD_FRACTION = re.compile(r"-?\d{1,40}/[1-9]\d{0,39}")


def gold_number(text: str) -> str | None:
    """A cell that is one number and nothing else, such as `$1,200.50`, in its plainest spelling."""
    text = _CURRENCY.sub("", text.strip().replace("−", "-"), count=1)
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


def spelling(value: Fraction) -> str:
    """One spelling for each value: in decimals where they end, and otherwise as a fraction."""
    places = value.denominator.bit_length()
    digits, rest = divmod(value.numerator * 10**places, value.denominator)
    exact = Context(prec=MAX_PREC)
    return str(value) if rest else f"{Decimal(digits).scaleb(-places, exact).normalize(exact):f}"
