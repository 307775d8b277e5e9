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

Main = Callable[..., None]

_EXIT_CODES = {InputError: 2, RunError: 1, Stopped: 143}


def command(
    name: str, summary: str | None, config_type: type[Config], action: Callable[[Config], Any]
) -> Main:
    """A command's `main`, which calls `action` with the settings on the command line."""

    def main(argv: Sequence[str] | None = None) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a sample in another script must not end a run
        if os.environ.get("RANK", "0") != "0":
            logging.getLogger("canvasanneal").setLevel(logging.ERROR)  # the leading rank gives the warnings
        words = sys.argv[1:] if argv is None else argv
        with errors_in_one_line():
            flags = split_flags(config_type, ["--help" if word == "-h" else word for word in words])
            flags.pop("local_rank", None)  # the `deepspeed` launcher passes it beside LOCAL_RANK
            is_printed = str(flags.pop("print_config", False)).lower() != "false"
            pages = [flag for flag in list(flags) if flag.rpartition(".")[2] == "help" and flags.pop(flag)]
            layers = gather(config_type, name, flags, quick_start=name == "train" and not pages)
            if pages:
                show_help(with_method_options(config_type, *layers[:3])[0], name, summary, f"--{pages[0]}")
            config = resolve(config_type, *layers)
            if is_printed:
                print(dump(config), end="")
                sys.exit(0)
            action(config)

    return main


def on_ranks(name: str, summary: str | None, show: Callable[[Any], str] | None = None) -> Main:
    """The `main` of one of `COMMANDS`. The leading rank prints what `show` makes of its result."""

    def act(config: object) -> None:
        from canvasanneal import distributed

        result = COMMANDS[name].run(config)
        if show and distributed.rank() == 0:
            print(show(result))
        distributed.leave()

    return command(name, summary, COMMANDS[name].config_type, act)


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
