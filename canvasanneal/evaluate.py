"""Score a model on held-out problems, from a blank canvas. A rerun completes the folder."""

from collections.abc import Sequence

from canvasanneal import cli
from canvasanneal.evaluation.config import EvaluateConfig


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(EvaluateConfig, _evaluate, argv, description=__doc__, command="evaluate")


def _evaluate(config: EvaluateConfig) -> None:
    from canvasanneal import distributed
    from canvasanneal.evaluation.display import describe
    from canvasanneal.evaluation.job import evaluate

    record = evaluate(config)
    if distributed.rank() == 0:
        print(describe(record))
    distributed.leave()


if __name__ == "__main__":
    main()
