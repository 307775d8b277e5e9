"""The sampler on a thread of its own, fed by the requests of an event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from torch import Tensor

from canvasanneal.sampling.batcher import Batcher, Row
from canvasanneal.serving.protocol import ApiError

logger = logging.getLogger(__name__)

# A row's place in its request, and all its tokens in finished blocks.
Progress = tuple[int, list[int]]


@dataclass(eq=False)
class Submission:
    """One request's rows. `updates` gets an item whenever one of them finishes a block."""

    updates: asyncio.Queue[Progress | ApiError] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    rows: list[Row] = field(default_factory=list)

    def send(self, update: Progress | ApiError) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.updates.put_nowait, update)


class SamplerThread:
    """The one thread that touches the batcher. Others send commands, which run between steps."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        batcher.expect_turns()
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._owners: dict[Row, tuple[Submission, int]] = {}
        self._sent: dict[Row, int] = {}
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    @contextmanager
    def start(self, prompt: Tensor, **settings: Any) -> Iterator[Submission]:
        """A submission of rows with Batcher.add's settings. Whatever is left of them is dropped on exit."""
        submission = Submission()
        self._commands.put(partial(self._add, submission, prompt, settings))
        try:
            yield submission
        finally:
            self.drop(submission)

    def drop(self, submission: Submission, index: int | None = None) -> None:
        """Stop one of a submission's rows, or all."""
        chosen = slice(None) if index is None else slice(index, index + 1)
        self._commands.put(lambda: self._forget(submission.rows[chosen]))

    def _run(self) -> None:
        while True:
            while not self._batcher or not self._commands.empty():  # when idle, wait for a command
                if (command := self._commands.get()) is None:
                    return
                command()
            try:
                self._batcher.step()
                self._publish()
            except Exception:  # out of memory, say: these requests are lost, but later ones may fit
                self._fail({submission for submission, _ in self._owners.values()})
                self._batcher.clear_cache()

    def _add(self, submission: Submission, prompt: Tensor, settings: dict[str, Any]) -> None:
        try:
            submission.rows = self._batcher.add(prompt, **settings)
        except Exception:
            self._fail({submission})
        for index, row in enumerate(submission.rows):
            self._owners[row], self._sent[row] = (submission, index), 0

    def _publish(self) -> None:
        for row, (submission, index) in self._owners.items():
            if (finished := self._batcher.finished_length(row)) > self._sent[row]:
                self._sent[row], tokens = finished, self._batcher.read(row)[:finished].tolist()
                submission.send(ApiError(500, row.error) if row.error else (index, tokens))

    def _fail(self, submissions: set[Submission]) -> None:
        logger.exception("The sampler failed")
        for submission in submissions:
            self._forget(submission.rows)
            submission.send(ApiError(500, "the sampler failed; the server's log says why"))

    def _forget(self, rows: list[Row]) -> None:
        for row in reversed(rows):  # followers first, so that none takes over its leader's keys
            if self._owners.pop(row, None):
                del self._sent[row]
                self._batcher.cancel(row)
