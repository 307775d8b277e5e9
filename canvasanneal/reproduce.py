"""Run a table of the paper (SFT, RL and evaluation), and print it beside the paper's figures."""

from canvasanneal import cli
from canvasanneal.experiments.config import ReproduceConfig


def _reproduce(config: ReproduceConfig) -> None:
    from canvasanneal.experiments.figures import describe_plan, describe_table
    from canvasanneal.experiments.plan import plan
    from canvasanneal.experiments.tables import read_table

    table = read_table(config)
    runs = plan(config, table)
    if config.dry_run:
        print(describe_plan(runs), describe_table(config, table, runs), sep="\n\n")
        return

    from canvasanneal import distributed
    from canvasanneal.experiments.running import carry_out

    carry_out(runs)
    if distributed.rank() == 0:
        print(f"\n{describe_table(config, table, runs)}")
    distributed.leave()


main = cli.command("reproduce", __doc__, ReproduceConfig, _reproduce)

if __name__ == "__main__":
    main()
