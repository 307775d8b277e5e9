"""Any weights of a run as a folder that loads like a published model or adapter."""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from canvasanneal.errors import require
from canvasanneal.models.config import LoraConfig, ModelConfig, SmallModelConfig
from canvasanneal.models.joints import StoredTensors, stored_views
from canvasanneal.models.loading import load_configured
from canvasanneal.models.lora import init_adapter
from canvasanneal.models.peft_format import write_adapter
from canvasanneal.models.policy import Origin, Policy
from canvasanneal.models.saving import write_model
from canvasanneal.models.small import build_small_model
from canvasanneal.runs.checkpoint import Checkpoint, Damaged, json_sha256
from canvasanneal.runs.config import ExportConfig
from canvasanneal.runs.folder import EXPORTS, REPLACED, VALIDATION, SavedRun, Weights
from canvasanneal.runs.inputs import check_adapter, check_base, weights_sha256
from canvasanneal.storage import replacing, reporting_disk_errors
from canvasanneal.tasks.loading import build_task

_WEIGHTS = "weights/"
_ELSEWHERE = "The run is intact: make room, or write these weights elsewhere with `canvasanneal export`"


def export(config: ExportConfig) -> dict[str, Any]:
    """Returns the folder, the step, and whether it holds an adapter or a model."""
    assert config.run and config.output
    run, target = SavedRun.open(config.run), Path(config.output).absolute()
    weights = run.weights(config.checkpoint)
    require(
        not target.exists() or (target.is_dir() and not any(target.iterdir())),
        f"--output {config.output} already exists: name a new folder",
    )
    require(
        not any(target.resolve().is_relative_to((run.path / name).resolve()) for name in REPLACED),
        f"--output {config.output} is a name that the run in {run.path} writes over: name another folder",
    )
    write(run, weights, target, config.merge)
    result = "adapter" if _holds_adapter(target) else "model"
    return {"path": config.output, "step": weights.step, "result": result}


def trained_model(
    run: str | Path | None, model: ModelConfig, checkpoint: str | int | None = None
) -> ModelConfig:
    """`model`, with a run's result or checkpoint as its weights, or as it is if there is no run."""
    if run is None:
        return model
    saved = SavedRun.open(run)
    return saved.model(loadable(saved, saved.weights(checkpoint)), model)


def loadable(run: SavedRun, weights: Weights) -> Path:
    """The run's own folder of these weights, or else their export."""
    folder = weights.source if isinstance(weights.source, Path) else kept_export(run, weights)
    if _holds_adapter(folder):
        check_base(run)
    return folder


def kept_export(run: SavedRun, weights: Weights, merge: bool = False) -> Path:
    """A folder in the run's exports/. It is named by its content, and the run never changes or prunes it."""
    source, exports = weights.source, run.path / EXPORTS
    if isinstance(source, Path) and source.parent == exports and not merge:
        return source
    target = exports / f"{'merged-' * merge}{weights.name}-{_digest(run, weights)[:8]}"
    if not target.exists():
        with reporting_disk_errors(target, _ELSEWHERE):
            exports.mkdir(exist_ok=True)
            lock = FileLock(exports / ".lock").acquire()  # other ranks and commands wait for the first
        with lock:
            if not target.exists():
                print(f"Exporting {weights.name} to {target}", file=sys.stderr, flush=True)
                write(run, weights, target, merge)
    return target


def write(run: SavedRun, weights: Weights, target: Path, merge: bool = False) -> None:
    """Write the weights in the form of the run's result, unless `merge` asks for a whole model."""
    source = weights.source
    with replacing(target, _ELSEWHERE) as draft:
        if isinstance(source, Checkpoint):
            _from_checkpoint(run, source, draft, merge)
        elif merge and _holds_adapter(source):
            check_base(run)
            model, masters = run.settings["model"], _base(run, "cpu", str(source), torch.float32)
            write_model(masters, draft, dtype=getattr(torch, model["dtype"]))
        else:
            shutil.copytree(source, draft, ignore=shutil.ignore_patterns(VALIDATION))


def is_adapter(finetune: str, origin: Origin) -> bool:
    """Whether the result is an adapter. A model built on the spot has no base that one could name."""
    return finetune == "lora" and origin.path is not None


def _digest(run: SavedRun, weights: Weights) -> str:
    """A hash of the weights: their checkpoint's while there is one, so that a step is exported once."""
    if isinstance(weights.source, Checkpoint):
        return json_sha256(weights.source.sha256)
    try:
        return json_sha256(Checkpoint.open(run.path / "checkpoints" / weights.name).sha256)
    except Damaged:
        return weights_sha256(weights.source, weights.source)


def _from_checkpoint(run: SavedRun, checkpoint: Checkpoint, folder: Path, merge: bool) -> None:
    checkpoint.verified(_WEIGHTS)
    names = {name.removeprefix(_WEIGHTS): name for name in checkpoint.shard_of if name.startswith(_WEIGHTS)}
    check_base(run)
    check_adapter(run)
    if run.settings["finetune"] == "full":
        policy = _as_trained(run, "cpu")
        views = stored_views(policy)
        for name, stored in names.items():  # one at a time, since the fp32 weights may not fit together
            weight = checkpoint.tensor(stored)
            fits = name in views and views[name].shape == weight.shape
            require(fits, f"the base model of {run.path} no longer fits {name}")
            views[name].copy_(weight)
        write_model(policy, folder)
        return
    skeleton = _as_trained(run, "meta")
    masters = StoredTensors(skeleton).joined(
        {name: checkpoint.tensor(stored) for name, stored in names.items()}
    )
    if is_adapter("lora", skeleton.origin) and not merge:
        write_adapter(skeleton, folder, masters)
    else:
        write_model(_as_trained(run, "cpu"), folder, masters)


def _as_trained(run: SavedRun, device: str) -> Policy:
    """The model as the run began, with the parameters that its checkpoints name."""
    settings, model = run.settings, run.settings["model"]
    policy = _base(run, device, run.starting_adapter, getattr(torch, model["dtype"]))
    if settings["finetune"] == "lora" and not model["adapter"]:
        init_adapter(policy, LoraConfig(**settings["lora"]), settings["seed"])
    return policy


def _base(run: SavedRun, device: str, adapter: str | None, dtype: torch.dtype) -> Policy:
    settings, model = run.settings, run.settings["model"]
    if run.base is None:
        shape, words = SmallModelConfig(**settings["small_model"]), build_task(run.task()).words
        return build_small_model(shape, settings["seed"], words).to(dtype)
    kept = {name: model[name] for name in ("block_size", "bare_prompts") if name in model}
    return load_configured(ModelConfig(run.base, adapter, **kept), device, dtype, convert=True)


def _holds_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()
