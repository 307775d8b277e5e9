"""Settings of the reproduce command."""

from dataclasses import dataclass, field
from typing import Any, Literal

from canvasanneal.settings.nested import flatten
from canvasanneal.settings.traits import PATH


@dataclass(frozen=True)
class ReproduceConfig:
    table: Literal[1, 2, 3, 4] = 1
    """1: mathematics. 2: tool use (its BFCL columns). 3: the share of blank canvases. 4: schedules."""
    output: str = field(default="runs/paper", metadata=PATH)
    """The folder of all runs. A rerun goes on from where it stopped."""
    tasks: tuple[str, ...] | None = None
    """The tasks whose columns are run, such as [gsm8k,countdown]."""
    rows: tuple[int, ...] | None = None
    """The rows to run, counted from 1, such as [3,4]."""
    dry_run: bool = False
    """Check the settings, list the runs and print the figures found so far. Nothing is loaded or written."""
    all: dict[str, Any] = field(default_factory=dict)
    """Settings for every run that has them, such as --all.model.path FOLDER or --all.lora.rank 16."""
    data: dict[str, Any] = field(default_factory=dict)
    """One task's task.* settings, such as --data.gsm8k.traces FILE or --data.bfcl.eval_data FOLDER."""
    sft: dict[str, Any] = field(default_factory=dict)
    """Settings of the sft command, such as --sft.epochs 1."""
    train: dict[str, Any] = field(default_factory=dict)
    """Settings of the train command, such as --train.steps 400."""
    evaluate: dict[str, Any] = field(default_factory=dict)
    """Settings of the evaluate command, such as --evaluate.task.eval_limit 100."""

    @property
    def changes(self) -> dict[str, Any]:
        """Every change to the recipes, by a name such as all.model.path."""
        return flatten({name: section for name, section in vars(self).items() if isinstance(section, dict)})
