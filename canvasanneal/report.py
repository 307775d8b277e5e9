"""Compare runs on one HTML page, and draw figures for papers. Runs may still be in progress."""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path

from canvasanneal import cli
from canvasanneal.errors import RunError, require


def main(argv: Sequence[str] | None = None) -> None:
    with cli.errors_in_one_line():
        try:
            _report(_parser().parse_intermixed_args(argv))
        except (OSError, RunError) as error:
            raise RunError(f"the report could not be written: {error}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="canvasanneal report", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        type=_path,
        metavar="RUN",
        help="Folders of train or sft runs, and of evaluations kept elsewhere. Seeds are drawn together.",
    )
    add(
        "--output",
        type=_path,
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
        help="Runs to draw together under this label, whatever their settings. May be repeated.",
    )
    add("--title", default="Training report", help="The page's heading.")
    add(
        "--threshold",
        type=float,
        metavar="REWARD",
        help="Mark this reward on its curves, and say at which step each method reaches it.",
    )
    add("--figures", type=_path, metavar="FOLDER", help="Also write the main figures to this folder.")
    add("--format", choices=("png", "pdf"), default="png", help="Of those figures. By default png.")
    return parser


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown ~name)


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
        named.setdefault(label, []).extend(map(_path, folders))

    from canvasanneal.evaluation.store import RECORD
    from canvasanneal.reporting.accuracy import Evaluation
    from canvasanneal.reporting.methods import compare

    folders = [folder for folder in settings.runs if (folder / RECORD).exists()]
    folders = [folder for folder in folders if not (folder / "metrics.jsonl").exists()]
    evaluations = [Evaluation.read(folder) for folder in dict.fromkeys(folders)]
    tasks = compare([folder for folder in settings.runs if folder not in folders], named, evaluations)

    from canvasanneal.reporting.figures import write_figures
    from canvasanneal.reporting.page import render_page
    from canvasanneal.storage import write_text

    page = render_page(tasks, evaluations, settings.title, threshold)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, page, "Any earlier page is intact")
    print(f"Wrote {output}")
    if settings.figures:
        for path in write_figures(tasks, settings.figures, settings.format, threshold):
            print(f"Wrote {path}")


if __name__ == "__main__":
    main()
