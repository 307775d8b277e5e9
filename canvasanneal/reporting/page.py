"""The report as one HTML page that loads nothing."""

import base64
import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2

from canvasanneal import __version__
from canvasanneal.reporting import accuracy
from canvasanneal.reporting.charts import charts
from canvasanneal.reporting.methods import Method, differing_settings
from canvasanneal.reporting.plots import Panel, Times, line_style, save_figure
from canvasanneal.reporting.runs import Run
from canvasanneal.reporting.samples import PADDING, Sample, early_middle_late, read_samples
from canvasanneal.reporting.statistics import EMA_WEIGHT, FEW_SEEDS, smoothed_band
from canvasanneal.reporting.text import duration, printable, shortened

_MAX_WARNINGS = 3


def render_page(
    tasks: Mapping[str, Sequence[Method]],
    evaluations: Sequence[accuracy.Evaluation],
    title: str,
    threshold: float | None,
) -> str:
    """The page's HTML. The `evaluations` that belong to none of the runs get a table of their own."""
    everyone = [method for methods in tasks.values() for method in methods]
    claimed = {found.path.resolve() for method in everyone for own in method.evaluations for found in own}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("canvasanneal.reporting"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"image": _image, "duration": duration, "setting": _setting, "shown": format}
    script = files("canvasanneal.reporting").joinpath("templates/replay.js").read_text(encoding="utf-8")
    page = environment.get_template("page.html").render(
        title=title,
        tasks=[_task(name, methods, threshold) for name, methods in tasks.items()],
        runs=[run for method in everyone for run in method.runs],
        other_evaluations=[
            (None, None, found) for found in evaluations if found.path.resolve() not in claimed
        ],
        threshold=threshold,
        before=accuracy.before,
        latest=accuracy.latest,
        few_seeds=FEW_SEEDS,
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        line_style=line_style,
        ema_weight=EMA_WEIGHT,
        padding=PADDING,
        version=__version__,
    )
    return printable(page)


def _task(name: str, methods: Sequence[Method], threshold: float | None) -> dict[str, Any]:
    return {
        "name": name,
        "methods": methods,
        "rollouts": [_rollouts(method) for method in methods],
        "notes": [*_data_notes(methods), *(note for method in methods for note in _notes(method))],
        "charts": charts(methods, threshold),
        "sets": accuracy.set_names([run for method in methods for run in method.runs]),
        "evaluations": [
            (method, evaluation.step_of(run), evaluation)
            for method in methods
            for run, evaluations in zip(method.runs, method.evaluations, strict=True)
            for evaluation in evaluations
            if evaluation.record.results
        ],
        "reached_at": [] if threshold is None else list(_reached_at(methods, threshold)),
        "samples": [(method, *found) for method in methods if (found := _samples(method))],
        "differences": differing_settings(methods),
    }


def _reached_at(methods: Sequence[Method], reward: float) -> Iterator[tuple[Method, float | None]]:
    for method in methods:
        if seeds := method.series(lambda run: run.metrics.by_round("reward")):
            steps, curve, *_ = smoothed_band(seeds)
            yield method, next(iter(steps[curve >= reward]), None)


def _rollouts(method: Method) -> float | None:
    seeds = method.series(lambda run: run.metrics.by_update("rollouts"))
    return sum(seed.values[-1] for seed in seeds) / len(seeds) if seeds else None


def _samples(method: Method) -> tuple[Run, list[list[Sample]]] | None:
    """The first run that logged samples, and some groups of them."""
    logged = ((run, read_samples(run)) for run in method.runs)
    return next(((run, early_middle_late(found)) for run, found in logged if found), None)


def _data_notes(methods: Sequence[Method]) -> Iterator[str]:
    tested = {
        run.summary.get("data_sha256", {}).get("task.eval_data"): run.path
        for method in methods
        for run in method.runs
        if run.summary.get("eval_after")
    }
    if len(tested) > 1:
        folders = " and ".join(map(str, list(tested.values())[:2]))
        yield f"{folders} were tested on different examples, so their held-out accuracies do not compare."


def _notes(method: Method) -> Iterator[str]:
    """What a reader should know before trusting the numbers."""
    for seed, count in Counter(str(run.settings.get("seed")) for run in method.runs).items():
        if count > 1:
            yield f"{method.label}: {count} runs share seed {seed}, so its bands are too narrow."
    for run in method.runs:
        if not run.summary:
            yield f"{run.path} has not finished: it is {run.status}."
        for step, result in run.evaluations():
            if ungraded := result.get("ungraded"):
                yield f"{run.path}, step {step}: {ungraded} held-out examples could not be graded."
        warnings = run.summary.get("warnings") or []
        yield from (f"{run.path}, {shortened(str(warning), 400)}" for warning in warnings[:_MAX_WARNINGS])
        if len(warnings) > _MAX_WARNINGS:
            yield f"{run.path} has {len(warnings) - _MAX_WARNINGS} more warnings in its summary.json."


def _image(panel: Panel, large: bool) -> str:
    """The panel as a data URL. In an image, SVG can run no script and cannot clash with the page's styles."""
    svg = io.BytesIO()
    save_figure(svg, [panel], legend=isinstance(panel, Times), large=large)
    return f"data:image/svg+xml;base64,{_base64(svg.getvalue())}"


def _setting(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return shortened(text, 200)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
