"""What a run has found so far, and whether it may go on from there."""

import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from canvasanneal import recipes
from canvasanneal.errors import require
from canvasanneal.saved.checkpoint import Checkpoint
from canvasanneal.saved.export import lasting
from canvasanneal.saved.inputs import check_base, draws_held_out, examples_sha256, weights_sha256
from canvasanneal.saved.run import RECORD, SETTINGS, SUMMARY, RunRecord, SavedRun
from canvasanneal.tasks.loading import load_examples
from canvasanneal.training.config import RunConfig
from canvasanneal.training.preflight.checks import Setup


@dataclass
class History:
    """Checkpointed, so its fields are JSON values."""

    data_sha256: dict[str, str]
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    eval_before: dict[str, Any] | None = None
    eval_earlier: list[dict[str, Any]] = field(default_factory=list)
    """Of an extended run: the held-out result at each earlier end, with its `step`."""
    best_validation: dict[str, Any] | None = None
    rollout_time: float = 0.0
    update_time: float = 0.0


def check_inputs(setup: Setup[RunConfig], history: dict[str, Any]) -> None:
    """The data and the base weights must be those that the run began with."""
    now = setup.data_hashes()
    for setting, digest in history["data_sha256"].items():
        require(
            now[setting] == digest,
            f"{setup.folder.path} cannot be resumed: the examples or traces of {setting} have changed",
        )
    check_base(SavedRun.open(setup.folder.path))


def rewind(setup: Setup[RunConfig], checkpoint: Checkpoint | None, steps: int) -> RunRecord:
    """Make the folder that of a run of `steps` which has come as far as `checkpoint`.

    In this order, a kill at any point leaves a folder that resumes.
    """
    folder, ended = setup.folder, setup.folder.summary()
    record = _record(setup, SavedRun.open(folder.path).record if checkpoint else RunRecord())
    if ended and ended["steps"] < steps:
        run = SavedRun.open(folder.path)
        if (run.path / ended["result"]).is_dir():
            lasting(run, run.weights(None))  # the new result will take its place
        earlier = [end for end in record.ends if end["step"] != ended["steps"]]
        record = replace(record, ends=[*earlier, {"step": ended["steps"], **(ended["eval_after"] or {})}])
    folder.write(RECORD, record.dump())  # first, since it marks the settings as a run's
    if checkpoint is None or (checkpoint.stage, checkpoint.step) != ("step", steps):
        (folder.path / SUMMARY).unlink(missing_ok=True)
    folder.write(SETTINGS, recipes.dump(replace(setup.config, resume=False)))
    folder.write(RECORD, replace(record, started_in=str(Path.cwd())).dump())  # where those settings hold
    folder.rewind_logs(checkpoint.record["log_sizes"] if checkpoint else {})
    return record


def _record(setup: Setup[RunConfig], record: RunRecord) -> RunRecord:
    """With the hashes that it lacks."""
    config = setup.config
    if config.model.path and not record.base_sha256:
        record = replace(record, base_sha256=weights_sha256(config.model.path))
    if not record.held_out_sha256 and (config.evaluate or draws_held_out(config.task)):
        is_whole = config.evaluate and config.prompts.too_long == "refuse"
        held_out = (
            [each.example for each in setup.held_out] if is_whole else load_examples(config.task, "eval")
        )
        record = replace(record, held_out_sha256=examples_sha256(held_out))
    return record
