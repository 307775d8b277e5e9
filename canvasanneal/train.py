"""Train a masked diffusion language model with CanvasAnneal.

With no recipe or file this is the quick start, whose settings replace the defaults shown here.
"""

from collections.abc import Sequence

from canvasanneal import cli
from canvasanneal.training.config import TrainConfig


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(TrainConfig, _train, argv, description=__doc__, command="train")


def _train(config: TrainConfig) -> None:
    from canvasanneal import distributed
    from canvasanneal.training.runs import train

    train(config)
    distributed.leave()


if __name__ == "__main__":
    main()
