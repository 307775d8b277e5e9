"""Curriculum reinforcement learning for masked diffusion language models."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# By default an idle OpenMP thread spins 300,000 times, for milliseconds. On a busy machine it so spends the
# time slice in which it is next needed, and every small op waits for the scheduler. This is long enough to
# bridge the Python between ops. OpenMP reads it when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

# Imported on first use, so that `canvasanneal.ops` needs only torch and `--help` not even that.
_HOMES = {
    "Curriculum": "rl.curriculum",
    "Example": "tasks",
    "Guidance": "rl.guidance",
    "Masking": "rl.objective",
    "Objective": "rl.objective",
    "Task": "tasks",
    "add_lora": "models.lora",
    "get_task": "tasks",
    "load_model": "models.loading",
    "make_canvas": "rl.canvas",
    "one_step_logprobs": "rl.likelihood",
    "run": "api",
    "sample": "sampling.sampler",
    "save_adapter": "models.saving",
    "save_model": "models.saving",
    "trajectory_logprobs": "rl.trajectory",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
