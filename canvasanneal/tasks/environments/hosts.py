"""Where episodes' tools run: each episode in a process of its own, so that a fault costs no other.

Tools that were given as Python objects may hold a client or a model, so each episode gets a thread instead.
"""

import resource
import sqlite3
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from canvasanneal.errors import InputError, RunError, require
from canvasanneal.tasks.answers.tool_calls import ToolCall
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.environments.remote import Lost, Remote, Request
from canvasanneal.tasks.environments.session import Session, fork, listen, prepare
from canvasanneal.tasks.environments.transcript import Transcript
from canvasanneal.tasks.rewards.worker import Failure, Worker

_OPEN_FILES = 65_536


class Environments:
    """The hosts of a task or a mixture. They are started on demand, and used again."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._pools: dict[int, _Pool] = {}

    def open(self, example: Example) -> "Host":
        """A host for one episode, which is the caller's until it is released."""
        own = self.task.of(example)
        if id(own) not in self._pools:
            self._pools[id(own)] = _Pool(own)
        return self._pools[id(own)].take()

    @contextmanager
    def trial(self, example: Example) -> Iterator[Transcript]:
        """An episode in which nothing is called. An environment that fails, or has no reward, is refused."""
        own = self.task.of(example)
        require(
            own.judges or own.settings.rewards or own.offer(example).has_reward,
            "the episodes have no reward: give the environment a method get_reward, or set task.rewards or "
            "task.checker",
        )
        host = self.open(example)
        try:
            transcript = Transcript(observation=host.reset(example, 0).result())
        except Lost as fault:
            raise InputError(f"on a trial episode of {example.source}: {fault}") from None
        transcript.environment = host.environment()
        yield transcript
        host.release()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()


class Host:
    """One episode's thread or process. Its methods return at once."""

    def __init__(self, pool: "_Pool", address: str, place: Session | psutil.Process) -> None:
        self._pool, self._address, self._place = pool, address, place

    def reset(self, example: Example, seed: int) -> Request:
        """Begin an episode. `seed` is for the global generators of a process, which threads would share."""
        name, row = self._pool.task.route(example)
        is_thread = isinstance(self._place, Session)
        return self._ask("the environment's reset", "reset", name, row, None if is_thread else seed)

    def call(self, calls: Sequence[ToolCall]) -> Request:
        names = ", ".join(dict.fromkeys(call.name[:60] for call in calls))
        return self._ask(f"the tool {names}", "call", calls)

    def reward(self) -> Request:
        return self._ask("the environment's get_reward", "reward")

    def environment(self) -> Any:
        """What reward functions are given: the instance, if they can use it where they run."""
        if isinstance(self._place, Session):
            # SQLite refuses any thread but the one that connected.
            held = getattr(self._place.environment, "__dict__", {}).values()
            if not any(isinstance(value, sqlite3.Connection | sqlite3.Cursor) for value in held):
                return self._place.environment
        return Remote(self._address, 0, self._pool.time_limit)

    def release(self) -> None:
        self._pool.idle.append(self)

    def end(self) -> None:
        """Kill the process and all that it started. A thread is asked to stop, and left if it hangs."""
        self._pool.started.discard(self)
        if isinstance(self._place, Session):
            with suppress(Lost):
                self._ask("", "stop").connection.close()
            return
        with suppress(psutil.Error):
            for process in (self._place, *self._place.children(recursive=True)):
                with suppress(psutil.Error):
                    process.kill()

    def _ask(self, what: str, method: str, *arguments: Any) -> Request:
        return Request(self._address, self._pool.time_limit, what, method, *arguments)


class _Pool:
    def __init__(self, task: Task) -> None:
        self.task, self.time_limit = task, task.settings.tool_timeout or task.settings.reward_timeout
        _allow_open_files()
        self.idle: list[Host] = []
        self.started: set[Host] = set()
        self._folder = tempfile.TemporaryDirectory(prefix="tools-")  # which only this user can enter
        self._numbers, self._toolkit = count(), task.toolkit
        # A fork is unsafe beside CUDA, and a fresh interpreter for each episode would take seconds.
        self._parent = (
            None
            if self._toolkit.is_from_python
            else Worker(
                partial(fork, self._toolkit), task.settings.reward_timeout, partial(prepare, self._toolkit)
            )
        )

    def take(self) -> Host:
        with suppress(IndexError):
            return self.idle.pop()
        address = str(Path(self._folder.name, str(next(self._numbers))))
        self.started.add(host := Host(self, address, self._start(address)))
        return host

    def _start(self, address: str) -> Session | psutil.Process:
        if self._parent is None:
            session = Session(self._toolkit)
            threading.Thread(target=session.serve, args=[listen(address)], name="tools", daemon=True).start()
            return session
        [process] = self._parent.map([(address,)])
        if isinstance(process, Failure):
            raise RunError(f"cannot start a process for an episode's tools: {process.reason}")
        return psutil.Process(process)

    def close(self) -> None:
        if self._parent:
            self._parent.close()  # with all its family
        else:
            for host in list(self.started):
                host.end()
        self._folder.cleanup()


def _allow_open_files() -> None:
    """Lift the soft limit. An episode takes up to three sockets, so the usual 1,024 may not last a round."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
