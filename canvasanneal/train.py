"""Train a masked diffusion language model with CanvasAnneal.

With no recipe or file this is the quick start, whose settings replace the defaults shown here.
"""

import logging
from collections.abc import Sequence

from canvasanneal import cli, recipes
from canvasanneal.training.config import TrainConfig

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(TrainConfig, _train, argv, description=__doc__, command="train", fallback=_base_settings)


def _train(config: TrainConfig) -> None:
    from canvasanneal import distributed
    from canvasanneal.training.runs import train

    train(config)
    distributed.leave()


def _base_settings(flags: cli.Layer) -> list[cli.Layer]:
    if saved := cli.training_settings(flags, "train"):
        return saved
    layers = recipes.load("quickstart", "train")
    if flags.get("model.path"):
        logger.warning(
            "No --recipe: %s gets the quick start's settings, which suit a toy model. "
            "For the paper's, add --recipe with the task's name",
            flags["model.path"],
        )
        layers.append({"warmup": {"steps": 0}})  # its rate would wreck a trained model
    return layers


if __name__ == "__main__":
    main()
