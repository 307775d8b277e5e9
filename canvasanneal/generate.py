"""Answer one prompt or fill the gaps in a text, and show the canvas filling in the terminal."""

import sys

from canvasanneal import cli
from canvasanneal.errors import escape_controls
from canvasanneal.evaluation.config import GenerateConfig


def _generate(config: GenerateConfig) -> None:
    from canvasanneal.evaluation.live import answer

    reply = answer(config)
    print(escape_controls(reply) if sys.stdout.isatty() else reply)


main = cli.command("generate", __doc__, GenerateConfig, _generate)

if __name__ == "__main__":
    main()
