"""From settings to the examples that a run uses."""

import hashlib
import heapq
import logging
import time
from dataclasses import replace

from canvasanneal.errors import InputError, require
from canvasanneal.plugins import import_object
from canvasanneal.tasks import get_task
from canvasanneal.tasks.base import Example, Split, Task
from canvasanneal.tasks.builtin.custom import Custom
from canvasanneal.tasks.config import CUSTOM, TaskConfig
from canvasanneal.tasks.data.trace_file import read_traces
from canvasanneal.tasks.mixture import Mixture

GENERATED = "generated"
_MOST_SET_ASIDE = 256
_SILENT_SECONDS = 5.0

logger = logging.getLogger(__name__)


def build_task(config: TaskConfig) -> Task:
    """The task that the settings describe. Every command gets its task here."""
    if len(config.labels) > 1 or config.held_out:
        return Mixture(config, build_task)
    if config.name == CUSTOM:
        return Custom(config)
    task = _imported(config.name) if ":" in config.name else get_task(config.name)
    task.settings = config
    if config.instructions is not None:
        task.instructions = config.instructions
    return task


def load_examples(config: TaskConfig, split: Split) -> list[Example]:
    """A split's examples. Training examples carry a trace where there is one, and None otherwise."""
    task = build_task(config)
    if isinstance(task, Mixture):
        return task.examples(split, load_examples)
    if split == "eval":
        if _is_one_pool(config):
            return _divide(task, _load(task, config.train_data, "train"))[1][: config.eval_limit]
        return _load(task, config.eval_data, "eval")[: config.eval_limit]
    if config.traces is None:
        return _solved(task, training_problems(task, config))
    traces = read_traces(config.traces, task.name)
    if task.is_brief:
        traces = {key: task.as_trace(trace) for key, trace in traces.items()}
    examples = [
        replace(example, trace=traces.get(example.key)) for example in training_problems(task, config)
    ]
    require(
        any(example.trace for example in examples),
        f"{config.traces}: none of its {len(traces)} traces belongs to one of the {len(examples)} training "
        "examples; write traces with the same task.train_data",
    )
    return examples


def training_problems(task: Task, config: TaskConfig) -> list[Example]:
    """The training examples as the data has them, before stored or solved traces are attached."""
    require(
        len(config.labels) == 1,
        f"traces are written for one task at a time, not for {config.name}; "
        "give each source its own file as task.sources.LABEL.traces",
    )
    examples = _load(task, config.train_data, "train")
    if _is_one_pool(config):
        examples, held_out = _divide(task, examples)
        logger.warning("No task.eval_data: %d examples of task.train_data are held out", len(held_out))
    elif _is_generated(task, config.train_data, "train") or _is_generated(task, config.eval_data, "eval"):
        examples = _without_held_out(task, examples, config)
    return examples[: config.train_limit]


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


def _is_one_pool(config: TaskConfig) -> bool:
    return config.name == CUSTOM and config.eval_data is None


def _divide(task: Task, examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Training and held-out examples, by a hash of the prompt: no seed or row order moves one across."""
    hashes = [hashlib.blake2b(str(task.identity(example)).encode()).digest() for example in examples]
    distinct = set(hashes)
    require(
        len(distinct) > 1, f"{examples[0].source}: one prompt is too few to hold any out; give task.eval_data"
    )
    chosen = set(heapq.nsmallest(min(_MOST_SET_ASIDE, max(1, len(distinct) // 10)), distinct))
    parts: tuple[list[Example], list[Example]] = [], []
    for digest, example in zip(hashes, examples, strict=True):
        parts[digest in chosen].append(example)
    return parts


def _is_generated(task: Task, data: str | None, split: Split) -> bool:
    has_generator = type(task).generate is not Task.generate
    return has_generator and (data == GENERATED or (data is None and split not in task.hub))


def _load(task: Task, data: str | None, split: Split) -> list[Example]:
    if data is None:
        return task.load(split)
    return task.generate(split) if data == GENERATED else task.read(data, split)


def _without_held_out(task: Task, examples: list[Example], config: TaskConfig) -> list[Example]:
    """The training side gives way, so that every model is tested on the same problems."""
    held_out = {task.identity(example) for example in _load(task, config.eval_data, "eval")}
    kept = [example for example in examples if task.identity(example) not in held_out]
    require(kept, "every training example is also held out; give task.train_data other problems")
    if len(kept) < len(examples):
        logger.warning("Training examples left out for being held out too: %d", len(examples) - len(kept))
    return kept
