"""Reading a run's folder, which a job may still be writing: its settings, record, logs and weights."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from canvasanneal.errors import InputError, require
from canvasanneal.models.config import ModelConfig
from canvasanneal.runs import upgrade
from canvasanneal.runs.checkpoint import INDEX, STAGES, Checkpoint, Checkpoints, checkpoint_name, oldest_first
from canvasanneal.settings.commands import COMMANDS
from canvasanneal.settings.files import read_settings
from canvasanneal.settings.paths import as_seen_from
from canvasanneal.storage import json_object, read_bytes
from canvasanneal.tasks.config import TaskConfig

SETTINGS, RECORD, SUMMARY, TRAINED_ON = "config.yaml", "run.json", "summary.json", "trained_on.json"
BEST, VALIDATION, EXPORTS = "best", "validation.json", "exports"
LOGS = ("metrics.jsonl", "warmup.jsonl", "samples.jsonl")
WEIGHT_FOLDERS = ("adapter", "model", BEST, EXPORTS)
REPLACED = (SETTINGS, RECORD, SUMMARY, TRAINED_ON, "checkpoints", "adapter", "model", BEST, *LOGS)
"""The names in its folder that a run may write over."""


@dataclass(frozen=True)
class RunRecord:
    """What settings alone do not say. A run of the first release has none of it."""

    started_in: str | None = None
    """The folder from which the settings' relative paths start."""
    base_sha256: str | None = None
    adapter_sha256: str | None = None
    """The hash of the adapter that the run started from."""
    held_out_sha256: str | None = None
    code_sha256: dict[str, str] = field(default_factory=dict)
    """The hash of each file of the user's that holds a task, a reward, an objective or a guidance."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each hub id among the starting weights."""
    gives_way: bool = True
    """Whether the run left every held-out problem out of its training."""
    writes_model: bool = False
    """Whether a model/ in the folder is the run's own."""
    uninstructed: list[str] = field(default_factory=list)
    """The sources whose data gave whole replies, and whose prompts therefore asked for no layout."""
    ends: list[dict[str, Any]] = field(default_factory=list)
    """The `step` and any held-out result of each earlier end of an extended run."""

    def pinned(self, path: str | None) -> str | None:
        """A hub id at the run's commit, and any other path as it is."""
        return f"{path.partition('@')[0]}@{self.revisions[path]}" if path and path in self.revisions else path

    def dump(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


class Weights(NamedTuple):
    """The weights of one step."""

    stage: str
    step: int
    source: Path | Checkpoint
    """A folder that loads as a model or an adapter, or else a checkpoint."""

    @property
    def name(self) -> str:
        return checkpoint_name(self.stage, self.step)


def is_run(folder: str | Path) -> bool:
    """Whether a run has stored its settings there. Names alone do not show it: users have such files too."""
    path = Path(folder).expanduser()
    if not (path / SETTINGS).is_file():
        return False
    if has_record(path) or any(path.glob(f"checkpoints/*/{INDEX}")):
        return True
    # The first release kept no record, and before its first checkpoint had only its logs.
    has_log = (path / "metrics.jsonl").exists() or (path / "warmup.jsonl").exists()
    return has_log and (path / SETTINGS).read_bytes().startswith(b"version: 1\noutput: ")


def has_record(folder: Path) -> bool:
    return (folder / RECORD).is_file() and b'"started_in"' in (folder / RECORD).read_bytes()


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings of a run or an evaluation, with paths as they were given."""
    return upgrade.settings(_as_written(folder))


def _as_written(folder: Path) -> dict[str, Any]:
    settings = read_settings(folder / SETTINGS)
    upgrade.check_version(settings, folder / SETTINGS)
    return settings


@dataclass(frozen=True)
class SavedRun:
    path: Path
    settings: dict[str, Any]
    """The stored settings, with paths that lead to the run's files from the current folder."""
    record: RunRecord

    @classmethod
    def open(cls, run: str | Path) -> Self:
        path = Path(run).expanduser()
        settings = _as_written(path) if (path / SETTINGS).is_file() else {}
        require("optimizer" in settings, f"run {run} is not the folder of a train or sft run")
        stored = upgrade.run_record(
            read_object(path / RECORD) if (path / RECORD).exists() else {}, settings, path
        )
        record = RunRecord(**{name: stored[name] for name in asdict(RunRecord()) if name in stored})
        # A relative output shows where the run was started, even if all has been moved since.
        whole, output = (
            Path(os.path.normpath(path.absolute())).parts,
            Path(settings.get("output") or "/").parts,
        )
        homes = [Path(*whole[: -len(output)])] if output and whole[1:][-len(output) :] == output else []
        homes += [Path(record.started_in)] if record.started_in else []
        config_type = cls(path, settings, record).config_type
        return cls(path, upgrade.settings(as_seen_from(config_type, settings, homes)), record)

    @property
    def command(self) -> str:
        return "sft" if "epochs" in self.settings else "train"

    @property
    def config_type(self) -> type:
        return COMMANDS[self.command].config_type

    def task(self) -> TaskConfig:
        from pydantic import TypeAdapter

        return TypeAdapter(TaskConfig).validate_python(self.settings["task"])

    @property
    def base(self) -> str | None:
        """The model that the run started from, as it was then."""
        return self.record.pinned(self.settings["model"]["path"])

    @property
    def starting_adapter(self) -> str | None:
        return self.record.pinned(self.settings["model"]["adapter"])

    def summary(self) -> dict[str, Any] | None:
        """The summary, which is written last, so that only a finished run has one."""
        if not (path := self.path / SUMMARY).exists():
            return None
        summary = read_object(path, "result", "steps", "data_sha256", advice="; --resume writes it again")
        upgrade.check_version(summary, path)
        return summary

    def history(self) -> dict[str, Any]:
        """What the run had found by its end, or else by its newest intact checkpoint."""
        records = Checkpoints(self.path / "checkpoints").records()
        return self.summary() or next((record["history"] for record in records), {})

    def weights(self, choice: str | int | None) -> Weights:
        """The result, or those that `--checkpoint` names."""
        if choice == BEST:
            if best := self._best():
                return best
            state = "has none now" if self.settings["validation"]["every"] else "had no --validation.every"
            raise InputError(f"--checkpoint best: the run in {self.path} {state}")
        if choice in (None, "last") and (result := self._result()):
            return result
        if choice is None:
            state = "has lost its result" if self.summary() else "is not finished"
            raise InputError(f"the run in {self.path} {state}: add --checkpoint last, or go on with --resume")
        checkpoints = oldest_first(self.path / "checkpoints")
        if choice == "last":
            require(checkpoints, f"the run in {self.path} has not saved a checkpoint yet")
            choice = checkpoints[-1].name
        if not (named := re.fullmatch(rf"(?:({'|'.join(STAGES)})-)?(\d+)", str(choice))):
            raise InputError(f"checkpoint is {choice!r}: give a step, best or last")
        stage, step, kept = named[1] or "step", int(named[2]), self._kept(checkpoints)
        if (folder := kept.get(checkpoint_name(stage, step))) is None:
            steps = ", ".join(re.sub(r"^step-0*|(?<=-)0+", "", name) for name in sorted(kept))
            raise InputError(
                f"the run in {self.path} has no checkpoint {choice}: it keeps {steps or 'none yet'}. "
                "checkpoint_every and keep_checkpoints choose which"
            )
        return Weights(stage, step, Checkpoint.open(folder) if folder in checkpoints else folder)

    def model(self, folder: Path, model: ModelConfig) -> ModelConfig:
        """`model`, with the weights in one of this run's folders."""
        base = self.settings["model"]
        if (folder / "adapter_config.json").exists():
            block_size = model.block_size or base.get("block_size")
            return replace(model, path=self.base, adapter=str(folder), block_size=block_size)
        return replace(model, path=str(folder), adapter=None)

    def _kept(self, checkpoints: list[Path]) -> dict[str, Path]:
        """A folder for each step. Of several, the one that the run itself would go on from."""
        exports = sorted(
            (path for stage in STAGES for path in self.path.glob(f"{EXPORTS}/{stage}-*-*")),
            key=os.path.getmtime,
        )
        kept = {path.name.rpartition("-")[0]: path for path in exports}
        if best := self._best():
            kept[best.name] = self.path / BEST
        kept |= {path.name: path for path in checkpoints}
        if (result := self._result()) and isinstance(result.source, Path):
            kept[result.name] = result.source
        return kept

    def _result(self) -> Weights | None:
        summary = self.summary()
        if summary is None or not (folder := self.path / summary["result"]).is_dir():
            return None
        return Weights("step", summary["steps"], folder)

    def _best(self) -> Weights | None:
        folder = self.path / BEST
        if not folder.is_dir():
            return None
        mark = folder / VALIDATION
        best = read_object(mark, "step") if mark.exists() else upgrade.best_score(self.history())
        return Weights("step", best["step"], folder) if best else None


def read_object(path: Path, *needed: str, advice: str = "") -> dict[str, Any]:
    value = json_object(read_bytes(path), path, advice)
    require(set(needed) <= set(value), f"{path} is not a run's own{advice}")
    return value


def log_lines(path: Path) -> list[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers. A log that is not there yet has none."""
    content = read_bytes(path) if path.exists() else b""
    return [(number, line) for number, line in enumerate(content.splitlines(True), start=1) if line.strip()]


def log_records(path: Path, numbered: list[tuple[int, bytes]]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in numbered:
        try:
            yield number, json_object(line, f"{path}:{number}")
        except InputError:
            if line.endswith((b"\n", b"\r")):  # else it is the last line, and still being written
                raise
