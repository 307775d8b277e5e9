"""An evaluation as text."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_SECONDS_BETWEEN_LINES = 30.0
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def describe(record: dict[str, Any]) -> str:
    conditions, results = record["conditions"], record["results"]
    rows = [["Length", "Steps", "Score", "%", "95% interval", "Problems"]]
    notes = []
    if record["left_out"]:
        notes.append(f"{record['left_out']} problems were left out for their long prompts.")
    for result in results:
        canvas = [str(result["length"]), str(result["steps"] or "varies")]
        passes = {f"pass@{k}": score for k, score in result["pass_at"].items()}
        for name, score in {"accuracy": result, **passes, **result["categories"]}.items():
            rows.append([*canvas, name, *_cells(score["accuracy"], score, "")])
        if versus := result.get("versus"):
            rows.append([*canvas, "less the baseline", *_cells(versus["difference"], versus, "+")])
            notes.append(
                f"At {result['length']}, better than {versus['baseline']} on {versus['wins']} problems and "
                f"worse on {versus['losses']} (sign test, p = {versus['p_value']:.3g})."
            )
        if result["cut_off"]:
            notes.append(f"At {result['length']}, {result['cut_off']:.1%} of the replies filled the canvas.")
        if result["ungraded"]:
            notes.append(
                f"At {result['length']}, {result['ungraded']} replies could not be graded; "
                "their `error` in generations.jsonl says why."
            )
    decoding = [
        f"{name} {conditions[name]}" for name in ("temperature", "cache", "threshold") if conditions[name]
    ]
    model = record["model"]["adapter"] or record["model"]["path"]
    title = (
        f"{model} on {conditions['task']['name']}: {conditions['dtype']}, {', '.join(decoding) or 'greedy'}"
    )
    return "\n\n".join(filter(None, (title, markdown_table(rows), "\n".join(notes))))


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it reads in a terminal too. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)


def escape_controls(text: str) -> str:
    """With control characters written out, so that a model or a file cannot drive the terminal."""
    return _CONTROL.sub(lambda control: repr(control[0])[1:-1], text)


@contextmanager
def progress(label: str, total: int, shown: bool) -> Iterator[Callable[[], None]]:
    """A bar on a terminal; in a log, a line now and then."""
    console, last_line = Console(stderr=True), time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not (shown and console.is_terminal)
    ) as bar:
        task = bar.add_task(label, total=total)

        def advance() -> None:
            nonlocal last_line
            bar.advance(task)
            if shown and bar.disable and time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                console.out(f"{label}: {bar.tasks[task].completed:.0f}/{total}")

        yield advance


def _cells(value: float, score: dict[str, Any], sign: str) -> list[str]:
    middle, low, high = (f"{100 * number:{sign}.2f}" for number in (value, *score["interval"]))
    return [middle, f"{low} to {high}", str(score["examples"])]
