"""Units, which may be left out of an answer but not exchanged. Nothing is converted."""

import re

# Each unit's spellings.
_SPELLINGS = """
mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre; in inch inches;
ft foot feet; yd yard; mi mile; acre; ha hectare; mg milligram; g gram gm; kg kilogram kilo; oz ounce;
lb pound £; ton tonne; ml milliliter millilitre cc; l liter litre; gal gallon; qt quart; pt pint; cup;
ms millisecond; s sec second; min minute; h hr hour; day; wk week; mo month; yr year; am; pm; mph; kph kmh;
° deg degree; rad radian; % percent pct; $ dollar usd; ¢ cent; € euro eur; ¥ yen; ₹ rupee rs;
hz hertz; kw kilowatt; kwh; kb; mb; gb; tb; mol mole; cal calorie; kcal
"""
UNITS = {word: group.split()[0] for group in _SPELLINGS.split(";") for word in group.split()}
CURRENCIES = "$€£¥₹₩₽¢"

_RATES = {"mph": ["mi", "h"], "kph": ["km", "h"]}
_POWERS = {"2": 2, "sq": 2, "square": 2, "squared": 2, "3": 3, "cu": 3, "cubic": 3, "cubed": 3}
_PART = re.compile(rf"[a-z]+|[23%°{CURRENCIES}]")


def unit_of(word: str) -> str | None:
    word = word.lower()
    return UNITS.get(word) or (UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def units_agree(first: str, second: str) -> bool:
    """Whether the words around two values could mean the same, as `cm^2` and `square centimeters` do."""
    (units, power, nouns), (other_units, other_power, other_nouns) = _measure(first), _measure(second)
    shared = min(len(units), len(other_units))  # `5 dollars` is as good as `5 dollars an hour`
    is_one_measure = not shared or (units[:shared] == other_units[:shared] and power == other_power)
    return is_one_measure and (nouns <= other_nouns or other_nouns <= nouns)


def _measure(words: str) -> tuple[list[str], int, set[str]]:
    parts = _PART.findall(words.lower().replace(".", ""))
    units = [name for part in parts if (unit := unit_of(part)) for name in _RATES.get(unit, [unit])]
    nouns = {part.removesuffix("s") for part in parts if not unit_of(part) and part not in _POWERS}
    return units, max((_POWERS.get(part, 1) for part in parts), default=1), nouns
