"""Write teacher reasoning traces for a task's training examples. A rerun completes the file."""

from canvasanneal import cli
from canvasanneal.settings.commands import COMMANDS
from canvasanneal.teacher.config import TracesConfig

main = cli.command("traces", __doc__, TracesConfig, lambda config: print(COMMANDS["traces"].run(config)))

if __name__ == "__main__":
    main()
