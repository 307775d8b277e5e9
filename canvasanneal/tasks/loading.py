"""From settings to the examples that a run uses."""

import logging
import time
from collections.abc import Set
from dataclasses import replace

from canvasanneal.errors import InputError, require
from canvasanneal.plugins import import_object
from canvasanneal.tasks import get_task
from canvasanneal.tasks.base import Example, Split, Task
from canvasanneal.tasks.builtin.custom import Custom
from canvasanneal.tasks.config import CUSTOM, TaskConfig
from canvasanneal.tasks.data.data_sets import held_out_split
from canvasanneal.tasks.data.trace_file import read_traces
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
    if config.instructions is not None:
        task.instructions = config.instructions
    return task


def task_parts(config: TaskConfig) -> dict[str, TaskConfig]:
    """The whole settings of each source and further held-out set, by label."""
    task = build_task(config)
    return {label: each.settings for label, each in getattr(task, "tasks", {config.name: task}).items()}


def load_examples(
    config: TaskConfig, split: Split, is_scored: bool = False, gives_way: bool = True
) -> list[Example]:
    """A split's examples. Training examples carry a trace where there is one, and None otherwise.

    Training gives way to every held-out set. One that would have to be fetched for this alone counts only if
    it `is_scored`; an evaluation later leaves out what the run trained on. A stored run that began without
    `gives_way` avoids only its own held-out problems, and only where a split is generated.
    """
    task = build_task(config)
    if not isinstance(task, Mixture):
        return (
            _scored(task) if split == "eval" else _traced(task, training_problems(task, is_scored, gives_way))
        )
    if split == "eval":
        return task.examples(task.tasks, _scored)
    is_known = {label: _knows_held_out(each, is_scored) for label, each in task.tasks.items()}
    sets = [label for label in task.tasks if is_known[label] and gives_way]
    held_out = all_fingerprints(task, task.examples(sets, _held_out))
    return task.examples(
        config.labels, lambda each: _traced(each, training_problems(each, False, gives_way, held_out))
    )


def training_problems(
    task: Task, is_scored: bool = False, gives_way: bool = True, held_out: Set[str] = frozenset()
) -> list[Example]:
    """The training examples without traces attached, less the task's held-out problems and `held_out`."""
    config = task.settings
    require(
        not config.is_mixed,
        f"traces are written for one task at a time, not for {config.name}; "
        "give each source its own file as task.sources.LABEL.traces",
    )
    if isinstance(task, Mixture):  # of one task and further held-out sets
        task = task.tasks[config.labels[0]]
    examples, avoided = _load(task, config.train_data, "train"), set(held_out)
    if _is_one_pool(config):
        examples, aside = divide(task, examples)
        logger.warning("No task.eval_data: %d examples of task.train_data are held out", len(aside))
    elif _knows_held_out(task, is_scored) if gives_way else _has_generated_split(task):
        avoided |= all_fingerprints(task, _held_out(task))
    kept = without(task, examples, avoided)
    require(kept, "every training example is also held out; give task.train_data other problems")
    if len(kept) < len(examples):
        logger.warning("Training examples left out for being held out too: %d", len(examples) - len(kept))
    return kept[: config.train_limit]


def _traced(task: Task, examples: list[Example]) -> list[Example]:
    if (file := task.settings.traces) is None:
        return _solved(task, examples)
    traces = read_traces(file, task.name)
    if task.is_brief:
        traces = {key: task.as_trace(trace) for key, trace in traces.items()}
    examples = [replace(example, trace=traces.get(example.key)) for example in examples]
    require(
        any(example.trace for example in examples),
        f"{file}: none of its {len(traces)} traces belongs to one of the {len(examples)} training "
        "examples; write traces with the same task.train_data",
    )
    return examples


def _solved(task: Task, examples: list[Example]) -> list[Example]:
    solved, speak_at = [], time.monotonic() + _SILENT_SECONDS
    for example in examples:
        solved.append(example if example.trace else replace(example, trace=task.solve(example)))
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


def _scored(task: Task) -> list[Example]:
    examples, limit = _held_out(task), task.settings.eval_limit
    if _is_one_pool(task.settings):
        examples = to_score(task, examples, max(MOST_SCORED, limit or 0))
    return examples[:limit]


def _held_out(task: Task) -> list[Example]:
    if _is_one_pool(task.settings):
        return divide(task, _load(task, task.settings.train_data, "train"))[1]
    return _load(task, _eval_data(task.settings), "eval")


def _knows_held_out(task: Task, is_scored: bool) -> bool:
    config = task.settings
    is_default = config.train_data is None and "eval" in task.hub
    return bool(
        is_scored or is_default or _has_generated_split(task) or _eval_data(config) or _is_one_pool(config)
    )


def _has_generated_split(task: Task) -> bool:
    config = task.settings
    return _is_generated(task, config.train_data, "train") or _is_generated(task, config.eval_data, "eval")


def _eval_data(config: TaskConfig) -> str | None:
    reads_its_own_way = ":" in config.name  # a class of the user's may take any kind of folder
    if config.eval_data or not config.train_data or config.split_version == 1 or reads_its_own_way:
        return config.eval_data
    return held_out_split(config.train_data)


def _is_one_pool(config: TaskConfig) -> bool:
    return config.name == CUSTOM and _eval_data(config) is None


def _is_generated(task: Task, data: str | None, split: Split) -> bool:
    has_generator = type(task).generate is not Task.generate
    return has_generator and (data == GENERATED or (data is None and split not in task.hub))


def _load(task: Task, data: str | None, split: Split) -> list[Example]:
    if data is None:
        return task.load(split)
    return task.generate(split) if data == GENERATED else task.read(data, split)
