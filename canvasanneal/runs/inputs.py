"""Hashes of what a run read, by which a later command notices that it has changed."""

import functools
import hashlib
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from canvasanneal.errors import require
from canvasanneal.models import peft_format
from canvasanneal.models.files import Settings, find_folder, find_weights, weight_files
from canvasanneal.plugins import is_own, source_file
from canvasanneal.runs import upgrade
from canvasanneal.runs.checkpoint import file_sha256
from canvasanneal.runs.folder import RECORD, SavedRun
from canvasanneal.settings.files import as_stored
from canvasanneal.settings.nested import flatten
from canvasanneal.settings.traits import CODE, FREE, having, without
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.config import CUSTOM, DataConfig, TaskConfig
from canvasanneal.tasks.loading import load_examples, task_parts

Data = TypeVar("Data", bound=DataConfig)

_ADAPTER_FILES = (peft_format.CONFIG, peft_format.WEIGHTS)

logger = logging.getLogger(__name__)


def weights_sha256(path: str | Path | None, adapter: str | Path | None = None) -> str:
    """The hash of a model's and an adapter's configs and weight files, wherever they are kept."""
    files = []
    if path:
        folder = find_weights(path)
        files += sorted(folder / name for name in ("config.json", *weight_files(folder)))
    if adapter:
        files += [find_folder(adapter, _ADAPTER_FILES) / name for name in _ADAPTER_FILES]
    return _files_sha256(files)


def code_sha256(config: Any) -> dict[str, str]:
    """The hash of each file from which the settings take a task, reward, tool or method, by its name."""
    deciding = without(type(config), as_stored(config), FREE)
    named = [
        each
        for name, value in having(type(config), deciding, CODE).items()
        for each in (value if isinstance(value, list) else [value])
        if each and (is_own(each) or name.endswith(("rewards", "tools", "environment_factory")))
    ]
    digests: dict[str, str] = {}
    for file in dict.fromkeys(filter(None, map(source_file, named))):
        digests[file.name] = digests.get(file.name, "") + file_sha256(file)  # folders may share a name
    return digests


def examples_sha256(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(f"{example.key}{example.transcript or example.trace!r}{example.observation}".encode())
        if example.columns:
            digest.update(ascii(example.columns).encode())
    return digest.hexdigest()


def draws_held_out(config: TaskConfig) -> bool:
    """Whether any held-out problems are drawn from the training data."""
    return any(part.name == CUSTOM and part.eval_data is None for part in task_parts(config).values())


def check_base(run: SavedRun) -> None:
    """An adapter means nothing on other weights. A run that trains all weights has its own."""
    base, stored = run.base, run.record.base_sha256
    if base and stored and stored != weights_sha256(base) and stored != _sha256_by_name(base):
        finding = f"the base weights in {base} have changed since the run in {run.path} began"
        require(
            run.settings["finetune"] == "full",
            f"{finding}: put the earlier ones back, or give their new place in its config.yaml",
        )
        logger.warning("%s; the run has its own, which are used", finding)


def check_adapter(run: SavedRun) -> None:
    """A checkpoint has the shape and scale of the adapter that its run started from."""
    if not (adapter := run.starting_adapter):
        return
    if run.record.adapter_sha256:
        is_same = weights_sha256(None, adapter) == run.record.adapter_sha256
    else:
        config = Settings.read(find_folder(adapter, _ADAPTER_FILES) / peft_format.CONFIG)
        lora = run.settings["lora"]
        has_its_scale = peft_format.rank_and_alpha(config) == (lora["rank"], lora["alpha"])
        is_same = has_its_scale or not upgrade.states_true_lora(run.record.base_sha256)
    require(
        is_same,
        f"the adapter in {adapter} has changed since the run in {run.path} began: put the earlier one back, "
        "or give its new place in the run's config.yaml. A run that was made longer keeps it in exports/",
    )


def check_code(run: SavedRun, config: Any) -> None:
    now = code_sha256(config)
    for name, digest in run.record.code_sha256.items():
        require(
            now.get(name, digest) == digest,
            f"{run.path} cannot be resumed: {name} has changed since it began. Put it back, or start a new "
            f"run with --run and --checkpoint last. If the change leaves the results as they were, delete "
            f"its entry from {run.path / RECORD}",
        )


def check_held_out(run: SavedRun, task: TaskConfig) -> None:
    """Refuse a `task` that asks for the run's own held-out problems, if those have changed."""
    if task.name in task.sources:
        task = task_parts(task)[task.name]
    own, asked = run.task(), _held_out_choice(task)
    # Whichever other sets are added or exchanged, problems drawn from the training data are still asked.
    if asked == _held_out_choice(own) or (task.name == own.name and draws_held_out(task)):
        sources = {label: _with_data_of(each, task.sources.get(label)) for label, each in own.sources.items()}
        own = replace(_with_data_of(own, task), sources=sources)
    elif asked not in map(_held_out_choice, task_parts(own).values()):
        return
    recorded = run.record.held_out_sha256
    split, stored = ("eval", recorded) if recorded else upgrade.data_hash(run.settings, run.history)
    if stored is None:
        if draws_held_out(own):
            logger.warning("%s has no hash of its held-out problems: its data must be as it was", run.path)
        return
    if split == "train" and not draws_held_out(own):
        return
    require(
        examples_sha256(load_examples(own, "train" if split == "train" else "eval", gives_way=False))
        == stored,
        f"the data of {own.eval_data or own.train_data or own.name} has changed since the run in {run.path} "
        "began, so its held-out problems are others, and may have been trained on. Put it back, or give "
        "the problems to score in another file, as task.eval_data",
    )


def _with_data_of(own: Data, given: Data | None) -> Data:
    """The training data may have moved, and either split may be rows from Python again."""
    if given is None:
        return own
    eval_data = given.eval_data if given.eval_data == own.eval_data else own.eval_data
    return replace(own, train_data=given.train_data, eval_data=eval_data)


def _held_out_choice(task: TaskConfig) -> dict[str, str]:
    return {
        name: value
        for name, value in flatten(as_stored(task)).items()
        if name.endswith(("name", "eval_data", ".train_data")) and value
    }


def _sha256_by_name(path: str) -> str:
    folder = find_folder(path, upgrade.HASHED_BY_NAME)
    return _files_sha256(sorted(file for pattern in upgrade.HASHED_BY_NAME for file in folder.glob(pattern)))


def _files_sha256(files: Iterable[Path]) -> str:
    """The hash of the files that exist. One that is missing is for the loader to name."""
    digests = (_file_digest(file.resolve(), file.stat().st_ctime_ns) for file in files if file.exists())
    return hashlib.sha256(b"".join(digests)).hexdigest()


@functools.cache  # the rows of a table share one base model
def _file_digest(file: Path, changed_at: int) -> bytes:
    return bytes.fromhex(file_sha256(file))
