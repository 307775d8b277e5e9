"""An answer read as one number, exactly: all that stands around the number must leave its value alone."""

import re
from fractions import Fraction
from typing import NamedTuple

from canvasanneal.tasks.answers.arithmetic import evaluate
from canvasanneal.tasks.answers.notation import tidy
from canvasanneal.tasks.answers.units import CURRENCIES, unit_of

MAX_ANSWER_CHARS = 1_000
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
SCALES |= {"billion": 10**9, "trillion": 10**12}
SCALE = rf"(?i:({'|'.join(SCALES)})s?\b)"

# A "not", and signs that are spelled out. They count only where they touch a value.
WORDS_BEFORE = (
    r"(?i:(?:not|n't|never)(?: \w+)?(?: equal to)?"
    r"|\b(?:n?or|but|plus|minus|negative|times|than|twice|half of)"
    r"|(?<![a-z])(?:sqrt|root of|log|ln|exp|sin|cos|tan))"
)
WORDS_AFTER = r"(?i:or|plus|minus|squared|cubed|pi|is not|isn't)\b"

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_POWER = r"10 ?\^ ?(?:\{ ?[-+]?\d{1,3} ?\}|\([-+]?\d{1,3}\)|[-+]?\d{1,3})"
_NUMBER = re.compile(
    r"""(?:(?P<whole>\d+)\s*(?=\\frac\{\d+\}\{\d+\}|(?<=\s)\d+/\d))?
    (?:\\frac\{\ ?(?P<top>-?[\d.,]+)\ ?\}\{\ ?(?P<bottom>-?[\d.,]+)\ ?\}
      |(?P<above>DECIMAL)\ ?/\ ?(?P<below>-?DECIMAL))
    |(?P<lead>\d*\.\d*)\\(?:overline|bar)\{(?P<period>\d+)\}
    |(?P<hour>\d\d?):00(?=\s?[aApP]\.?[mM]\b)
    |(?P<power>POWER)
    |(?P<digits>DECIMAL)(?:[eE](?P<exponent>[-+]?\d{1,3})|\s*(?:\\times|\\cdot|[x*])\s*(?P<factor>POWER))?
    """.replace("DECIMAL", _DECIMAL.replace(" ", r"\ ")).replace("POWER", _POWER.replace(" ", r"\ ")),
    re.VERBOSE,
)
# After a word, a dash with a space behind it may as well be punctuation or a subtraction.
_SIGN = re.compile(
    rf"(?:(?:^|(?<=[:({{{CURRENCIES}])|(?<=\bis))\s*(?:-|minus|negative)\s*|(?<=\s)-|(?P<plus>^\+\s*))"
    rf"(?P<currency>[{CURRENCIES}]?)\s*\(?$",
    re.IGNORECASE,
)
_SCALE = re.compile(rf"\s*{SCALE}")
_SCALE_WORD = re.compile(rf"(?<![a-zA-Z]){SCALE}")
# A number that only qualifies another, as in `18 dollars in 7 days`.
_COUNT = re.compile(
    r"(?i)\b(in|for|per|after|over|every|within|during) \d[\d.,]*+(?=[ -](?!or\b|and\b|to\b)[a-z]{2})"
)
_WORD = re.compile(r"[^\W\d_]+(?:['-][^\W\d_]+)*")
_PUNCTUATION = rf"""[\s,:;(){{}}\[\]"'{CURRENCIES}]|\.(?!\.)"""
_BEFORE = re.compile(rf"(?:{_PUNCTUATION}|[w#])*+")
_AFTER = re.compile(rf"(?:{_PUNCTUATION}|[%°]|[-/](?=w)|/\s+(?=w)|w(?:\^\{{?[23]\}}?|!|>$)?)*+")
_EQUALS = re.compile(r"(?<![!<>/=])(?<!\\not)(?<!\\not )=|\\approx")

_TOUCHES_BEFORE = re.compile(rf"(?:{WORDS_BEFORE})[\s({{\[{CURRENCIES}]*$")
_TOUCHES_AFTER = re.compile(rf"[\s,(){{}}]*(?:{WORDS_AFTER}|{SCALE}|and\b)")
_ANOTHER = re.compile(r"(?i)\bor\b|\b[\u0370-\u03ff]\b")
_SMALL_WORDS = {"a", "an", "as", "at", "by", "if", "is", "of", "on", "to", "sq", "cu"}
_VARIABLES = "bcdefijknopqrtuvwxyz"  # the letters that are no unit
_SYMBOL = re.compile(r"^\s+(?:[NJVWCF]|Pa|k[NJV]|m[AV]|eV)\b")  # units only in this case, and set apart
_ORDINALS = {"st", "nd", "rd", "th"}


class Quantity(NamedTuple):
    value: Fraction
    before: str
    after: str
    """What follows the number, such as a unit."""


def read_number(answer: str) -> Fraction | None:
    """The value of `$1,200`, `3\\frac12 cups` or `9 * 2 = 18`; None for `18\\pi`, `not 18` or `4 = 5`."""
    if len(answer) > MAX_ANSWER_CHARS:
        return None
    *earlier, last = _EQUALS.split(tidy(answer))
    if (quantity := read_quantity(last)) is None:
        return None
    return quantity.value if all(_leads_to(side, quantity.value) for side in earlier) else None


def without_unit_scales(text: str, question: str) -> str:
    """A scale word that the question uses is a unit: `7 dozen` is 7 where dozens are asked for."""
    asked = {word.lower() for word in _SCALE_WORD.findall(question)}
    return _SCALE_WORD.sub(lambda word: "units" if word[1].lower() in asked else word[0], text)


def without_counts(text: str) -> str:
    """The text without the numbers that only qualify another."""
    return _COUNT.sub(r"\1 some", text)


def has_scale(text: str) -> bool:
    return bool(_SCALE_WORD.search(text))


def last_number(text: str) -> Fraction | None:
    """The last number of a longer text, read with the two words on either side of it."""
    if not (ending := re.match(r"(?s).*\d.{0,100}", text)):
        return None
    text = tidy(re.sub(r"</?\w+>?|\n", " ; ", ending[0][-300:]))
    text = _EQUALS.sub(";", re.sub(r"(?<=[a-z]m|ft|in|\sm)\^\{?[23]\}?", "", text))  # m^2 is no number
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    start, end = numbers[-1].span()
    before = re.findall(r"\S+\s*", re.split(r"[\d;]", text[:start])[-1])[-2:]
    after = re.findall(r"\s*\S+", text[end:].partition(";")[0])[:2]
    quantity = read_quantity("".join([*before, text[start:end], *after]))
    return quantity.value if quantity else None


def bare_number(text: str) -> Fraction | None:
    """The value of a tidy text that is a number and nothing else."""
    quantity = read_quantity(text)
    return quantity.value if quantity and not (quantity.before + quantity.after).strip() else None


def read_quantity(text: str) -> Quantity | None:
    """The one number of a tidy text."""
    text = text.strip()
    if not (number := _NUMBER.search(text)):
        return None
    before, after = text[: number.start()], text[number.end() :]
    try:
        value = _value(number)
    except (ValueError, ZeroDivisionError):
        return None
    if sign := _SIGN.search(before):
        value, before = value if sign["plus"] else -value, f"{before[: sign.start()]} {sign['currency']}"
    while scale := _SCALE.match(after):
        value, after = value * SCALES[scale[1].lower()], after[scale.end() :]
    is_millions = re.match(r"\s*[mM]\b", after) and before.strip().endswith(tuple(CURRENCIES))
    is_plain = _is_preamble(before) and is_unit(after) and not is_millions
    return Quantity(value, before, after) if is_plain else None


def is_unit(after: str) -> bool:
    """Whether the text that follows a value says only what it counts or measures."""
    if not _AFTER.fullmatch(_WORD.sub("w", after)) or offers_another(after) or _TOUCHES_AFTER.match(after):
        return False
    after = _SYMBOL.sub(" units", after.replace(".", ""))
    if any(len(word) == 1 and word in _VARIABLES for word in _WORD.findall(after)):
        return False
    if not (first := re.match(rf"([\s({{/-]*)({_WORD.pattern})", after)):
        return True
    gap, word = first[1], first[2].lower()
    if unit_of(word) or not word.isascii():
        return word not in ("m", "g") or first[2].islower()  # 18M is millions
    if not gap or word in _ORDINALS:
        return word in _ORDINALS
    # A short word alone is a variable, or the k of thousands.
    return len(word) > 2 or (word in _SMALL_WORDS and bool(_WORD.search(after, first.end())))


def offers_another(text: str) -> bool:
    """Whether words hold an "or", a Greek variable or a numeral of another script."""
    return bool(_ANOTHER.search(text)) or any(map(str.isnumeric, "".join(_WORD.findall(text))))


def is_plain_lead(text: str) -> bool:
    """Whether the words before a value, or before its `=`, neither deny it nor offer another."""
    return not offers_another(text) and not _TOUCHES_BEFORE.search(text.rstrip())


def _is_preamble(before: str) -> bool:
    is_variable = re.search(r"(?:[a-zA-Z][({\[]?|\b[b-z]\s+)$", before)
    return bool(_BEFORE.fullmatch(_WORD.sub("w", before))) and is_plain_lead(before) and not is_variable


def _value(number: re.Match[str]) -> Fraction:
    if top := number["top"] or number["above"]:
        value = _decimal(top) / _decimal(number["bottom"] or number["below"])
        if number["whole"] and not 0 < value < 1:
            raise ValueError("not a mixed number")
        return int(number["whole"] or 0) + value
    if period := number["period"]:
        places = len(number["lead"].partition(".")[2])
        return Fraction(f"0{number['lead']}0") + Fraction(int(period), (10 ** len(period) - 1) * 10**places)
    power = number["power"] or number["factor"]
    exponent = power.partition("^")[2].strip("{}() ") if power else number["exponent"] or 0
    return _decimal(number["digits"] or number["hour"] or "1") * Fraction(10) ** int(exponent)


def _decimal(text: str) -> Fraction:
    if not re.fullmatch(f"-?{_DECIMAL}", text):
        raise ValueError(text)
    return Fraction(re.sub("[, ]", "", text))


def _leads_to(side: str, value: Fraction) -> bool:
    """Whether the left of an equation is a name, or arithmetic that gives the value."""
    if not is_plain_lead(side):
        return False
    if not re.search(r"\d", re.sub(r"_\{?\w+\}?|(?<=\b[a-zA-Z])\(\d+\)", "", side)):
        unhyphenated = _WORD.sub(lambda word: word[0].replace("-", ""), side)
        return not re.search(r"[-!<>^]|\\(?:sqrt|[lgn]eq?)\b", unhyphenated)
    if (quantity := read_quantity(side)) and quantity.value == value:
        return True
    side = re.sub(r"%\s*(of\b)?", lambda share: "/100" + "*" * bool(share[1]), side.rpartition(":")[2])
    side = re.sub(rf"[{CURRENCIES}°]|/?(?<![\\\w])[a-zA-Z]{{2,}}", " ", side)
    side = re.sub(_DECIMAL, lambda decimal: f"({_decimal(decimal[0])})", side)
    return (worked := evaluate(side)) is not None and worked[0] == value
