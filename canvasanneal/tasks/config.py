import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from canvasanneal.errors import InputError, require
from canvasanneal.settings.bounds import COUNT, NOT_NEGATIVE, Checked, bound
from canvasanneal.settings.traits import CODE, FREE, FREE_IN_EVALUATION, ON_THE_CURVE, PATH, ROWS

CUSTOM = "custom"
GYM = "gym_"  # before the name of one of reasoning-gym's tasks
CUSTOM_ONLY = ("prompt_column", "answer_column", "trace_column", "checker", "trace_tag", "answer_tag")
_DATA = PATH | ROWS | FREE_IN_EVALUATION
_SECONDS = bound("above 0 and at most 1000000", lambda value: 0 < value <= 1e6)
_TAG = re.compile(r"[\w-]+")


def is_gym(name: str) -> bool:
    return name.startswith(GYM) and ":" not in name


@dataclass(frozen=True)
class DataConfig:
    """What a task and one of its sources set alike."""

    name: str | None = field(default=None, metadata=CODE)
    """Its task. By default its label, if that is a built-in task's name."""
    train_data: str | None = field(default=None, metadata=_DATA)
    """A JSON Lines, JSON, CSV, Parquet or .xlsx file; a folder or hub id, as name[:config[:split]];
    or "generated". By default the task's own."""
    eval_data: str | None = field(default=None, metadata=_DATA)
    """The held-out problems, given like train_data. By default the test split of a train_data folder, or else
    the task's own; custom sets aside a tenth of train_data, and scores at most 256 prompts of it."""
    traces: str | None = field(default=None, metadata=PATH | FREE_IN_EVALUATION)
    """A file written by the traces command. By default traces come from the data or the task's solver."""
    train_limit: int | None = field(default=None, metadata=FREE_IN_EVALUATION | COUNT)
    """Keep only the first so many training examples."""
    eval_limit: int | None = field(default=None, metadata=FREE_IN_EVALUATION | COUNT)
    """Keep only the first so many held-out examples."""
    options: dict[str, Any] | None = None
    """gym_NAME: the generator's own settings, as in --task.options.max_value 50."""
    prompt_column: str | None = None
    """custom: the column of text or chat messages, or several joined by +. By default prompt, question,
    problem, messages, conversations or instruction."""
    answer_column: str | None = None
    """custom: the column of gold answers, or a path such as reward_model.ground_truth. By default answer."""
    trace_column: str | None = None
    """custom: the column of teacher reasoning. By default trace, if there is one."""
    checker: Literal["exact", "number", "math", "json"] | None = None
    """custom: how a reply's answer is compared with the gold one. By default exact, or none if there are
    reward functions or an environment."""
    instructions: str | None = field(default=None, metadata=ON_THE_CURVE)
    """Text put before each problem, in place of the task's own request for the tags."""
    system_prompt: str | None = field(default=None, metadata=ON_THE_CURVE)
    """A system message put before each prompt."""
    reward_weights: list[float] | None = None
    """A weight for each reward function. By default 1."""
    environment_factory: str | None = field(default=None, metadata=CODE)
    """A class with `reset(**row)` whose public methods are tools, as file.py:Class and as in TRL; or a
    dictionary of classes, from which a row's `environment` column chooses. Each episode has an instance."""
    max_tool_calling_iterations: int | None = field(default=None, metadata=ON_THE_CURVE | NOT_NEGATIVE)
    """The most turns of an episode whose calls are run. By default only max_episode_tokens limits them."""


@dataclass(frozen=True)
class SourceConfig(DataConfig):
    """One source of a mixture, or a further held-out set. What it leaves unset, it takes from `task`."""

    weight: float | None = field(default=None, metadata=FREE_IN_EVALUATION)
    """Its share of the training prompts, against the other sources' weights. By default 1."""
    brief: bool | None = None
    trace_tag: str | None = None
    answer_tag: str | None = ""  # since null is a choice
    rewards: list[str] | str | None = field(default=None, metadata=CODE)
    tools: list[str] | str | None = field(default=None, metadata=CODE)
    conversational: bool | None = None
    pass_mark: float | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(SourceConfig, name)}


@dataclass(frozen=True)
class TaskConfig(DataConfig, Checked, section="task"):
    """The problems, where they come from, and how a reply is rewarded."""

    name: str = field(default="gsm8k", metadata=CODE)
    """gsm8k, math, countdown, countdown4, sudoku, xlam or bfcl; the toys sorting and digit_countdown;
    gym_NAME, for a task of reasoning-gym; custom, for your own data; a subclass of Task, as file.py:Class or
    package.module:Class; or a mixture, as tasks and labels of task.sources joined by +."""
    brief: bool = False
    """countdown, gsm8k and math: no instructions and no tags; a reply's last line is its answer. This spares
    a small model most of its tokens, once SFT has taught it the form."""

    trace_tag: str = "reasoning"
    """custom: the name of the tag that encloses reasoning, such as think."""
    answer_tag: str | None = "answer"
    """custom: the name of the tag that encloses the answer. With null, the answer follows the reasoning."""

    rewards: list[str] | str = field(default_factory=list, metadata=CODE)
    """One reward function or a list, as file.py:function or package.module:function, called as TRL's GRPO
    trainer calls them. They add to the reward of the checker or built-in task."""
    reward_timeout: float = field(default=300.0, metadata=FREE | _SECONDS)
    """Seconds that the reward functions may take over one batch."""
    conversational: bool = False
    """Give reward functions chat messages even where the data's prompts are plain text."""
    pass_mark: float = field(default=1.0, metadata=bound("finite", math.isfinite))
    """The least reward of a right reply, where there is no checker, from the environment or else the first
    reward function that does not return None."""

    tools: list[str] | str = field(default_factory=list, metadata=CODE)
    """One function or a list, as file.py:function, that the model may call over several turns. They are plain
    or async, with type hints and a Google-style docstring, as in TRL."""
    max_episode_tokens: int = field(default=8192, metadata=ON_THE_CURVE | COUNT)
    """The most tokens that an episode adds to its prompt: what `reset` returns, replies and results."""
    tool_timeout: float | None = field(default=None, metadata=FREE | _SECONDS)
    """Seconds allowed for a turn's calls, or an environment's reset or reward. By default reward_timeout."""

    sources: dict[str, SourceConfig] = field(default_factory=dict)
    """The own settings of a mixture's sources, by label, as in --task.sources.math.weight 3."""
    held_out: dict[str, SourceConfig] = field(default_factory=dict)
    """Further sets that are only scored, by label, as in --task.held_out.hard.eval_data hard.jsonl."""
    data_version: Literal[1, 2] = field(default=2, metadata=FREE_IN_EVALUATION)
    """The rules by which rows are read. A run keeps those that it began with."""
    split_version: Literal[1, 2] = field(default=2, metadata=FREE_IN_EVALUATION)
    """The rules of the automatic split. A run that starts from another keeps that one's too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("train_data", "eval_data", "traces", "prompt_column", "answer_column", "trace_column"):
            require(getattr(self, name) != "", f"task.{name} is empty; give a name, or null for the default")
        self._check_custom()
        self._check_rewards()
        self._check_sets()
        require(not self.options or is_gym(self.name), f"task.options does not apply to the {self.name} task")

    @property
    def labels(self) -> list[str]:
        """The labels of what is trained on. A task's class is known by its own name."""
        return [self.name.rpartition(":")[2]] if ":" in self.name else self.name.split("+")

    @property
    def is_mixed(self) -> bool:
        """One source of a mixture may also stand alone."""
        return len(self.labels) > 1 or self.name in self.sources

    @property
    def has_tools(self) -> bool:
        """Whether a problem is an episode, in which the model may call tools."""
        return bool(self.tools or self.environment_factory)

    @property
    def tool_paths(self) -> list[str]:
        return [self.tools] if isinstance(self.tools, str) else list(self.tools)

    @property
    def reward_paths(self) -> list[str]:
        return [self.rewards] if isinstance(self.rewards, str) else list(self.rewards)

    def _check_custom(self) -> None:
        for name in CUSTOM_ONLY:
            require(
                self.name == CUSTOM or self.is_mixed or getattr(self, name) == getattr(TaskConfig, name),
                f"task.{name} does not apply to the {self.name} task; set task.name to custom",
            )
        for name, tag in (("trace_tag", self.trace_tag), ("answer_tag", self.answer_tag)):
            require(
                tag is None or _TAG.fullmatch(tag), f"task.{name} is {tag!r}; give a bare name, such as think"
            )
            require(tag != "None", f"task.{name} is 'None'; for no tag, write null")
        require(self.trace_tag != self.answer_tag, "task.trace_tag and task.answer_tag must differ")

    def _check_rewards(self) -> None:
        count, weights = len(self.reward_paths), self.reward_weights
        require(
            weights is None or (len(weights) == count and all(abs(weight) <= 1e6 for weight in weights)),
            f"task.reward_weights is {weights}; give one within ±1e6 for each of the {count} task.rewards",
        )

    def _check_sets(self) -> None:
        labels, is_mixed = [*self.labels, *self.held_out], self.is_mixed
        for label in labels if len(labels) > 1 else ():
            is_name = isinstance(label, str) and _TAG.fullmatch(label)
            require(is_name, f"{label!r} cannot label a set: give a name of letters, digits, _ and -")
            require(labels.count(label) == 1, f"{label} labels two sets in task.name and task.held_out")
        for name in ("train_data", "eval_data", "traces", "options") if is_mixed else ():
            require(
                getattr(self, name) is None,
                f"task.{name} does not say which source of {self.name} it is for; "
                f"give it as task.sources.{labels[0]}.{name}",
            )
        for label, source in self.sources.items():
            require(
                is_mixed and label in self.labels,
                f"task.sources.{label} is no part of a mixture; join the labels in task.name, as in a+b",
            )
            require(
                source.weight is None or 0 < source.weight < math.inf,
                f"task.sources.{label}.weight is {source.weight}; it must be above 0. "
                "A set that is only scored belongs in task.held_out",
            )
        for label, source in self.held_out.items():
            for name in {"weight", "train_data", "train_limit", "traces"} & set(source.given()):
                raise InputError(f"task.held_out.{label}.{name} does not apply to a set that is only scored")


@dataclass(frozen=True)
class PromptConfig(Checked, section="prompts"):
    """The limit on a prompt's length."""

    max_tokens: int = field(default=4096, metadata=COUNT)
    """The longest prompt, with its instructions and chat template. The model's own limit also applies."""
    too_long: Literal["refuse", "drop"] = "refuse"
    """Whether a longer prompt stops the command, or its example is left out and counted."""
