"""The task and the examples that a run's settings describe."""

import logging
import time
from collections.abc import Callable, Collection, Set
from dataclasses import replace
from functools import cached_property

from canvasanneal.errors import InputError, require
from canvasanneal.plugins import import_object
from canvasanneal.tasks import get_task
from canvasanneal.tasks.base import Example, Split, Task
from canvasanneal.tasks.builtin.custom import Custom
from canvasanneal.tasks.config import CUSTOM, TaskConfig
from canvasanneal.tasks.data.data_sets import held_out_split
from canvasanneal.tasks.data.trace_file import Trace, read_traces
from canvasanneal.tasks.data.transcripts import parted_observation
from canvasanneal.tasks.held_out import MOST_SCORED, all_fingerprints, divide, to_score, without
from canvasanneal.tasks.mixture import Mixture

GENERATED = "generated"
_SILENT_SECONDS = 5.0

logger = logging.getLogger(__name__)


def build_task(config: TaskConfig) -> Task:
    """The task that the settings describe. Every command gets its task here."""
    if config.is_mixed or config.held_out:
        return Mixture(config, build_task)
    if config.name == CUSTOM:
        return Custom(config)
    task = _imported(config.name) if ":" in config.name else get_task(config.name)
    task.settings = config
    require(
        not (config.has_tools and task.lists_tools),
        f"the {task.name} task grades one turn's calls to tools of its own: for task.tools or "
        "task.environment_factory, set task.name to custom",
    )
    if config.instructions is not None:
        task.instructions = config.instructions
    return task


def task_parts(config: TaskConfig) -> dict[str, TaskConfig]:
    """The whole settings of each source and further held-out set, by label."""
    task = build_task(config)
    return {label: each.settings for label, each in getattr(task, "tasks", {config.name: task}).items()}


def load_examples(config: TaskConfig, split: Split, gives_way: bool = True) -> list[Example]:
    return TaskData(config).scored() if split == "eval" else TaskData(config).training(gives_way=gives_way)


class Source:
    """One task's training and held-out examples."""

    def __init__(self, task: Task) -> None:
        self.task, self._config = task, task.settings

    def training_problems(
        self, is_scored: bool = False, gives_way: bool = True, avoided: Set[str] = frozenset()
    ) -> list[Example]:
        """The training examples without traces attached, less the held-out problems and those `avoided`."""
        if self._is_one_pool:
            examples, aside = self._sides
            logger.warning("No task.eval_data: %d examples of task.train_data are held out", len(aside))
        else:
            examples = self._load(self._config.train_data, "train")
            avoids_own = (is_scored or self.knows_held_out) if gives_way else self._has_generated_split
            if avoids_own and not self._is_disjoint:
                avoided = avoided | all_fingerprints(self.task, self.held_out)
        kept = without(self.task, examples, avoided)
        require(kept, "every training example is also held out; give task.train_data other problems")
        if len(kept) < len(examples):
            logger.warning("Training examples left out for being held out too: %d", len(examples) - len(kept))
        return kept[: self._config.train_limit]

    def scored(self) -> list[Example]:
        examples, limit = self.held_out, self._config.eval_limit
        if self._is_one_pool:
            examples = to_score(self.task, examples, max(MOST_SCORED, limit or 0))
        return examples[:limit]

    @cached_property
    def held_out(self) -> list[Example]:
        return self._sides[1] if self._is_one_pool else self._load(self._eval_data, "eval")

    @property
    def knows_held_out(self) -> bool:
        """Whether the held-out problems go with the training data, and so are avoided even if not scored."""
        is_default = self._config.train_data is None and "eval" in self.task.hub
        return bool(is_default or self._has_generated_split or self._eval_data or self._is_one_pool)

    @cached_property
    def _sides(self) -> tuple[list[Example], list[Example]]:
        return divide(self.task, self._load(self._config.train_data, "train"))

    @cached_property
    def _eval_data(self) -> str | None:
        config = self._config
        reads_its_own_way = ":" in config.name  # a class of the user's may take any kind of folder
        if config.eval_data or not config.train_data or config.split_version == 1 or reads_its_own_way:
            return config.eval_data
        return held_out_split(config.train_data)

    @property
    def _is_one_pool(self) -> bool:
        return self._config.name == CUSTOM and self._eval_data is None

    @property
    def _is_disjoint(self) -> bool:
        is_generated = {self._config.train_data, self._config.eval_data} <= {None, GENERATED}
        return is_generated and vars(type(self.task)).get("generates_disjoint_splits", False)

    @property
    def _has_generated_split(self) -> bool:
        splits = {"train": self._config.train_data, "eval": self._config.eval_data}
        return type(self.task).generate is not Task.generate and any(
            data == GENERATED or (data is None and split not in self.task.hub)
            for split, data in splits.items()
        )

    def _load(self, data: str | None, split: Split) -> list[Example]:
        if data is None:
            return self.task.load(split)
        return self.task.generate(split) if data == GENERATED else self.task.read(data, split)


class TaskData:
    """The examples of a task or a mixture. Each file is read once, when it is first needed."""

    def __init__(self, config: TaskConfig) -> None:
        self.task = build_task(config)
        tasks = self.task.tasks if isinstance(self.task, Mixture) else {config.labels[0]: self.task}
        self._sources = {label: Source(task) for label, task in tasks.items()}
        self.trained_sources = [self._sources[label] for label in config.labels]

    def scored(self) -> list[Example]:
        """The held-out examples on which accuracy is measured."""
        return self._gather(self._sources.values(), Source.scored)

    def training(self, is_scored: bool = False, gives_way: bool = True) -> list[Example]:
        """The training examples, with a trace where there is one, less the problems of every held-out set.

        A set that would have to be fetched for this alone counts only if it `is_scored`; an evaluation later
        leaves out what the run trained on. A stored run that began without `gives_way` avoids only its own
        held-out problems, and only where a split is generated.
        """
        avoided: set[str] = set()
        if isinstance(self.task, Mixture) and gives_way:
            known = [source for source in self._sources.values() if is_scored or source.knows_held_out]
            avoided = all_fingerprints(self.task, self._gather(known, lambda source: source.held_out))
        return self._gather(
            self.trained_sources,
            lambda source: _traced(source.task, source.training_problems(is_scored, gives_way, avoided)),
        )

    def _gather(self, sources: Collection[Source], load: Callable[[Source], list[Example]]) -> list[Example]:
        """Each source's examples in turn, which in a mixture carry its label."""
        if not isinstance(self.task, Mixture):
            return load(*sources)
        examples: list[Example] = []
        for label, source in self._sources.items():
            if source in sources:
                with self.task.naming(label):
                    examples += [replace(each, subset=label) for each in load(source)]
        return examples


def _traced(task: Task, examples: list[Example]) -> list[Example]:
    if (file := task.settings.traces) is None:
        return _solved(task, examples)
    traces = read_traces(file, task.name)
    require(
        task.settings.has_tools or all(isinstance(trace, str) for trace in traces.values()),
        f"{file} holds transcripts, which need task.tools or task.environment_factory",
    )
    examples = [_with_trace(task, example, traces.get(example.key)) for example in examples]
    require(
        any(example.has_trace for example in examples),
        f"{file}: none of its {len(traces)} traces belongs to one of the {len(examples)} training "
        "examples; write traces with the same task.train_data",
    )
    return examples


def _with_trace(task: Task, example: Example, trace: Trace | None) -> Example:
    if isinstance(trace, list):
        transcript, observation = parted_observation(trace)
        return replace(example, trace=None, transcript=transcript, observation=observation)
    text = task.as_trace(trace) if trace and task.is_brief else trace
    return replace(example, trace=text, transcript=None, observation="")


def _solved(task: Task, examples: list[Example]) -> list[Example]:
    solved, speak_at = [], time.monotonic() + _SILENT_SECONDS
    for example in examples:
        solved.append(example if example.has_trace else replace(example, trace=task.solve(example)))
        if time.monotonic() > speak_at:
            logger.warning("Solving problems for their traces: %d of %d so far", len(solved), len(examples))
            speak_at = time.monotonic() + 6 * _SILENT_SECONDS
    return solved


def _imported(path: str) -> Task:
    kind = import_object(path, "task.name")
    require(isinstance(kind, type) and issubclass(kind, Task), f"task.name: {path} is not a subclass of Task")
    require(hasattr(kind, "name"), f"task.name: {path} needs a class attribute `name`")
    try:
        return kind()
    except TypeError as error:
        raise InputError(f"task.name: cannot make a {path}: {error}") from error
