"""Write teacher reasoning traces for a task's training examples. A rerun completes the file."""

from collections.abc import Sequence

from canvasanneal import cli
from canvasanneal.settings.commands import COMMANDS
from canvasanneal.teacher.config import TracesConfig


def main(argv: Sequence[str] | None = None) -> None:
    write = COMMANDS["traces"].run
    cli.run(TracesConfig, lambda config: print(write(config)), argv, description=__doc__, command="traces")


if __name__ == "__main__":
    main()
