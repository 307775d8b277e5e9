"""Compare runs on one HTML page, and draw figures for papers. Runs may still be in progress."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from canvasanneal.errors import InputError, one_line, require


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    try:
        _report(parser.parse_intermixed_args(argv))
    except InputError as error:
        parser.exit(2, f"error: {one_line(error)}\n")
    except OSError as error:
        parser.exit(1, f"error: the report could not be written: {error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="canvasanneal report", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        type=Path,
        metavar="RUN",
        help="Folders of train or sft runs; the first is the baseline. Seeds of one method form a band.",
    )
    add(
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="The page. By default report.html.",
    )
    add(
        "--method",
        nargs="+",
        action="append",
        default=[],
        metavar=("LABEL", "RUN"),
        help="Runs to show as one band under this label, whatever their settings. May be repeated.",
    )
    add("--title", default="Training report", help="The page's heading.")
    add(
        "--threshold",
        type=float,
        metavar="REWARD",
        help="The tables count the steps to this reward. By default the baseline's final reward.",
    )
    add("--figures", type=Path, metavar="FOLDER", help="Also write the main figures to this folder.")
    add("--format", choices=("png", "pdf"), default="png", help="Of those figures. By default png.")
    return parser


def _report(settings: argparse.Namespace) -> None:
    output, threshold = settings.output, settings.threshold
    require(
        output.suffix.lower() in (".html", ".htm"),
        f"--output {output} must end in .html; for PNG or PDF files, add --figures FOLDER",
    )
    require(threshold is None or math.isfinite(threshold), f"--threshold must be finite, not {threshold}")
    named: dict[str, list[Path]] = {}
    for label, *folders in settings.method:
        require(folders, f"--method {label} needs a label and then at least one run's folder")
        named.setdefault(label, []).extend(map(Path, folders))

    from canvasanneal.reporting.methods import compare

    tasks = compare(settings.runs, named)

    from canvasanneal.reporting.figures import write_figures
    from canvasanneal.reporting.page import render_page

    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(render_page(tasks, settings.title, threshold), encoding="utf-8")
    print(f"Wrote {output}")
    if settings.figures:
        for path in write_figures(tasks, settings.figures, settings.format):
            print(f"Wrote {path}")


if __name__ == "__main__":
    main()
