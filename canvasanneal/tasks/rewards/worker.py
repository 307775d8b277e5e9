"""A function run in a process of its own, under a time limit.

Signals reach only the main thread and cannot interrupt C code; a process can always be killed. It is a fresh
interpreter: a fork is unsafe beside CUDA, and multiprocessing's spawn would import the user's script again.
loky has no time limit, and its workers outlive a killed parent; pebble starts its own by spawn or fork.
"""

import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from canvasanneal.errors import InputError, RunError, one_line
from canvasanneal.plugins import describe
from canvasanneal.tasks.rewards import warden

_TICK = 0.05  # seconds between looks at the process's progress
_MAIN = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*map(int, sys.argv[1:3]))"
)


@dataclass(frozen=True)
class Failure:
    reason: str
    timed_out: bool = False


class Worker:
    """Calls `function` in a child process, which is started on demand and replaced when it hangs or dies.

    `prepare` runs first in each new process, outside the time limit. Any thread may call `map`. `variables`
    are added to the process's environment.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        time_limit: float,
        prepare: Callable[[], Any] | None = None,
        variables: dict[str, str] | None = None,
    ) -> None:
        self._setup = cloudpickle.dumps((function, prepare))
        self._time_limit, self._variables = time_limit, variables or {}
        self._lock = threading.Lock()
        self._child: _Child | None = None
        self._closed = False

    def map(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """`function(*call)` for each call, or a Failure where it raised, overran or ended the process."""
        results: list[Any] = []
        failures: dict[int, Failure] = {}
        with self._lock:
            while (done := len(results)) < len(calls):
                if done in failures:
                    results.append(failures.pop(done))
                    continue
                child = self._live_child()
                outcome = child.run(calls[done : min(failures, default=len(calls))], self._time_limit)
                if isinstance(outcome, Failure):
                    # Results travel a batch at a time, for speed, so those before the culprit are redone.
                    failures[done + child.position[0]] = outcome
                else:
                    results += outcome
        return results

    def close(self) -> None:
        self._closed = True
        if self._child:
            self._child.stop()

    def _live_child(self) -> "_Child":
        if not self._closed and (self._child is None or not self._child.is_usable()):
            self._child = _Child(self._setup, self._variables)
        if self._closed or self._child is None:
            self.close()  # again, in case the child was starting at the time
            raise RunError("the scoring process has been closed")
        return self._child


class _Child:
    def __init__(self, setup: bytes, variables: dict[str, str]) -> None:
        self.connection, far_end = Pipe()
        with far_end, tempfile.TemporaryFile() as shared:
            shared.truncate(8)
            self.position = _shared_integer(shared.fileno())
            handles = (far_end.fileno(), shared.fileno())
            command = [sys.executable, "-c", _MAIN, *map(str, handles), *map(str, sys.path)]
            self.process = subprocess.Popen(
                command,
                pass_fds=handles,
                stdin=subprocess.DEVNULL,
                env=os.environ | variables,
                start_new_session=True,
            )
        guard = subprocess.Popen(
            [sys.executable, "-P", "-S", warden.__file__, str(self.process.pid)],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,
        )
        self.parent = os.getpid()
        self.stop = weakref.finalize(self, _kill, self.process, guard, self.parent)
        try:
            self.connection.send_bytes(setup)
            problem = self.connection.recv()
        except (EOFError, OSError):
            problem = f"it ended with status {self.process.wait()}"
        if problem:
            self.stop()
            if isinstance(problem, InputError):
                raise problem
            raise RunError(f"cannot start the scoring process: {problem}")

    def is_usable(self) -> bool:
        return self.parent == os.getpid() and self.process.poll() is None

    def run(self, calls: Sequence[tuple[Any, ...]], time_limit: float) -> list[Any] | Failure:
        self.position[0] = seen = ticks = 0
        try:
            self.connection.send(calls)
            # Counting ticks, not reading the clock, keeps a suspended job from timing out as it wakes.
            while not self.connection.poll(_TICK):
                seen, ticks = self.position[0], ticks + 1 if self.position[0] == seen else 0
                if ticks * _TICK > time_limit:
                    self.stop()
                    return Failure(f"no result within {time_limit:g} s", timed_out=True)
            return self.connection.recv()
        except (EOFError, OSError):
            self.stop()
            return Failure(f"the process ended with status {self.process.wait()}")
        except BaseException:
            self.stop()  # an unread reply would be taken for the next batch's
            raise


def _kill(process: subprocess.Popen, guard: subprocess.Popen, parent: int) -> None:
    if os.getpid() == parent:
        warden.end_family(process.pid)
        with guard:
            guard.kill()
        process.wait()


def _shared_integer(handle: int) -> memoryview:
    return memoryview(mmap.mmap(handle, 8)).cast("q")


def serve(connection_handle: int, position_handle: int) -> None:
    """The child's whole life, which ends when the parent closes its end of the connection."""
    for stop in (signal.SIGINT, signal.SIGTERM):  # these reach a whole job, whose parent finishes its round
        signal.signal(stop, lambda *_: None)  # unlike SIG_IGN, this is not handed on to a reward's children
    connection, position = Connection(connection_handle), _shared_integer(position_handle)
    try:
        try:
            function, prepare = pickle.loads(connection.recv_bytes())
            if prepare:
                prepare()
        except Exception as error:
            connection.send(error if isinstance(error, InputError) else describe(error))
            return
        connection.send(None)
        while True:
            results = []
            for index, call in enumerate(connection.recv()):
                position[0] = index
                results.append(attempt(function, *call))
            connection.send(results)
    except (EOFError, ConnectionError):
        return


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, or a Failure if it raises."""
    try:
        return function(*arguments)
    except InputError as error:
        return Failure(one_line(error)[:1000])
    except (Exception, SystemExit) as error:
        return Failure(describe(error))
