"""The values that a setting takes, said at its field as in `field(default=1, metadata=COUNT)`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args, get_origin

from canvasanneal.errors import require
from canvasanneal.settings.traits import Trait, describe


def bound(words: str, holds: Callable[[Any], object]) -> Trait:
    return {"bound": (words, holds)}


COUNT = bound("an integer of at least 1", lambda value: hasattr(value, "__index__") and value >= 1)
POSITIVE = bound("above 0", lambda value: value > 0)
FINITE_POSITIVE = bound("above 0, and finite", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = bound("at least 0, and finite", lambda value: 0 <= value < math.inf)
SHARE = bound("from 0 to 1", lambda value: 0 <= value <= 1)
SHARES = bound("a range within [0, 1]", lambda ends: 0 <= ends[0] <= ends[1] <= 1)


@dataclass(frozen=True)  # or the parser would not open the sections that derive from it
class Checked:
    """A config that keeps to its fields' bounds and literals, also where no parser made it."""

    _section: ClassVar[str] = ""

    def __init_subclass__(cls, section: str = "") -> None:
        cls._section = f"{section}." if section else cls._section

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds, traits = describe(type(self), name)  # type: ignore[arg-type]
            if value is None and type(None) in kinds:
                continue
            found = f"{self._section}{name} is {value!r}"
            if "bound" in traits:
                words, holds = traits["bound"]
                require(value is not None and holds(value), f"{found}: it must be {words}")
            if get_origin(kinds[0]) is Literal:
                choices = get_args(kinds[0])
                require(value in choices, f"{found}: choose from {', '.join(map(str, choices))}")
