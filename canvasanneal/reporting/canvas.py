"""A still picture of one canvas as it is filled."""

import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unicodedata import east_asian_width

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import FancyBboxPatch

from canvasanneal.reporting.plots import FAINT, INK, MUTED, figure
from canvasanneal.reporting.samples import PADDING, Cell, Sample
from canvasanneal.reporting.text import shortened

# Fill and text. The page's style sheet uses the same.
_KINDS = {
    "teacher": ("#ffd98a", INK),
    "masked": (FAINT, FAINT),
    "just committed": ("#0072b2", "white"),
    "committed earlier": ("#d5e9f6", INK),
}
# Horizontal distances are in letters of the monospaced font, vertical ones in lines.
_LETTER_INCHES, _LINE_INCHES, _POINTS = 0.0836, 0.27, 10
_MARGIN, _MIN_COLUMNS, _MAX_COLUMNS, _GAP = 10, 64, 110, 0.35
_CORNERS = "round,pad=0,rounding_size=0.4"
_MAX_FRAMES, _MIN_FRAMES, _MAX_LINES = 9, 3, 36


class _Box(NamedTuple):
    cell: Cell
    x: float
    line: int
    width: float


def save_canvas(path: Path, sample: Sample) -> None:
    boxes = list(_flow(sample.cells, sample.turn_starts))
    shown = [box for box in boxes if box.line < _MAX_LINES // _MIN_FRAMES]
    lines = shown[-1].line + 1
    count = min(sample.frames + 1, _MAX_FRAMES, _MAX_LINES // lines)
    frames = np.linspace(0, sample.frames, count).round().astype(int)
    columns = max(_MIN_COLUMNS, *(box.x + box.width for box in shown))
    prompt = textwrap.wrap(shortened(" ".join(sample.prompt.split()), int(2 * columns)), int(columns))
    top, pitch = 0.75 * len(prompt) + 0.55, lines + (0.6 if lines > 1 else 0.1)
    width, height = _MARGIN + columns + 2, top + count * pitch + 1.7

    with figure(path, (width * _LETTER_INCHES, height * _LINE_INCHES)) as drawing:
        drawing.set_layout_engine("none")
        axes = drawing.add_axes((0, 0, 1, 1), xlim=(-_MARGIN, columns + 2), ylim=(height - 0.8, -0.8))
        axes.set_axis_off()
        name_row = partial(axes.text, -1.5, color=MUTED, ha="right", va="center_baseline")
        name_row(0, "prompt")
        for line, text in enumerate(prompt):
            axes.text(0, 0.75 * line, text, family="monospace", size=_POINTS, va="center_baseline")
        for place, frame in enumerate(frames):
            name_row(top + place * pitch, f"step {frame}" if frame else "start")
            previous = frames[place - 1] if place else 0
            _draw(axes, shown, [_kind(box.cell, previous, frame) for box in shown], top + place * pitch)
        _draw_key(axes, top + count * pitch + 0.2, len(boxes) - len(shown) + sample.positions_left_out)


def _flow(cells: Sequence[Cell], turn_starts: Sequence[int]) -> Iterator[_Box]:
    x, line = 0.0, 0
    for place, cell in enumerate(cells):
        text = cell.text.replace("\n", "↵").replace("\t", "→").strip()
        letters = sum(2 if east_asian_width(letter) in "WF" else 1 for letter in text)
        width = max(letters, 1) + (1.6 if len(cells) <= 32 else 0.6)
        if x + width > _MAX_COLUMNS or place in turn_starts:
            x, line = 0.0, line + 1
        yield _Box(cell._replace(text=text), x, line, width)
        x += width + _GAP


def _kind(cell: Cell, previous: int, frame: int) -> str:
    if cell.frame == 0:
        return "teacher"
    if cell.frame > frame:
        return "masked"
    return "just committed" if cell.frame > previous else "committed earlier"


def _draw(axes: Axes, boxes: Sequence[_Box], kinds: Sequence[str], y: float) -> None:
    rounded = partial(FancyBboxPatch, boxstyle=_CORNERS, mutation_aspect=_LETTER_INCHES / _LINE_INCHES)
    shapes = [rounded((box.x, y + box.line - 0.44), box.width, 0.88) for box in boxes]
    axes.add_collection(PatchCollection(shapes, facecolors=[_KINDS[kind][0] for kind in kinds], linewidths=0))
    write = partial(axes.text, family="monospace", size=_POINTS, ha="center")
    for box, kind in zip(boxes, kinds, strict=True):
        if kind != "masked":
            write(box.x + box.width / 2, y + box.line + 0.13, box.cell.text, color=_KINDS[kind][1])


def _draw_key(axes: Axes, y: float, left_out: int) -> None:
    x, write = 0.0, partial(axes.text, color=MUTED, size=8, va="center_baseline")
    for name, kind, text in [*((kind, kind, "") for kind in _KINDS), ("end", "committed earlier", PADDING)]:
        _draw(axes, [_Box(Cell(text, 0), x, 0, 2.6)], [kind], y)
        write(x + 3.3, y, name)
        x += 6 + 0.68 * len(name)
    if left_out:
        write(x, y, f"({left_out:,} more positions are not shown)")
