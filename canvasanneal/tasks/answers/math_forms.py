"""The forms of a mathematical answer: lists, tuples, matrices, equations, words, bases, ratios and units.

Two tidy answers are taken apart alike, down to exact numbers or to expressions, which are left to `algebra`.
"""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from string import ascii_lowercase

from canvasanneal.tasks.answers.matching import in_any_order, in_order
from canvasanneal.tasks.answers.notation import TEXT, closing_brace
from canvasanneal.tasks.answers.quantities import bare_number, is_plain_lead, is_unit, read_quantity
from canvasanneal.tasks.answers.units import CURRENCIES, unit_of, units_agree

Same = Callable[[str, str], bool]

_OPENING = r"\\\{|\\langle|\\begin|[({\[]"
_CLOSING = r"\\\}|\\rangle|\\end|[)}\]]"
_BETWEEN_ITEMS = r",?\s*(?<![\w\\])(?:and|or)\b|[,;]"
_EQUALS = r"(?<![<>!])(?<!\\not)=|\\in\b"
_RELATION = re.compile(r"[<>=]|\\(?:[lgn]eq?(?:slant)?|[lg]t|notin)(?![a-z])")
_GROUPED_NUMBER = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_BRACKETED = re.compile(r"(\\\{|\\langle|[(\[])(.*?)(\\\}|\\rangle|[)\]])")
_MATRIX = re.compile(r"\\begin\{[pb]matrix\}(.*?)(?:\\\\)?\s*\\end\{[pb]matrix\}")
_IN_BASE = re.compile(r"\(?(-?\d[\dA-F.]*|[A-F]+\d[\dA-F]*)\)?\s*(?:_\s*\{?|\(?(?:in )?base)\s*(\d+)\s*[})]?")
_WORDS = re.compile(r"\(?([^\W\d_]+(?:\s+[^\W\d_]+)*)\)?")
_VARIABLE = re.compile("[e-zF-Z]")  # earlier letters may name a choice
_TERMS = re.compile(r"\\frac\{(\d+)\}\{(\d+)\}|(\d+) ?/ ?(\d+)")
_UNIT_START = re.compile(rf"[%°{CURRENCIES}]|{TEXT}|(?<=[\d}}\s)])[^\W\d_]{{2,}}")
_PREAMBLE = re.compile(r"(?i)^(?:(?:so|thus|therefore),? )?(?:the )?(?:final )?answer(?: is:?|:)\s*")


def same_form(gold: str, answer: str, algebra: Same) -> bool:
    gold, answer = gold.strip(), _PREAMBLE.sub("", answer.strip())
    if not gold or not answer:
        return False
    if _compact(gold) == _compact(answer):
        return True
    if answer.startswith("{") and closing_brace(answer, 0, len(answer)) is None:  # a box that is left open
        return same_form(gold, answer[1:], algebra)
    same = partial(same_form, algebra=algebra)
    for form in (_equations, _collections, _words, _bases, _ratios):
        if (verdict := form(gold, answer, same, algebra)) is not None:
            return verdict
    return _same_quantity(gold, answer, algebra)


# Each form below gives None unless one of the two answers has that form.


def _equations(gold: str, answer: str, same: Same, algebra: Same) -> bool | None:
    if len(rounded := _split(answer, r"\\approx")) > 1:  # `\sqrt2 \approx 1.41`, or `x \approx 5`
        return len(rounded) == 2 and same(gold, rounded[1] if _is_name(rounded[0]) else rounded[0])
    golds, sides = _split(gold, _EQUALS), _split(answer, _EQUALS)
    if len(golds) == len(sides) == 1:
        return None
    if any(len(_items(side)) > 1 for side in golds[:-1] + sides[:-1]):
        return None  # a list of equations
    if len(golds) == 1:
        return same(gold, sides[-1]) and all(_is_name(side) or same(gold, side) for side in sides[:-1])
    if _is_name(golds[0]) and not re.search("[-+]", golds[0]):
        if len(sides) == 1:
            return same(golds[-1], answer)
        if _compact(golds[0]) == _compact(sides[0]):
            return all(same(golds[-1], side) for side in sides[1:])
    return len(golds) == len(sides) == 2 and algebra(gold, answer)


def _collections(gold: str, answer: str, same: Same, algebra: Same) -> bool | None:
    if (matrix := _MATRIX.fullmatch(gold)) and (other := _MATRIX.fullmatch(answer)):
        rows, others = (_split(found[1], r"\\\\") for found in (matrix, other))
        return in_order(rows, others, lambda a, b: in_order(_split(a, "&"), _split(b, "&"), same))
    if any(re.search(r"\\(?:cup|cap|setminus|mathbb|emptyset)", text) for text in (gold, answer)):
        return algebra(gold, answer)
    if bare_number(gold) is not None and read_quantity(answer):
        return None  # the commas are a sentence's
    (kind, golds), (other_kind, items) = _collection(gold), _collection(answer)
    if not other_kind and len(items) < len(golds):  # the comma of `12,180` parts two items after all
        items = _split(answer, _BETWEEN_ITEMS)
    if not kind and not other_kind and len(golds) == len(items) == 1:
        return None
    if not kind and len(golds) == 1 and _RELATION.search(gold):
        return other_kind not in ("", r"\{\}") and algebra(gold, answer)  # an inequality, and an interval
    if kind not in ("", r"\{\}"):
        is_alike = other_kind == kind or (kind == "()" and not other_kind and " or " not in answer)
        return is_alike and in_order(golds, items, same)
    if other_kind not in ("", r"\{\}"):
        return False
    names = {_compact(item.partition("=")[0]) for item in golds if "=" in item}
    if len(names) > 1 and "=" not in answer:
        return in_order(golds, items, same)
    if len(names) == 1 and "=" in golds[0] and _is_name(*names):
        golds = [item.rpartition("=")[2] for item in golds]
    return in_any_order(golds, items, same)


def _words(gold: str, answer: str, same: Same, algebra: Same) -> bool | None:
    first, second = _WORDS.fullmatch(gold), _WORDS.fullmatch(answer)
    if first and second and first[1] != second[1] and _VARIABLE.fullmatch(gold):
        return False  # `R` is not `r`
    if first and second and first[1].casefold().split() == second[1].casefold().split():
        return True
    return False if first and not all(map(_is_product, first[1].split())) and len(first[1]) > 1 else None


def _bases(gold: str, answer: str, same: Same, algebra: Same) -> bool | None:
    found = [_IN_BASE.fullmatch(text) for text in (gold, answer)]
    if not any(found):
        return None
    usual = found[0][2] if found[0] else "10"  # bare digits are in the base that was asked for
    first, second = (
        (match[1].lstrip("0"), match[2]) if match else (text.lstrip("0"), usual)
        for match, text in zip(found, (gold, answer), strict=True)
    )
    return first == second


def _ratios(gold: str, answer: str, same: Same, algebra: Same) -> bool | None:
    """The verdict on ratios and times: `1:2` is `2:4` and a half, but the time `4:30` is not `2:15`."""
    (gold, unit), (answer, other_unit) = _without_unit(gold), _without_unit(answer)
    golds, terms = _split(gold, ":"), _split(answer, ":")
    if len(golds) == len(terms) == 1 or re.search("[a-z]{3}:", answer):
        return None
    if not units_agree(unit, other_unit):
        return False
    has_half_day = unit_of((unit or other_unit).replace(".", "").strip()) in ("am", "pm")
    is_time = has_half_day or _is_time(gold) or _is_time(answer)
    if is_time or max(len(golds), len(terms)) > 2:
        golds, terms = (parts if len(parts) > 1 else _terms(parts[0], is_time) for parts in (golds, terms))
        return in_order(golds, terms, same)
    return same(*(r"\frac{{{}}}{{{}}}".format(*each) if each[1:] else each[0] for each in (golds, terms)))


def _same_quantity(gold: str, answer: str, algebra: Same) -> bool:
    (gold, unit), (bare, other_unit) = _without_unit(gold), _without_unit(answer)
    value, other = bare_number(gold), bare_number(bare)
    # Against a plain number, a letter that stands apart is a unit, and a sentence may hold the value.
    is_loose = value is not None and other is None and not re.search(r"[\d}][a-zA-Z]\b", answer)
    if is_loose and (quantity := read_quantity(answer)) and not _is_product(quantity.before.strip(" ({[")):
        other, other_unit = quantity.value, f"{quantity.before[-1:]} {quantity.after}"
    if not units_agree(unit, other_unit):
        return False
    is_share, is_other_share = (unit_of("".join(text.split()[:1])) == "%" for text in (unit, other_unit))
    scales = [1] if is_share == is_other_share else [1, Fraction(1, 100) if is_other_share else 100]
    if value is not None and other is not None:
        return any(value == other * scale for scale in scales)
    if _compact(gold) == _compact(bare):
        return True
    if bool(_RELATION.search(gold)) != bool(_RELATION.search(bare)):
        return False
    gold, bare = (
        text if number is None else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
        for text, number in ((gold, value), (bare, other))
    )
    return any(algebra(gold, bare if scale == 1 else rf"({bare})\cdot {scale}") for scale in scales)


def _without_unit(text: str) -> tuple[str, str]:
    """A value and its unit. A lone letter is a variable unless it is set as text."""
    currency = "".join(re.findall(f"^-?\\s*([{CURRENCIES}])", text))
    text = text.replace(currency, "", 1).strip()
    for start in _UNIT_START.finditer(text, 1):
        value, unit = text[: start.start()].strip(), text[start.start() :]
        word = (unit.split() or [""])[0].partition("^")[0]
        has_variable = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]\b", value)  # as in `x is even`
        is_maths = not unit_of(word) and (has_variable or _is_product(start[0]))
        is_operand = re.search(r"[-+*/^_=\\]$|\\(?:times|cdot|div)$", value)
        if value and not is_maths and not is_operand and is_unit(f" {unit}"):
            return value, f"{currency} {unit}"
    return text, currency


def _collection(text: str) -> tuple[str, list[str]]:
    """The brackets around a list, if it has any, and its items."""
    if (inside := _BRACKETED.fullmatch(text)) and _is_balanced(inside[2]):
        items = _items(inside[2], has_thousands=False)
        if len(_split(inside[2], ",")) > 1 or inside[1] == r"\{":
            return inside[1] + inside[3], items
    return "", _items(text)


def _items(text: str, has_thousands: bool = True) -> list[str]:
    if has_thousands:
        text = _GROUPED_NUMBER.sub(lambda number: number[0].replace(",", ""), text)
    items = []
    for item in _split(text, _BETWEEN_ITEMS):
        is_single = len(_split(item, ",")) == 1 and not re.match(_BRACKETED, item) and item.count(r"\pm") == 1
        signs = ("+", "-") if is_single else (r"\pm",)
        items += [item.replace(r"\pm", sign) for sign in signs]
    return items


def _split(text: str, separator: str) -> list[str]:
    """The parts between those separators that stand outside all brackets."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"({separator})|({_OPENING})|({_CLOSING})|\\.", text):
        depth += bool(token[2]) - bool(token[3])
        if token[1] and depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def _is_balanced(text: str) -> bool:
    depth = 0
    for token in re.finditer(rf"({_OPENING})|({_CLOSING})|\\.", text):
        if (depth := depth + bool(token[1]) - bool(token[2])) < 0:
            return False
    return depth == 0


def _compact(text: str) -> str:
    """The text without the spaces that mean nothing, which leaves those of `2 5` and `2e - 3`."""
    return re.sub(r"(?<![\d\s])\s+|\s+(?![\d\s])", "", re.sub(r"(?<=\d)e(?=[-+]\d)", "E", text))


def _is_name(text: str) -> bool:
    r"""Whether the left of an equation only names what is asked for, as `x_1`, `f(3)` and `\angle A` do."""
    text = re.sub(r"_(?:\{[^{}]*\}|\w)|(?<=[a-zA-Z])\([^()]*\)|(?<=\\(?:sin|cos|tan))\s*\d+", "", text)
    return not re.search(r"[\d!]|^-", text) and not _RELATION.search(text) and is_plain_lead(text)


def _is_product(letters: str) -> bool:
    """Whether letters are variables, as in `xy` or `abc`, and no word or label, such as `no` or `ABCD`."""
    if not (letters.isascii() and letters.isalpha()) or (len(letters) > 1 and not letters.islower()):
        return False
    if len(letters) == 1 or not re.search("[aeiou]", letters):
        return True
    is_alphabetical = "".join(sorted(letters)) in ascii_lowercase
    return not re.search("[eiou]", letters) and (len(letters) == 2 or is_alphabetical)


def _is_time(text: str) -> bool:
    """Whether `h:mm` is a time of day, and not a ratio, which would be in lowest terms."""
    if not (clock := re.fullmatch(r"(\d\d?):([0-5]\d)", text)):
        return False
    return int(clock[1]) <= 24 and (clock[2][0] == "0" or math.gcd(*map(int, clock.groups())) > 1)


def _terms(text: str, is_time: bool) -> list[str]:
    """What stands for a ratio or a time without a colon: a fraction, or the hour."""
    if fraction := _TERMS.fullmatch(text):
        return [term for term in fraction.groups() if term]
    return [text, "0"] if is_time else [text]
