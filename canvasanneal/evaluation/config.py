"""Settings of the evaluate and generate commands."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, require
from canvasanneal.models.config import ModelConfig
from canvasanneal.runs.config import RunChoice
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.settings.bounds import Checked, bound
from canvasanneal.settings.traits import PATH
from canvasanneal.tasks.config import PromptConfig, TaskConfig

PAPER_LENGTHS = (128, 256, 512)
_SAMPLES = bound("at least 1, and at most 65536", lambda samples: 1 <= samples <= 65_536)

# Only the text before the first end token is read, and stopping there leaves that text as it is.
_SAMPLING = SamplingConfig(stop_early=True)


@dataclass(frozen=True)
class EvaluateConfig(RunChoice, Checked):
    output: str | None = field(default=None, metadata=PATH)
    """The evaluation's folder, which a rerun completes. By default eval-TASK in the run's folder, or
    eval-TASK-step-N for a checkpoint or an extended run."""
    lengths: tuple[int, ...] | None = None
    """Canvas lengths, such as [256,512], each with steps in the proportion of sampling.steps to
    sampling.length. By default the paper's three if sampling.length is 256, else that length alone."""
    samples: int = field(default=1, metadata=_SAMPLES)
    """Completions for each problem. More than one gives pass@k, and needs sampling.temperature."""
    seed: int = 0
    """Fixes the draws at a temperature above 0."""
    baseline: str | None = field(default=None, metadata=PATH)
    """The folder of another model's evaluation on the same problems, for a paired comparison."""
    rescore: bool = False
    """Grade the stored completions again. This needs the problems, and no model."""
    model: ModelConfig = field(default_factory=ModelConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    prompts: PromptConfig = field(default_factory=PromptConfig)
    sampling: SamplingConfig = _SAMPLING

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.samples == 1 or self.sampling.temperature > 0 or self.rescore,
            f"samples is {self.samples}, but greedy completions are all alike: set sampling.temperature",
        )
        require(self.lengths != (), "lengths is empty; give a list such as [256]")

    def canvases(self, block_size: int | None) -> list[SamplingConfig]:
        """The sampler's settings at each length, the shortest first, for a model with that block size."""
        own = self.sampling.fitted(block_size)
        if self.sampling.block_length is None and not block_size:
            own = replace(own, block_length=None)
        default = PAPER_LENGTHS if own.length == _SAMPLING.length else (own.length,)
        lengths = sorted(set(default if self.lengths is None else self.lengths))
        for length in lengths:
            require(length > 0, f"lengths holds {length}; each must be positive")
            require(
                block_size or length % (own.block_length or length) == 0,
                f"lengths holds {length}; use a multiple of sampling.block_length {own.block_length}",
            )
        return [replace(own, length=n, steps=max(1, own.steps * n // own.length)) for n in lengths]

    @property
    def folder(self) -> Path:
        if self.output:
            return Path(self.output).expanduser()
        if self.run:
            return Path(self.run).expanduser() / f"eval-{self.task.name.rpartition(':')[2]}"
        raise InputError("name the evaluation's folder with --output, or a training run with --run")


@dataclass(frozen=True)
class GenerateConfig(RunChoice):
    prompt: str | None = None
    """The question."""
    canvas: str | None = None
    """A text whose gaps are filled: [MASK], or the model's own mask token, is one token, and [MASK:8] is
    eight. It is the reply to the prompt or, with no prompt, a plain document. It is denoised as one block,
    in place of sampling.length and sampling.block_length."""
    task: TaskConfig | None = None
    """The task whose instructions go before the prompt, as in training. By default there are none. With its
    tools, the reply is a whole episode."""
    row: dict[str, Any] = field(default_factory=dict)
    """Further columns for the environment's reset, as in --row.level 3."""
    seed: int = 0
    """Fixes the draws at a temperature above 0."""
    model: ModelConfig = field(default_factory=ModelConfig)
    sampling: SamplingConfig = _SAMPLING
