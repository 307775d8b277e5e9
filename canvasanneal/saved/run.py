"""A training run's folder: its settings, what it began from, and the weights that it holds."""

import json
import os
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from canvasanneal import recipes
from canvasanneal.errors import InputError, require
from canvasanneal.models.config import ModelConfig
from canvasanneal.recipes.paths import as_seen_from
from canvasanneal.saved.checkpoint import INDEX, STAGES, Checkpoint, Damaged, checkpoint_name, oldest_first
from canvasanneal.storage import read_text
from canvasanneal.tasks.config import TaskConfig

SETTINGS, RECORD, SUMMARY = "config.yaml", "run.json", "summary.json"
BEST, VALIDATION, EXPORTS = "best", "validation.json", "exports"
_CANVAS = ("length", "steps", "block_length", "tokens_per_step", "remasking")
_ARITHMETIC = ("dtype", "block_size", "quantize")


@dataclass(frozen=True)
class RunRecord:
    """What settings alone do not say. A run of the first release has none of it."""

    started_in: str | None = None
    """The folder from which the settings' relative paths start."""
    base_sha256: str | None = None
    held_out_sha256: str | None = None
    ends: list[dict[str, Any]] = field(default_factory=list)
    """Of an extended run: the `step` and any held-out result of each earlier end."""

    def dump(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


class Weights(NamedTuple):
    """Those of one step."""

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


@dataclass(frozen=True)
class SavedRun:
    path: Path
    settings: dict[str, Any]
    """With paths that lead to the run's files from the current folder."""
    record: RunRecord

    @classmethod
    def open(cls, run: str | Path) -> Self:
        path = Path(run).expanduser()
        settings = recipes.read(path / SETTINGS) if (path / SETTINGS).is_file() else {}
        require("optimizer" in settings, f"run {run} is not the folder of a train or sft run")
        stored = _read_object(path / RECORD) if (path / RECORD).exists() else {}
        record = RunRecord(**{name: stored[name] for name in asdict(RunRecord()) if name in stored})
        # A relative output shows where the run was started, even if all has been moved since.
        whole, output = (
            Path(os.path.normpath(path.absolute())).parts,
            Path(settings.get("output") or "/").parts,
        )
        homes = [Path(*whole[: -len(output)])] if output and whole[1:][-len(output) :] == output else []
        homes += [Path(record.started_in)] if record.started_in else []
        return cls(path, as_seen_from(settings, homes), record)

    @property
    def command(self) -> str:
        return "sft" if "epochs" in self.settings else "train"

    def task(self) -> TaskConfig:
        from pydantic import TypeAdapter

        return TypeAdapter(TaskConfig).validate_python(self.settings["task"])

    def summary(self) -> dict[str, Any] | None:
        """Written last, so only a finished run has one."""
        if not (self.path / SUMMARY).exists():
            return None
        return _read_object(
            self.path / SUMMARY, "result", "steps", "data_sha256", advice="; --resume writes it again"
        )

    def history(self) -> dict[str, Any]:
        """What the run had found by its end, or else by its newest checkpoint."""
        newest = oldest_first(self.path / "checkpoints")[-1:]
        return self.summary() or (self._open(newest[0]).record["history"] if newest else {})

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
        return Weights(stage, step, self._open(folder) if folder in checkpoints else folder)

    def model(self, folder: Path, model: ModelConfig) -> ModelConfig:
        """`model`, with the weights in one of this run's folders."""
        base = self.settings["model"]
        if (folder / "adapter_config.json").exists():
            block_size = model.block_size or base.get("block_size")
            return replace(model, path=base["path"], adapter=str(folder), block_size=block_size)
        return replace(model, path=str(folder), adapter=None)

    def _kept(self, checkpoints: list[Path]) -> dict[str, Path]:
        """A folder for each step. Of several, the one that the run itself would go on from."""
        exports = sorted(self.path.glob(f"{EXPORTS}/[!.]*-*-*"), key=os.path.getmtime)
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
        is_marked = (folder / VALIDATION).exists()  # the first release kept the step in the history alone
        best = (
            _read_object(folder / VALIDATION, "step") if is_marked else self.history().get("best_validation")
        )
        return Weights("step", best["step"], folder) if best else None

    def _open(self, folder: Path) -> Checkpoint:
        try:
            return Checkpoint.open(folder)
        except Damaged as error:
            raise InputError(f"{error}: choose another step as --checkpoint") from error


def trained_on(run: str | Path, task: str | None = None) -> dict[str, Any]:
    """The settings under which a run measured its accuracy. `task` may pick a source, or another task."""
    saved = SavedRun.open(run)
    settings, own = saved.settings, saved.settings["task"]
    if task not in (None, own["name"]):
        labels = [*own["name"].split("+"), *own.get("held_out", ())]
        part = task_parts(saved.task()).get(task) if task in labels else None
        own = recipes.as_stored(part) if part and part.name == task else {}

    def section(name: str, keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: value for key, value in settings.get(name, {}).items() if key in keys}

    return {
        "task": own,
        "prompts": settings.get("prompts", {}),
        "sampling": section("sampling", _CANVAS),
        "model": section("model", _ARITHMETIC),
    }


def trained_model(
    run: str | Path | None, model: ModelConfig, checkpoint: str | int | None = None
) -> ModelConfig:
    """`model`, with a run's result or checkpoint as its weights, or as it is if there is no run."""
    if run is None:
        require(checkpoint is None, "--checkpoint needs the run's folder as --run")
        return model
    from canvasanneal.saved.export import loadable  # it needs torch, which --help does not wait for

    saved = SavedRun.open(run)
    return saved.model(loadable(saved, saved.weights(checkpoint)), model)


def task_parts(config: TaskConfig) -> dict[str, TaskConfig]:
    """The whole settings of each source and further held-out set, by label."""
    from canvasanneal.tasks.loading import build_task

    task = build_task(config)
    return {label: each.settings for label, each in getattr(task, "tasks", {config.name: task}).items()}


def _read_object(path: Path, *needed: str, advice: str = "") -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}){advice}") from None
    require(isinstance(value, dict) and set(needed) <= set(value), f"{path} is not a run's own{advice}")
    return value
