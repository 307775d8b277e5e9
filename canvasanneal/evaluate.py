"""Score a model on held-out problems, from a blank canvas. A rerun completes the folder."""

from collections.abc import Sequence

from canvasanneal import cli
from canvasanneal.evaluation.display import describe


def main(argv: Sequence[str] | None = None) -> None:
    cli.run_on_ranks("evaluate", argv, __doc__, describe)


if __name__ == "__main__":
    main()
