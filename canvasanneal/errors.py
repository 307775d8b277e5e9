"""Failures that a command reports in one line, without a traceback."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and says what would work."""


class RunError(RuntimeError):
    """Work that started well cannot go on: a diverged model, a full disk, a faulty kernel."""


class Stopped(Exception):
    """The work was asked to stop, and has saved what it needs to go on."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def one_line(message: object) -> str:
    return escape_controls(" ".join(str(message).split()))


def escape_controls(text: str) -> str:
    """The text with control characters written out, so that a model or a file cannot drive the terminal."""
    return _CONTROL.sub(lambda control: repr(control[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    """The first line of a library's error, whose other lines are advice for its own users."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
