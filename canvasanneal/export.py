"""Write a run's result or checkpoint as a model or adapter that other libraries load."""

from collections.abc import Sequence

from canvasanneal import cli
from canvasanneal.runs.config import ExportConfig


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(ExportConfig, _export, argv, description=__doc__, command="export")


def _export(config: ExportConfig) -> None:
    from canvasanneal.runs.export import export

    written = export(config)
    print(f"Wrote the {written['result']} of step {written['step']} to {written['path']}")


if __name__ == "__main__":
    main()
