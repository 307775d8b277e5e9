"""Asking the host of an episode for something, from any thread or process."""

import operator
import time
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from typing import Any, NamedTuple


class Lost(Exception):
    """An episode cannot go on, since its tools have hung or crashed, or its environment has failed."""

    def __init__(self, reason: str, host_is_gone: bool = False) -> None:
        super().__init__(reason)
        self.host_is_gone = host_is_gone


class Request:
    """A call of a `Session`'s method that is under way. `what` names the user's code in an error."""

    def __init__(self, address: str, time_limit: float, what: str, method: str, *arguments: Any) -> None:
        self._what, self._time_limit = what, time_limit
        self.deadline = time.monotonic() + time_limit
        try:
            self.connection: Connection = Client(address, "AF_UNIX")
            self.connection.send((method, arguments))
        except (ConnectionError, FileNotFoundError):
            raise Lost(f"the process that was to run {what} has ended", host_is_gone=True) from None

    def result(self) -> Any:
        """Wait for the answer, until the deadline."""
        with self.connection:
            try:
                if not self.connection.poll(max(0, self.deadline - time.monotonic())):
                    raise Lost(
                        f"{self._what} gave no result within {self._time_limit:g} s", host_is_gone=True
                    )
                error, value = self.connection.recv()
            except (EOFError, OSError):
                raise Lost(f"{self._what} crashed or exited", host_is_gone=True) from None
        if error:
            raise Lost(f"{self._what} raised {error}")
        return value


class Lent(NamedTuple):
    """An object that stays in its host, where pickling a `Remote` would ask that very host for a class."""

    handle: int


def _forwarded(function: Callable[..., Any]) -> Any:
    def method(self: "Remote", *arguments: Any, **named: Any) -> Any:
        address, handle, time_limit = self._where
        asked = "apply", handle, function, arguments, named
        kind, value = Request(address, time_limit, "the environment", *asked).result()
        if kind == "raised":
            raise value
        value = Remote(address, value.handle, time_limit) if isinstance(value, Lent) else value
        return _at_once(value) if kind == "awaited" else value

    return method


async def _at_once(value: Any) -> Any:
    return value


class Remote:
    """Stands in for an environment where a reward function runs. It gives copies of whatever can be copied.

    The environment stays where it is, since its open files and connections cannot move.
    """

    __slots__ = ("_where",)
    _where: tuple[str, int, float]

    def __init__(self, address: str, handle: int, time_limit: float) -> None:
        object.__setattr__(self, "_where", (address, handle, time_limit))

    def __reduce__(self) -> tuple[type, tuple]:
        return Remote, self._where

    __class__ = property(_forwarded(type))  # for isinstance
    __getattr__, __setattr__ = _forwarded(getattr), _forwarded(setattr)
    __call__, __getitem__ = _forwarded(operator.call), _forwarded(operator.getitem)
    __iter__, __next__ = _forwarded(iter), _forwarded(next)
    __len__, __contains__ = _forwarded(len), _forwarded(operator.contains)
    __bool__, __str__ = _forwarded(bool), _forwarded(str)

    def __enter__(self) -> Any:
        return self.__getattr__("__enter__")()

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> Any:
        return self.__getattr__("__exit__")(kind, error, None)
