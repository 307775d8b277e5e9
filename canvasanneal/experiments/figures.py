"""A table's measured figures, beside the paper's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from canvasanneal.evaluation.store import RECORD, SETTINGS, EvaluationStore
from canvasanneal.experiments.config import ReproduceConfig
from canvasanneal.experiments.plan import PlannedRun
from canvasanneal.experiments.tables import Column, Table, TableRow
from canvasanneal.terminal import markdown_table

_LEGEND = "Accuracy in percent, ± half the width of its 95% Wilson interval; the paper's is in brackets."


def describe_table(config: ReproduceConfig, table: Table, runs: Sequence[PlannedRun]) -> str:
    """A block for each task, since nine columns would not fit a terminal."""
    blocks = [f"## {table.title}", _LEGEND]
    for task in dict.fromkeys(column.task for column in table.columns):
        columns = [column for column in table.columns if column.task == task]
        header = [task, *(column.category or str(column.length) for column in columns)]
        body = [[row.label, *(_cell(table, row, column) for column in columns)] for row in table.rows]
        blocks.append(markdown_table([header, *body]))
    if changes := [f"`{name} {value}`" for name, value in config.changes.items()]:
        blocks.append(f"Changes to the paper's recipes: {', '.join(changes)}.")
    untraced = {run.config.task.name for run in runs if run.is_guided and not run.config.task.traces}
    if tasks := ", ".join(sorted(untraced)):
        blocks.append(f"Traces for {tasks} are from the data or a solver; the paper's are by a model.")
    if any(run.config.task.name == "countdown" and not run.config.task.eval_data for run in runs):
        blocks.append("Countdown is scored on generated problems, not on the paper's test set.")
    return "\n\n".join(blocks)


def describe_plan(runs: Sequence[PlannedRun]) -> str:
    rows = [[run.command, str(run.folder), _state(run)] for run in runs]
    return markdown_table([["Command", "Folder", "State"], *rows])


def _cell(table: Table, row: TableRow, column: Column) -> str:
    score = _results(table.evaluation_folder(row, column)).get(column.length)
    if score and column.category:
        score = score["categories"].get(column.category)
    paper = f"({row.paper[column]:.2f})"
    if score is None or score["accuracy"] is None:
        return f"- {paper}"
    low, high = score["interval"]
    return f"{100 * score['accuracy']:.2f} ±{50 * (high - low):.1f} {paper}"


def _state(run: PlannedRun) -> str:
    if run.command == "evaluate":
        is_finished = set(run.config.lengths) <= set(_results(run.folder))
    else:
        is_finished = (run.folder / "summary.json").exists()
    return "finished" if is_finished else "begun" if (run.folder / SETTINGS).exists() else "to do"


def _results(folder: Path) -> dict[int, dict[str, Any]]:
    results = EvaluationStore(folder).record().results if (folder / RECORD).exists() else []
    return {result["length"]: result for result in results}
