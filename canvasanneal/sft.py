"""Fine-tune a masked diffusion language model on teacher traces and answers."""

from collections.abc import Sequence

from canvasanneal import cli
from canvasanneal.training.config import SftConfig


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(SftConfig, _fine_tune, argv, description=__doc__, command="sft")


def _fine_tune(config: SftConfig) -> None:
    from canvasanneal import distributed
    from canvasanneal.training.runs import fine_tune

    fine_tune(config)
    distributed.leave()


if __name__ == "__main__":
    main()
