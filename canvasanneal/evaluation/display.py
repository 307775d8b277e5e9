"""An evaluation as text."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from canvasanneal.errors import escape_controls
from canvasanneal.sampling.config import SamplingConfig

_SECONDS_BETWEEN_LINES = 10.0
_SHARE_TO_ESTIMATE_FROM = 0.05  # before that, the time spent is mostly set-up and prompts


def describe(record: dict[str, Any]) -> str:
    conditions, results = record["conditions"], record["results"]
    rows = [["Length", "Steps", "Score", "%", "95% interval", "Problems"]]
    notes = []
    if record["left_out"]:
        notes.append(f"{record['left_out']} problems were left out, as too long or as trained on.")
    for result in results:
        canvas = [str(result["length"]), str(result["steps"] or "varies")]
        for name, score in named_scores(result):
            rows.append([*canvas, escape_controls(name), *_cells(score["accuracy"], score, "")])
        if result.get("majority", ...) is None:
            notes.append(
                f"At {result['length']}, there is no majority vote, since some replies have no `extracted` "
                "answer: add --rescore, after giving a task of your own an `extract` method."
            )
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
                f"At {result['length']}, {result['ungraded']} replies could not be graded, and count "
                "as wrong; their `error` in generations.jsonl says why, and --rescore tries again."
            )
    model = record["model"]["adapter"] or record["model"]["path"]
    numbers = conditions.get("quantize") or conditions["dtype"]
    title = f"{model} on {conditions['task']['name']}: {numbers}, {describe_decoding(conditions)}"
    return "\n\n".join(filter(None, (title, markdown_table(rows), "\n".join(notes))))


def describe_decoding(conditions: dict[str, Any]) -> str:
    """How it departs from exact greedy decoding."""
    drawing = ("temperature", "top_p", "top_k") if conditions.get("temperature") else ()
    names = (*drawing, "remasking", "cache", "threshold")
    usual = {name: getattr(SamplingConfig, name) for name in names}
    changed = [
        f"{name} {conditions[name]}" for name in names if conditions.get(name, usual[name]) != usual[name]
    ]
    return (", ".join(changed) or "greedy") + ", causal" * conditions.get("causal", False)


def named_scores(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Every accuracy in one length's result, the main one first."""
    return [
        ("accuracy", result),
        *((f"pass@{k}", score) for k, score in result["pass_at"].items()),
        *([("majority vote", result["majority"])] if result.get("majority") else []),
        *result["categories"].items(),
    ]


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it reads in a terminal too. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)


@contextmanager
def progress(
    label: str, total: int, shown: bool, console: Console | None = None
) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, below any other of that console; in a log, a line at once and now and then."""
    console = console or Console(stderr=True)
    began = last_line = time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not (shown and console.is_terminal)
    ) as bar:
        task, in_lines = bar.add_task(label, total=total), shown and bar.disable
        if in_lines:
            console.out(f"{label}: 0/{total}", highlight=False)

        def advance(amount: float = 1) -> None:
            nonlocal last_line
            bar.advance(task, amount)
            done, now = bar.tasks[task].completed, time.monotonic()
            if in_lines and done and now > last_line + _SECONDS_BETWEEN_LINES:
                last_line, left = now, timedelta(seconds=round((now - began) * (total - done) / done))
                estimate = f", {left} left" if done >= _SHARE_TO_ESTIMATE_FROM * total else ""
                console.out(f"{label}: {done:.0f}/{total}{estimate}", highlight=False)

        yield advance


def _cells(value: float | None, score: dict[str, Any], sign: str) -> list[str]:
    graded, asked = score.get("graded", score["examples"]), score["examples"]
    problems = str(asked) if graded == asked else f"{graded} of {asked}"
    if value is None:
        return ["not graded", "", problems]
    middle, low, high = (f"{100 * number:{sign}.2f}" for number in (value, *score["interval"]))
    return [middle, f"{low} to {high}", problems]
