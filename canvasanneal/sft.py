"""Fine-tune a masked diffusion language model on teacher traces and answers."""

from collections.abc import Sequence
from functools import partial

from canvasanneal import cli
from canvasanneal.training.config import SftConfig


def main(argv: Sequence[str] | None = None) -> None:
    fallback = partial(cli.training_settings, command="sft")
    cli.run(SftConfig, _fine_tune, argv, description=__doc__, command="sft", fallback=fallback)


def _fine_tune(config: SftConfig) -> None:
    from canvasanneal import distributed
    from canvasanneal.training.runs import fine_tune

    fine_tune(config)
    distributed.leave()


if __name__ == "__main__":
    main()
