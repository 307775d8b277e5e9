"""Train a masked diffusion language model with CanvasAnneal.

With no recipe or file this is the quick start, whose settings replace the defaults shown here.
"""

from collections.abc import Sequence

from canvasanneal import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run_on_ranks("train", argv, __doc__)


if __name__ == "__main__":
    main()
