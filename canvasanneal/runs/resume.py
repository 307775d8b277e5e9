"""What a run has found so far, whether it may go on, and taking its folder back to a checkpoint."""

import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from canvasanneal.errors import require
from canvasanneal.runs import upgrade
from canvasanneal.runs.checkpoint import Checkpoint
from canvasanneal.runs.export import kept_export
from canvasanneal.runs.folder import RECORD, SETTINGS, SUMMARY, TRAINED_ON, RunRecord, SavedRun
from canvasanneal.runs.inputs import check_adapter, check_base, check_code
from canvasanneal.runs.lineage import TrainedOn
from canvasanneal.runs.writer import RunFolder
from canvasanneal.settings.files import as_stored, dump
from canvasanneal.settings.nested import describe_changes, flatten
from canvasanneal.settings.paths import as_seen_from
from canvasanneal.settings.traits import FREE, MAY_GROW, without

TEMPLATE = "prompts"
"""Among the hashes of a run's data, that of its tokenised prompts."""


@dataclass
class History:
    """Checkpointed, so its fields are JSON values."""

    data_sha256: dict[str, str]
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    eval_before: dict[str, Any] | None = None
    eval_earlier: list[dict[str, Any]] = field(default_factory=list)
    """The held-out result at each earlier end of an extended run, with its `step`."""
    best_validation: dict[str, Any] | None = None
    rollout_time: float = 0.0
    update_time: float = 0.0
    tiles: dict[str, list[int]] = field(default_factory=dict)
    """The tiles that tuning chose for the GPU's kernels, with which a resumed run goes on."""


def check_settings(run: SavedRun, config: Any) -> None:
    """The settings that decide the result must be those that the run began with."""
    kind = type(config)
    defaults, saved, now = (
        flatten(without(kind, as_seen_from(kind, settings, [Path.cwd()], always=True), FREE, MAY_GROW))
        for settings in (as_stored(kind()), run.settings, as_stored(config))
    )
    # A setting that is newer than the run had its default.
    compared = {
        name: value
        for name, value in (dict.fromkeys(now) | defaults | saved).items()
        if (name in now or name not in upgrade.SHARED_OPTIONS)
        and not (name.startswith("lora.") and now["model.adapter"])  # the adapter's own are checked
    }
    changes = describe_changes(compared, now)
    require(not changes, f"{run.path} cannot be resumed with other settings: {changes}")


def check_inputs(run: SavedRun, config: Any, began_with: dict[str, str], data: dict[str, str]) -> None:
    """The data, the starting weights and the user's code must have the hashes that the run began with."""
    for setting, digest in began_with.items():
        what = (
            "the prompts' tokens, by the chat template or tokenizer,"
            if setting == TEMPLATE
            else f"the examples or traces of {setting}"
        )
        require(data[setting] == digest, f"{run.path} cannot be resumed: {what} have changed")
    check_base(run)
    check_adapter(run)
    check_code(run, config)


def rewind(
    folder: RunFolder,
    config: Any,
    record: RunRecord,
    trained_on: TrainedOn,
    checkpoint: Checkpoint | None,
    steps: int,
) -> RunRecord:
    """Make the folder that of a run of `steps` which has come as far as `checkpoint`, and return its record.

    In this order, a kill at any point leaves a folder that resumes.
    """
    if checkpoint:  # read under the lock, since another job may have ended after this one's first look
        record = replace(record, ends=SavedRun.open(folder.path).record.ends)
    if (ended := folder.summary()) and ended["steps"] < steps:
        run = SavedRun.open(folder.path)
        if (run.path / ended["result"]).is_dir():
            kept_export(run, run.weights(None))  # the new result will take its place
        earlier = [end for end in record.ends if end["step"] != ended["steps"]]
        record = replace(record, ends=[*earlier, {"step": ended["steps"], **(ended["eval_after"] or {})}])
    folder.write(RECORD, record.dump())  # first, since it marks the settings as a run's
    if checkpoint is None or (checkpoint.stage, checkpoint.step) != ("step", steps):
        (folder.path / SUMMARY).unlink(missing_ok=True)
    folder.write(SETTINGS, dump(replace(config, resume=False)))
    folder.write(RECORD, replace(record, started_in=str(Path.cwd())).dump())  # where those settings hold
    folder.write(TRAINED_ON, trained_on.dump())
    folder.rewind_logs(checkpoint.record["log_sizes"] if checkpoint else {})
    return record


def release_code(folder: RunFolder) -> None:
    """Let the run go on with other code, once it has stopped for its rewards to be mended."""
    folder.write(RECORD, replace(SavedRun.open(folder.path).record, code_sha256={}).dump())
