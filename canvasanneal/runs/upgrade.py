"""What earlier releases stored, brought up to date as it is read."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canvasanneal.errors import InputError
from canvasanneal.models.files import Settings, block_size_in_name, find_folder
from canvasanneal.plugins import is_own

if TYPE_CHECKING:
    from torch import Tensor

    from canvasanneal.rl.rollouts import Rollouts

Stored = dict[str, Any]

RUN_VERSION = 1
# What 0.1.0 hashed of a model, whichever files its index named.
HASHED_BY_NAME = ("config.json", "model*.safetensors")
# Version 1 kept only who wrote each token and which rewards failed, which is all that its objectives read.
CHECKPOINT_TENSORS: dict[str, Callable[[Callable[[str], Tensor]], Tensor]] = {
    "round/commit_step_BGN": lambda stored: -stored("round/teacher_BGN").long(),
    "round/logprobs_BGN": lambda stored: stored("round/teacher_BGN").float().zero_(),
    "round/rewards_BG": lambda stored: (ok := stored("round/graded_BG")).double().zero_().where(ok, math.nan),
    # Version 2 kept no verdicts, which none of its settings read, and no credit by token.
    "round/verdicts_BG": lambda stored: stored("round/rewards_BG").fill_(math.nan),
    "round/advantages_BGN": lambda stored: stored("round/advantages_BG")[..., None].expand_as(
        stored("round/tokens_BGN")
    ),
    # Nor any contexts: every completion was one turn after its prompt, which `Rollouts` fills in.
    "round/history_BGC": lambda stored: stored("round/tokens_BGN").new_empty(0),
    "round/context_BGT": lambda stored: stored("round/tokens_BGN").new_empty(0),
}
_CLIPPED = "diffu-grpo", "trajectory", "coupled-grpo", "espo"
# 0.1.0 stored and printed these options whichever method a run had: each one's default, and its readers.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "objective.clip": (0.2, *_CLIPPED),
    "objective.clip_high": (None, *_CLIPPED),
    "objective.states": (8, "trajectory"),
    "objective.thinning": ("merge", "trajectory"),
    "objective.correction": (2.0, "trajectory"),
    "objective.draws": (2, "espo", "spg"),
    "objective.bound_power": (1.5, "spg"),
    "objective.bound_share": (0.5, "spg"),
    "guidance.fade": ([0.7, 0.9], "adaptive"),
    "guidance.hint_share": ([0.2, 0.6], "igpo"),
    "guidance.hint_length": ([5, 10], "igpo"),
}
SHARED_OPTIONS = {name: default for name, (default, *_) in _OPTIONS.items()}
# The recipes dream and llada once set none of these, so a resumed run keeps its own.
ADDED_TO_RECIPES = "sampling.block_length", "sampling.tokens_per_step", "sampling.remasking"
_USUAL_SDAR_BLOCK = 4


class LaterFormat(InputError):
    """A file that only a later release can read, and that must not be taken for a damaged one."""


def check_version(stored: Stored, file: Path) -> None:
    if (version := stored.get("version", RUN_VERSION)) != RUN_VERSION:
        raise LaterFormat(
            f"{file} has format version {version}, and this release reads {RUN_VERSION}: upgrade CanvasAnneal"
        )


def settings(stored: Stored) -> Stored:
    """The settings of a run or an evaluation, saying what 0.1.0 did without being told."""
    task, model = stored.get("task"), stored.get("model") or {}
    if not isinstance(task, dict) or "data_version" in task:
        return stored
    stored = stored | {"task": task | {"data_version": 1, "split_version": 1}}
    for name, (_, *readers) in _OPTIONS.items():
        section, option = name.split(".")
        if (method := stored.get(section, {}).get("name")) and method not in readers and not is_own(method):
            stored[section] = {key: value for key, value in stored[section].items() if key != option}
    if not model.get("block_size") and block_size_in_name(path := model.get("path") or ""):
        is_found = Path(path).is_dir() or bool(re.fullmatch(r"\w[\w.-]*/(?i:sdar|trado)[^/]*", path))
        config = Settings.read(find_folder(path, ["config.json"]) / "config.json").values if is_found else {}
        if "SDAR" in str(config.get("architectures")) and not config.get("block_size"):
            stored["model"] = model | {"block_size": _USUAL_SDAR_BLOCK}
    return stored


def run_record(stored: Stored, settings: Stored, folder: Path) -> Stored:
    """0.1.0 did not record whether model/ was the run's own, and trained on held-out problems."""
    has_ended = (folder / "summary.json").exists() or stored.get("ends")
    is_result = (has_ended or settings.get("finetune") == "full") and not (folder / "adapter").exists()
    return {"gives_way": False, "writes_model": bool(settings.get("merge") or is_result), **stored}


def data_hash(settings: Stored, history: Callable[[], Stored]) -> tuple[str, str | None]:
    """A split and its hash, for a run with none of its held-out problems.

    The first release hashed only what it used, which is all of a split unless some was left out.
    """
    if settings["prompts"]["too_long"] == "drop":
        return "eval", None
    used = history().get("data_sha256", {})
    if settings["evaluate"]:
        return "eval", used.get("task.eval_data")
    return "train", None if settings["validation"]["every"] else used.get("task.train_data")


def lacks_scores(rollouts: Rollouts, updates: int, has_ratio: bool, has_reference: bool) -> bool:
    """Whether a round has frozen scores for too few updates. The first release scored only those planned."""
    lacks_old = has_ratio and rollouts.old_BUVGN.shape[1] < updates - 1
    return lacks_old or (has_reference and rollouts.reference_BUVGN.shape[1] < updates)


def states_true_lora(base_sha256: str | None) -> bool:
    """Whether a run's `lora` settings are its starting adapter's, as in every run that hashed its base."""
    return base_sha256 is not None


def health(stored: Stored) -> Stored:
    """A checkpoint's `health`, without the state of warnings that 0.2.0 could repeat."""
    return {name: stored[name] for name in stored.keys() - {"kl_is_high", "warned_gap", "narrowest_gap"}}


def best_score(history: Stored) -> Stored | None:
    """The first release kept the step of best/ in the history alone."""
    return history.get("best_validation")


def verdict(correct: bool | None, error: str | None, question: Any) -> bool | None:
    """The first release, which stored no question, called a reply wrong if its grading failed."""
    return None if error and question is None else correct


def sample_has_verdict(sample: Stored) -> bool:
    """The first release, which logged no gold, wrote "wrong" beside a reward that had failed."""
    return bool(sample.get("correct")) or "gold" in sample or sample.get("reward", 0) is not None


def evaluated_step(step: int | None, is_of_result: bool, first_end: int) -> int | None:
    """The first release stored no step with an evaluation, and could score only a run's result."""
    return first_end if step is None and is_of_result else step


def is_first_score(score: Stored) -> bool:
    """Whether the first release stored it, whose intervals had no width at 0 or 1."""
    return "graded" not in score and "examples" in score
