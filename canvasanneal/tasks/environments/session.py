"""The user's code at work, on the thread or in the process that hosts an episode."""

import asyncio
import inspect
import logging
import os
import random
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from canvasanneal.errors import InputError
from canvasanneal.plugins import describe
from canvasanneal.tasks.answers.tool_calls import ToolCall
from canvasanneal.tasks.environments.remote import Lent
from canvasanneal.tasks.environments.toolkit import Toolkit
from canvasanneal.tasks.environments.transcript import Result
from canvasanneal.tasks.rewards.functions import MAX_REWARD, event_loop

MAX_RESULT_CHARS = 1_000_000

logger = logging.getLogger(__name__)


class Session:
    """Holds one episode at a time. As in TRL, an environment is made once and reset for each."""

    def __init__(self, toolkit: Toolkit) -> None:
        self._toolkit = toolkit
        self._made: dict[str | None, Any] = {}
        self._lent: list[Any] = [None]

    @property
    def environment(self) -> Any:
        return self._lent[0]

    def serve(self, listener: socket.socket) -> None:
        """Answer one request a connection, until told to stop or a tool exits."""
        with listener, suppress(SystemExit, KeyboardInterrupt):
            while True:
                with Connection(listener.accept()[0].detach()) as connection, suppress(EOFError, OSError):
                    method, arguments = connection.recv()
                    connection.send_bytes(self._answer(getattr(self, method), arguments))

    def stop(self) -> None:
        raise SystemExit

    def reset(self, name: str | None, row: dict[str, Any], seed: int | None) -> str:
        """What the environment adds to the prompt."""
        if seed is not None:
            _seed_generators(seed)
        if not self._toolkit.factories:
            return ""
        if name not in self._made:
            self._made[name] = self._toolkit.factories[name]()
        self._lent = [self._made[name]]
        observation = _awaited(self.environment.reset(**row))
        return "" if observation is None else _as_text(observation)

    def call(self, calls: Sequence[ToolCall]) -> list[Result]:
        """A turn's results. Plain tools run in order, and async ones together."""
        tools, outputs = self._toolkit.tools(self.environment), list[Any]()
        for call in calls:
            try:
                if call.name not in tools:
                    raise ValueError(f"Tool {call.name} not found.")
                outputs.append(tools[call.name](**call.arguments))
            except Exception as error:
                outputs.append(error)
        if pending := {place: each for place, each in enumerate(outputs) if inspect.isawaitable(each)}:
            for place, output in zip(pending, _together(*pending.values()), strict=True):
                outputs[place] = output
        return list(map(_result, calls, outputs))

    def reward(self) -> dict[str, float]:
        """The environment's own reward, under its class's name. None and NaN mean that it has none."""
        value = _awaited(self.environment.get_reward())
        if value is None or (value := float(value)) != value:
            return {}
        if abs(value) > MAX_REWARD:
            raise ValueError(f"a reward must lie within ±{MAX_REWARD:g}, and this is {value:g}")
        return {type(self.environment).__name__: value}

    def apply(self, handle: int, function: Callable[..., Any], arguments: tuple, named: dict) -> Any:
        """What a `Remote` asks for: the outcome's copy, or else its handle, and how it came about."""
        try:
            value = function(self._lent[handle], *arguments, **named)
            kind, value = ("awaited", _awaited(value)) if inspect.isawaitable(value) else ("returned", value)
        except Exception as error:
            return "raised", error
        # A copy of a method would work on a copy of its object.
        if isinstance(value, type) or not callable(value):
            with suppress(Exception):
                cloudpickle.dumps(value)
                return kind, value
        self._lent.append(value)
        return kind, Lent(len(self._lent) - 1)

    @staticmethod
    def _answer(method: Callable[..., Any], arguments: tuple) -> bytes:
        try:
            return cloudpickle.dumps((None, method(*arguments)))
        except Exception as error:
            return cloudpickle.dumps((describe(error), None))


def listen(address: str) -> socket.socket:
    return socket.create_server(address, family=socket.AF_UNIX)


def prepare(toolkit: Toolkit) -> None:
    """Import the user's code, in the process that `fork` copies."""
    toolkit.load()
    if threads := [each.name for each in threading.enumerate() if each is not threading.main_thread()]:
        logger.warning(
            "Importing the tools started threads (%s), which an episode's process lacks. If a tool needs "
            "them, start them on its first call or in the environment's __init__",
            ", ".join(threads),
        )


def fork(toolkit: Toolkit, address: str) -> int:
    """Start a session in a copy of this process, which has imported the user's code. Returns its id."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for one that has ended
    with listen(address) as listener:
        if process := os.fork():
            return process
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            Session(toolkit).serve(listener)
        finally:
            os._exit(0)


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    if "numpy.random" in sys.modules:  # a later import seeds itself, unlike the copy that a fork makes
        sys.modules["numpy.random"].seed(seed % 2**32)


def _together(*pending: Awaitable[Any]) -> list[Any]:
    """Each one's value or error."""

    async def outcome(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except BaseException as error:  # an exit would stop the loop, which other episodes may share
            return error

    async def gather() -> list[Any]:
        return await asyncio.gather(*map(outcome, pending))

    outputs = asyncio.run_coroutine_threadsafe(gather(), event_loop()).result()
    if any(isinstance(output, SystemExit) for output in outputs):
        raise SystemExit
    return outputs


def _awaited(value: Any) -> Any:
    if inspect.isawaitable(value) and isinstance(value := _together(value)[0], BaseException):
        raise RuntimeError(describe(value)) from value
    return value


def _result(call: ToolCall, output: Any) -> Result:
    failed = isinstance(output, BaseException)
    # Every call would fail so, through no fault of the model's.
    if failed and "only works in main thread" in str(output):
        raise InputError(f"{output}; give the tool as FILE.py:NAME, and it runs in a process of its own")
    content = _as_text({"error": str(output)} if failed else output)
    return Result(_as_text(call.name), content, failed, isinstance(output, list) and not _is_parts(output))


def _as_text(value: Any) -> str:
    """Text that a tokenizer takes. As in TRL, a list of typed parts is a message's content."""
    if isinstance(value, list) and _is_parts(value):
        if any(part["type"] == "image" for part in value):
            raise InputError("it returned an image, and these models read only text")
        value = "".join(part["text"] for part in value)
    return str(value)[:MAX_RESULT_CHARS].encode(errors="replace").decode()


def _is_parts(items: list[Any]) -> bool:
    """Whether they are a message's typed parts, and not records that happen to have a `type`."""
    return bool(items) and all(
        isinstance(part, dict) and part.get("type") in ("text", "image") and part["type"] in part
        for part in items
    )
