"""A report's figures as files, for papers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from canvasanneal.reporting.canvas import save_canvas
from canvasanneal.reporting.charts import charts
from canvasanneal.reporting.methods import Method
from canvasanneal.reporting.plots import save_figure
from canvasanneal.reporting.samples import most_telling, read_samples

_FOR_PAPERS = ("accuracy", "accuracy-by-set", "reward", "mask-ratio", "time")


def write_figures(
    tasks: Mapping[str, Sequence[Method]], folder: Path, suffix: str, threshold: float | None
) -> Iterator[Path]:
    """Each file, once it is written. If there are several tasks, each name begins with its task's."""
    folder.mkdir(parents=True, exist_ok=True)
    for task, methods in tasks.items():
        prefix = re.sub(r"\W+", "_", task) + "-" if len(tasks) > 1 else ""
        for name, panels in charts(methods, threshold).items():
            if name in _FOR_PAPERS:
                save_figure(path := folder / f"{prefix}{name}.{suffix}", panels)
                yield path
        if sample := most_telling([sample for method in methods for sample in read_samples(method.runs[0])]):
            save_canvas(path := folder / f"{prefix}canvas.{suffix}", sample)
            yield path
