"""Text from a model or a user, made fit to show."""

import re

# Control characters, and the halves of surrogate pairs, which JSON can hold and UTF-8 cannot.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def shortened(text: str, limit: int) -> str:
    """The text, cut in the middle if too long: a prompt's question and a completion's answer come last."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"


def duration(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{seconds / size:,.1f} {unit}"


def time_unit(seconds: float) -> tuple[str, float]:
    return ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 180 else ("s", 1)
