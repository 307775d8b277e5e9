"""Write a run's result or checkpoint as a model or adapter that other libraries load."""

from collections.abc import Sequence

from canvasanneal import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run_on_ranks("export", argv, __doc__, "Wrote the {result} of step {step} to {path}".format_map)


if __name__ == "__main__":
    main()
