"""What every command shares: settings from its flags, and errors in one line."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from canvasanneal.errors import InputError, RunError, Stopped, one_line
from canvasanneal.settings.commands import COMMANDS
from canvasanneal.settings.files import dump
from canvasanneal.settings.flags import split_flags
from canvasanneal.settings.layers import gather
from canvasanneal.settings.options import with_method_options
from canvasanneal.settings.parsing import Config, resolve, show_help

_EXIT_CODES = {InputError: 2, RunError: 1, Stopped: 143}


def run(
    config_type: type[Config],
    action: Callable[[Config], object],
    argv: Sequence[str] | None = None,
    *,
    description: str | None = None,
    command: str | None = None,
) -> None:
    """Call `action` with the settings on the command line. `command` selects its part of a recipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample in another script must not end a run
    if os.environ.get("RANK", "0") != "0":
        logging.getLogger("canvasanneal").setLevel(logging.ERROR)  # the leading rank gives the same warnings
    words = sys.argv[1:] if argv is None else argv
    with errors_in_one_line():
        flags = split_flags(config_type, ["--help" if word == "-h" else word for word in words])
        flags.pop("local_rank", None)  # the `deepspeed` launcher passes it beside LOCAL_RANK, which we read
        is_printed = str(flags.pop("print_config", False)).lower() != "false"
        pages = [name for name in list(flags) if name.rpartition(".")[2] == "help" and flags.pop(name)]
        layers = gather(config_type, command, flags, quick_start=command == "train" and not pages)
        if pages:
            show_help(with_method_options(config_type, *layers[:3])[0], command, description, f"--{pages[0]}")
        config = resolve(config_type, *layers)
        if is_printed:
            print(dump(config), end="")
            sys.exit(0)
        action(config)


def run_on_ranks(
    command: str,
    argv: Sequence[str] | None,
    description: str | None,
    show: Callable[[Any], str] | None = None,
) -> None:
    """Run one of `COMMANDS`. The leading rank prints what `show` makes of its result."""

    def act(config: object) -> None:
        from canvasanneal import distributed

        result = COMMANDS[command].run(config)
        if show and distributed.rank() == 0:
            print(show(result))
        distributed.leave()

    run(COMMANDS[command].config_type, act, argv, description=description, command=command)


@contextmanager
def errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError, Stopped) as error:
        label = "stopped" if isinstance(error, Stopped) else "error"
        print(f"{label}: {one_line(error)}", file=sys.stderr)
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
    except KeyboardInterrupt:
        sys.exit(130)
