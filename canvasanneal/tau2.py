"""Score a model on Tau2's Retail, Airline and Telecom with the official harness."""

from canvasanneal import cli
from canvasanneal.serving.config import Tau2Config


def score(config: Tau2Config) -> None:
    from canvasanneal.serving.tau2.job import run_tau2, table

    print(table(run_tau2(config)))


main = cli.command("tau2", __doc__, Tau2Config, score)

if __name__ == "__main__":
    main()
