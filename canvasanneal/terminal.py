"""Progress and tables, for a terminal or a log."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

_SECONDS_BETWEEN_LINES = 10.0
_SHARE_TO_ESTIMATE_FROM = 0.05  # before that, the time spent is mostly set-up and prompts


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """A table that is padded, so that it reads in a terminal too. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)


@contextmanager
def progress(
    label: str, total: int, shown: bool, console: Console | None = None, start: int = 0
) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, below any other of that console; in a log, a line at once and now and then.

    Yields `advance(amount, status)`. A status replaces the time left, and the last one stays on the screen.
    """
    console = console or Console(stderr=True)
    began = last_line = time.monotonic()
    columns = (label, BarColumn(bar_width=16), MofNCompleteColumn(), "{task.description}")
    bar = Progress(*columns, console=console, transient=True, disable=not (shown and console.is_terminal))
    task, in_lines = bar.add_task("", total=total, completed=start), shown and bar.disable

    def advance(amount: float = 1, status: str = "") -> None:
        nonlocal last_line
        done, now = bar.tasks[task].completed + amount, time.monotonic()
        is_last = shown and status and done == total
        if not status and done - start > _SHARE_TO_ESTIMATE_FROM * total:
            status = f"{timedelta(seconds=round((now - began) * (total - done) / (done - start)))} left"
        bar.update(task, completed=done, description=status)
        if is_last or (in_lines and done and now > last_line + _SECONDS_BETWEEN_LINES):
            last_line = now
            console.out(f"{label}: {done:.0f}/{total}, {status}".removesuffix(", "), highlight=False)

    if in_lines:
        console.out(f"{label}: {start}/{total}", highlight=False)
    with bar:
        yield advance
