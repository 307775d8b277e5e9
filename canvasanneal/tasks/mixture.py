"""Several tasks as one: the sources that a run trains on, and its further held-out sets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from canvasanneal.errors import InputError, require
from canvasanneal.tasks import task_names
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import CUSTOM, CUSTOM_ONLY, SourceConfig, TaskConfig, is_gym

_NEVER_INHERITED = ("train_data", "eval_data", "traces")
_OF_THE_TRAINED_TASK = (
    "instructions",
    "options",
    "rewards",
    "reward_weights",
    "tools",
    "environment_factory",
)


class Mixture(Task):
    """A task for each label. For an example's prompt, solution or gold answer, ask `of(example)`."""

    def __init__(self, settings: TaskConfig, build: Callable[[TaskConfig], Task]) -> None:
        self.settings = settings
        self.tasks: dict[str, Task] = {}
        for label in (*settings.labels, *settings.held_out):
            with self.naming(label):
                self.tasks[label] = build(self._settings_of(label))
        self.name = "+".join(settings.labels)  # type: ignore[misc]
        self.words = tuple(dict.fromkeys(word for task in self._trained() for word in task.words))
        for name in CUSTOM_ONLY if all(task.name != CUSTOM for task in self.tasks.values()) else ():
            require(
                getattr(settings, name) == getattr(TaskConfig, name),
                f"task.{name} applies only to a custom source, and {settings.name} has none",
            )

    def of(self, example: Example) -> Task:
        """The task of the example's label. A prompt that was typed belongs to the first source."""
        return self.tasks[example.subset or self.settings.labels[0]]

    def category(self, example: Example) -> str:
        return example.subset

    def is_further(self, example: Example) -> bool:
        return example.subset in self.settings.held_out

    def reward(self, text: str, example: Example) -> dict[str, float]:
        return self.of(example).reward(self.of(example).in_full(text), example)

    def is_correct(self, text: str, example: Example) -> bool:
        return self.of(example).is_correct(self.of(example).in_full(text), example)

    def export(self, folder: Path, examples: Sequence[Example], texts: Sequence[str]) -> None:
        for label, task in self.tasks.items():
            if rows := [row for row, example in enumerate(examples) if example.subset == label]:
                task.export(folder / label, [examples[row] for row in rows], [texts[row] for row in rows])

    def _trained(self) -> list[Task]:
        return [self.tasks[label] for label in self.settings.labels]

    def _settings_of(self, label: str) -> TaskConfig:
        settings, is_further = self.settings, label in self.settings.held_out
        if settings.labels == [label] and not settings.is_mixed:
            return replace(settings, held_out={})
        own = (settings.sources | settings.held_out).get(label, SourceConfig()).given()
        own.pop("weight", None)
        name = own.pop("name", None) or self._task_of(label, own)
        dropped = [*_NEVER_INHERITED, *(CUSTOM_ONLY if name != CUSTOM else ())]
        if is_further and all(task.settings.name != name for task in self._trained()):
            dropped += _OF_THE_TRAINED_TASK
        if "rewards" in own:
            dropped.append("reward_weights")
        require(name != CUSTOM or not is_further or "eval_data" in own, "give its file as eval_data")
        blank = {setting: getattr(TaskConfig(), setting) for setting in dropped}
        return replace(settings, name=name, sources={}, held_out={}, **blank | own)

    def _task_of(self, label: str, own: dict[str, Any]) -> str:
        has_files = "train_data" in own or "eval_data" in own  # then gym_logs is only a label
        if label in task_names() or (is_gym(label) and not has_files):
            return label
        require(own, f"it has no settings, and is not one of {', '.join(task_names())}")
        if label not in self.settings.held_out:
            return CUSTOM
        trained = {task.settings.name for task in self._trained()}
        require(len(trained) == 1, "the run trains on several tasks; say which this is, as name")
        return trained.pop()

    @contextmanager
    def naming(self, label: str) -> Iterator[None]:
        """Make an error name the section in which its setting belongs."""
        try:
            yield
        except InputError as error:
            if self.settings.labels == [label] and not self.settings.is_mixed:
                raise
            section = "held_out" if label in self.settings.held_out else "sources"
            raise InputError(f"task.{section}.{label}: {error}") from error
