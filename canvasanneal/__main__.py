"""`canvasanneal COMMAND`, the same as `python -m canvasanneal.COMMAND`."""

import argparse
from importlib import import_module

from canvasanneal import __version__

COMMANDS = (
    "train",
    "sft",
    "traces",
    "evaluate",
    "generate",
    "export",
    "reproduce",
    "study",
    "report",
    "serve",
    "tau2",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="canvasanneal", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("settings", nargs=argparse.REMAINDER, help="see `canvasanneal COMMAND --help`")
    arguments = parser.parse_args()
    import_module(f"canvasanneal.{arguments.command}").main(arguments.settings)


if __name__ == "__main__":
    main()
