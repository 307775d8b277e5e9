"""Fine-tune a masked diffusion language model on teacher traces and answers."""

from collections.abc import Sequence

from canvasanneal import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run_on_ranks("sft", argv, __doc__)


if __name__ == "__main__":
    main()
