"""DeepSpeed's JSON settings, checked without importing it."""

import json
from pathlib import Path
from typing import Any

import torch

from canvasanneal.errors import require
from canvasanneal.storage import json_object, read_bytes
from canvasanneal.training.config import EngineConfig

# The run decides these. In a user's file they would contradict config.yaml, or be ignored.
_OURS = {
    "optimizer": "--optimizer.*",
    "scheduler": "--optimizer.schedule",
    "gradient_clipping": "--optimizer.max_grad_norm",
    "train_batch_size": "--batch_size",
    "train_micro_batch_size_per_gpu": "--engine.micro_batch_tokens",
    "gradient_accumulation_steps": "--engine.micro_batch_tokens",
    "torch_autocast": "--model.dtype",
}
# DeepSpeed's default would take a gibibyte or two of the device in every backward pass.
BUCKET_ELEMENTS = 2**26


def zero_settings(config: EngineConfig, dtype: torch.dtype) -> dict[str, Any]:
    """The engine's settings under the user's file. A value of "auto" in that file leaves the choice to us."""
    theirs = _read(Path(config.deepspeed_config), dtype) if config.deepspeed_config else {}
    zero: dict[str, Any] = {"stage": config.zero_stage, "reduce_bucket_size": BUCKET_ELEMENTS}
    if config.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    zero |= theirs.get("zero_optimization", {})
    _check_zero(zero, f"{config.deepspeed_config}: zero_optimization")
    return {
        # At stage 1 this setting selects an optimizer that does not skip a non-finite gradient.
        "data_types": {} if zero["stage"] == 1 else {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,
        **theirs,
        "zero_optimization": zero,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": False},
        # Micro-batches are counted in tokens, so each step marks its own end.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
    }


def _check_zero(zero: dict[str, Any], where: str) -> None:
    require(zero["stage"] in (1, 2, 3), f"{where}.stage must be 1, 2 or 3, not {json.dumps(zero['stage'])}")
    require(zero["stage"] > 1 or not zero.get("overlap_comm"), f"{where}.overlap_comm needs stage 2 or 3")
    require(zero.get("compute_grad_norm", True), f"{where}.compute_grad_norm must stay on, for clipping")
    for key in ("offload_optimizer", "offload_param"):
        offload = zero.get(key, {})
        require(
            isinstance(offload, dict) and offload.get("device", "none") in ("none", "cpu"),
            f'{where}.{key} must be an object whose device is "cpu" or "none"',
        )


def _read(path: Path, dtype: torch.dtype) -> dict[str, Any]:
    settings = json_object(read_bytes(path), f"engine.deepspeed_config {path}", object_hook=_without_auto)
    for key in ("zero_optimization", "bf16", "fp16"):
        require(isinstance(settings.get(key, {}), dict), f"{path}: {key} must be a JSON object")
    for key, flag in _OURS.items():
        require(key not in settings, f'{path}: remove "{key}" and set it with {flag}')
    for key, precision in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        enabled = settings.get(key, {}).get("enabled", dtype == precision)
        require(enabled == (dtype == precision), f"{path}: {key}.enabled disagrees with model.dtype, {dtype}")
    return settings


def _without_auto(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value != "auto"}
