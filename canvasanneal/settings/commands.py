"""The commands that Python and the experiments can run."""

from pkgutil import resolve_name
from typing import Any, NamedTuple


class Command(NamedTuple):
    """A command, whose parts are imported when wanted, so that reading settings never waits for torch."""

    settings: str
    work: str

    @property
    def config_type(self) -> Any:
        return resolve_name(f"canvasanneal.{self.settings}")

    def run(self, config: Any) -> Any:
        return resolve_name(f"canvasanneal.{self.work}")(config)


COMMANDS = {
    "train": Command("training.config:TrainConfig", "training.runs:train"),
    "sft": Command("training.config:SftConfig", "training.runs:fine_tune"),
    "traces": Command("teacher.config:TracesConfig", "teacher.writing:write_traces"),
    "evaluate": Command("evaluation.config:EvaluateConfig", "evaluation.job:evaluate"),
    "export": Command("runs.config:ExportConfig", "runs.export:export"),
}
