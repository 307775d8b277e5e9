"""Hashes of what a run read, by which a later command notices that it has changed."""

import functools
import hashlib
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from canvasanneal import recipes
from canvasanneal.errors import require
from canvasanneal.models.files import find_folder
from canvasanneal.saved.checkpoint import file_sha256
from canvasanneal.saved.run import SavedRun, task_parts
from canvasanneal.tasks.base import Example, Split
from canvasanneal.tasks.config import CUSTOM, SourceConfig, TaskConfig
from canvasanneal.tasks.loading import load_examples

Settings = TypeVar("Settings", TaskConfig, SourceConfig)

_MODEL_FILES = ("config.json", "model*.safetensors")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

logger = logging.getLogger(__name__)


def weights_sha256(path: str | Path | None, adapter: str | Path | None = None) -> str:
    """Of a model's and an adapter's configs and weight files, wherever they are kept."""
    digest = hashlib.sha256()
    for location, patterns in ((path, _MODEL_FILES), (adapter, _ADAPTER_FILES)):
        if location:
            folder = find_folder(location, patterns)
            for file in sorted(file for pattern in patterns for file in folder.glob(pattern)):
                digest.update(_file_digest(file.resolve(), file.stat().st_ctime_ns))
    return digest.hexdigest()


def examples_sha256(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(f"{example.key}{example.trace!r}".encode())
        if example.columns:
            digest.update(ascii(example.columns).encode())
    return digest.hexdigest()


def draws_held_out(config: TaskConfig) -> bool:
    """Whether any held-out problems are drawn from the training data."""
    return any(part.name == CUSTOM and part.eval_data is None for part in task_parts(config).values())


def check_base(run: SavedRun) -> None:
    """An adapter means nothing on other weights. A run that trains all weights has its own."""
    base, stored = run.settings["model"]["path"], run.record.base_sha256
    if stored and weights_sha256(base) != stored:
        finding = f"the base weights in {base} have changed since the run in {run.path} began"
        require(
            run.settings["finetune"] == "full",
            f"{finding}: put the earlier ones back, or give their new place in its config.yaml",
        )
        logger.warning("%s; the run has its own, which are used", finding)


def check_held_out(run: SavedRun, task: TaskConfig) -> None:
    """Where `task` asks for the run's own held-out problems, they must still be those."""
    own, asked = run.task(), _held_out_choice(task)
    # Whichever other sets are added or exchanged, problems drawn from the training data are still asked.
    if asked == _held_out_choice(own) or (task.name == own.name and draws_held_out(task)):
        sources = {label: _with_data_of(each, task.sources.get(label)) for label, each in own.sources.items()}
        own = replace(_with_data_of(own, task), sources=sources)
    elif asked not in map(_held_out_choice, task_parts(own).values()):
        return
    split, stored = _stored_hash(run)
    if stored is None:
        if draws_held_out(own):
            logger.warning("%s has no hash of its held-out problems: its data must be as it was", run.path)
        return
    if split == "train" and not draws_held_out(own):
        return
    require(
        examples_sha256(load_examples(own, split)) == stored,
        f"the data of {own.eval_data or own.train_data or own.name} has changed since the run in {run.path} "
        "began, so its held-out problems are others, and may have been trained on. Put it back, or give "
        "the problems to score in another file, as task.eval_data",
    )


def _with_data_of(own: Settings, given: Settings | None) -> Settings:
    """The training data may have moved, and either split may be rows from Python again."""
    if given is None:
        return own
    eval_data = given.eval_data if given.eval_data == own.eval_data else own.eval_data
    return replace(own, train_data=given.train_data, eval_data=eval_data)


def _held_out_choice(task: TaskConfig) -> dict[str, str]:
    return {
        name: value
        for name, value in recipes.flatten(recipes.as_stored(task))
        if name.endswith(("name", "eval_data", ".train_data")) and value
    }


def _stored_hash(run: SavedRun) -> tuple[Split, str | None]:
    """The first release hashed only what it used, which is all of a split unless some was left out."""
    if run.record.held_out_sha256 or run.settings["prompts"]["too_long"] == "drop":
        return "eval", run.record.held_out_sha256
    used = run.history().get("data_sha256", {})
    if run.settings["evaluate"]:
        return "eval", used.get("task.eval_data")
    return "train", None if run.settings["validation"]["every"] else used.get("task.train_data")


@functools.cache  # the rows of a table share one base model
def _file_digest(file: Path, changed_at: int) -> bytes:
    return bytes.fromhex(file_sha256(file))
