"""Drawing, in one style. `save_figure(path, [Curves(...), ...])` puts panels side by side."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import ArrayLike

from canvasanneal.reporting.text import duration, printable, shortened, time_unit
from canvasanneal.storage import replacing

INK, MUTED, FAINT = "#1f2430", "#667085", "#e7e9ee"
# Mostly Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f4c9b", "#555555")
_DASHES = ("solid", "dashed", "dotted")
_PHASE_COLOURS = ("#c5cad6", "#3d4a6b", "#8592b3")
_MAX_POINTS = 400  # about one for each pixel of a panel
_MARKED_POINTS = 20
_PANEL_INCHES, _LARGE_INCHES, _PANELS_ACROSS = (3.7, 2.8), (5.5, 3.3), 4
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # a dollar sign in a label or a token is a dollar sign
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.edgecolor": "#b6bcc9",
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "xtick.color": "#b6bcc9",
    "ytick.color": "#b6bcc9",
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "canvasanneal",  # the same runs give the same page
}


def line_style(style: int) -> tuple[str, str]:
    """A colour and dashes, by names that both matplotlib and CSS know."""
    turn, place = divmod(style, len(_COLOURS))
    return _COLOURS[place], _DASHES[turn % len(_DASHES)]


@dataclass(frozen=True)
class Curve:
    label: str
    x: ArrayLike
    y: ArrayLike
    low: ArrayLike
    high: ArrayLike
    style: int | None = None
    """The number of its colour and dashes. By default its place in the panel."""
    seeds: Sequence[tuple[ArrayLike, ArrayLike]] = ()
    """The x and y of thin lines around it."""


@dataclass(frozen=True)
class Curves:
    """Lines with bands."""

    title: str
    x_label: str
    y_label: str
    curves: Sequence[Curve]
    percent: bool = False
    y_range: tuple[float, float] | None = None
    """The axis covers at least this, so that panels can share a scale."""
    marks: Sequence[Curve] = ()
    """Points with error bars, which no line joins."""
    level: float | None = None
    """A value to rule across the panel."""

    def draw(self, axes: Axes) -> None:
        for place, mark in enumerate(self.marks):
            colour = line_style(place if mark.style is None else mark.style)[0]
            x, y, low, high = _thinned(mark)
            axes.vlines(x, low, high, color=colour, lw=1, zorder=3)
            axes.plot(x, y, "D", ms=5, mec=colour, mfc="white", zorder=4, label=_label(mark.label))
        if self.level is not None:
            axes.axhline(self.level, color=MUTED, lw=0.8, ls="dotted")
        for place, curve in enumerate(self.curves):
            colour, dashes = line_style(place if curve.style is None else curve.style)
            x, y, low, high = _thinned(curve)
            marker = "o" if len(x) <= _MARKED_POINTS else ""
            axes.plot(x, y, color=colour, ls=dashes, lw=1.6, marker=marker, ms=3, label=_label(curve.label))
            axes.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
            for seed_x, seed_y in curve.seeds:
                line = _thinned(Curve("", seed_x, seed_y, seed_y, seed_y))[:2]
                axes.plot(*line, color=colour, ls=dashes, lw=0.7, alpha=0.6, marker=marker, ms=1.5)
            if len(x) == 1:  # a band has no width yet
                axes.vlines(x, low, high, color=colour, alpha=0.3, lw=5)
        axes.set(title=_label(self.title), xlabel=self.x_label, ylabel=self.y_label)
        axes.grid(axis="y")
        if self.y_range:
            axes.update_datalim([(0, y) for y in self.y_range], updatex=False)
            axes.autoscale_view()
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        if axes.get_xlim()[1] >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if self.percent:
            bottom, top = axes.get_ylim()
            axes.set_ylim(max(bottom, -0.03 * top), min(top, 1.02))
            axes.yaxis.set_major_formatter(_percent)


@dataclass(frozen=True)
class Times:
    """Stacked bars, one for each method: its label, and its seconds in each phase."""

    title: str
    rows: Sequence[tuple[str, Mapping[str, float]]]

    def draw(self, axes: Axes) -> None:
        seconds = np.array([list(phases.values()) for _, phases in self.rows])
        unit, size = time_unit(seconds.sum(axis=1).max())
        starts, places = seconds.cumsum(axis=1) - seconds, range(len(seconds))
        names = self.rows[0][1]
        for phase, spent, start, colour in zip(names, seconds.T, starts.T, _PHASE_COLOURS, strict=True):
            if spent.any():
                axes.barh(places, spent / size, 0.55, start / size, color=colour, label=phase)
        for place, total in enumerate(seconds.sum(axis=1)):
            axes.text(total / size, place, f" {duration(total)}", va="center", size=8, color=MUTED)
        axes.set_yticks(places, [_label(label, 22) for label, _ in self.rows], color=INK)
        axes.set(title=self.title, ylim=(len(places) - 0.4, -0.6))
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
        axes.set(xlabel=f"Time ({unit})", xlim=(0, 1.3 * seconds.sum(axis=1).max() / size))


Panel = Curves | Times


@contextmanager
def figure(target: Path | IO[bytes], inches: tuple[float, float]) -> Iterator[Figure]:
    """Saves what is drawn in the format of the path's suffix, or to a stream as SVG."""
    with matplotlib.style.context(["default", _STYLE]):
        drawing = Figure(inches, layout="constrained")
        yield drawing
        if isinstance(target, Path):
            with replacing(target.expanduser(), "Any earlier figure is intact") as draft:
                drawing.savefig(draft, format=target.suffix.removeprefix(".") or None)
        else:
            drawing.savefig(target, format="svg", metadata={"Date": None, "Creator": None})


def save_figure(
    target: Path | IO[bytes], panels: Sequence[Panel], legend: bool = True, large: bool = False
) -> None:
    width, height = _LARGE_INCHES if large else _PANEL_INCHES
    rows = max((len(panel.rows) for panel in panels if not isinstance(panel, Curves)), default=0)
    across = min(len(panels), _PANELS_ACROSS)
    down = -(-len(panels) // across)
    with figure(target, (width * across, down * max(height, 0.9 + 0.28 * rows))) as drawing:
        entries: dict[str, Any] = {}
        for place, panel in enumerate(panels, 1):
            axes = drawing.add_subplot(down, across, place)
            panel.draw(axes)
            handles, labels = axes.get_legend_handles_labels()
            entries |= dict(zip(labels, handles, strict=True))
        if legend and entries:
            inches = [0.07 * len(label) + 0.4 for label in entries]
            room = drawing.get_figwidth()
            columns = len(entries) if sum(inches) <= room else max(1, int(room / max(inches)))
            drawing.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns)
            drawing.set_figheight(drawing.get_figheight() + 0.2 * ((len(entries) - 1) // columns))


def _thinned(curve: Curve) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A downsampled curve. Neighbours are averaged, and their band keeps its extremes, so spikes show."""
    x, y, low, high = (np.asarray(each, dtype=float) for each in (curve.x, curve.y, curve.low, curve.high))
    if len(x) <= _MAX_POINTS:
        return x, y, low, high
    starts = np.linspace(0, len(x), _MAX_POINTS, endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(x))
    x, y = (np.add.reduceat(each, starts) / sizes for each in (x, y))
    return x, y, np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)


def _percent(share: float, _place: float) -> str:
    return f"{round(100 * share, 6) + 0.0:g}%"  # adding 0 turns -0 into 0


def _label(text: str, limit: int = 40) -> str:
    # A legend leaves out labels that begin with an underscore.
    return shortened(printable(" ".join(text.split())), limit).lstrip("_")
