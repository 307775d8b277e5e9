"""Score a model on Tau2's Retail, Airline and Telecom with the official harness."""

from collections.abc import Sequence

from canvasanneal import cli
from canvasanneal.serving.config import Tau2Config


def score(config: Tau2Config) -> None:
    from canvasanneal.serving.tau2.job import run_tau2, table

    print(table(run_tau2(config)))


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(Tau2Config, score, argv, description=__doc__, command="tau2")


if __name__ == "__main__":
    main()
