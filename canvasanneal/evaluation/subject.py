"""The model that a command queries: checked before its weights are read, and described for the record."""

import logging
import platform
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch

from canvasanneal import __version__, distributed
from canvasanneal.errors import InputError
from canvasanneal.evaluation.config import EvaluateConfig
from canvasanneal.models.config import ModelConfig
from canvasanneal.models.loading import load_configured, resolve_device, resolve_dtype
from canvasanneal.models.masked_lm import MaskedLM
from canvasanneal.models.policy import Policy
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.ops.backends import backend_for
from canvasanneal.runs.export import loadable
from canvasanneal.runs.folder import SavedRun
from canvasanneal.runs.inputs import check_held_out, weights_sha256
from canvasanneal.runs.lineage import with_trained_blocks
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.runner import attention_name, runner_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    path: str
    adapter: str | None
    device: torch.device
    skeleton: Policy
    tokenizer: Tokenizer
    model: ModelConfig

    @classmethod
    def find(cls, model: ModelConfig, sampling: SamplingConfig) -> Self:
        model = with_trained_blocks(model)
        if not model.path:
            raise InputError("set model.path to a model's folder or hub id")
        device = resolve_device(model)
        skeleton = load_configured(model, "meta", resolve_dtype(model, device))
        if skeleton.tokenizer is None:
            raise InputError(f"{model.path} has no tokenizer, so it cannot read or write text")
        fit_settings(skeleton, sampling)
        without_effect = sampling.block_length not in (skeleton.block_size, SamplingConfig.block_length)
        if skeleton.block_size and without_effect:
            logger.warning("sampling.block_length has no effect with a block model: set model.block_size")
        return cls(model.path, model.adapter, device, skeleton, skeleton.tokenizer, model)

    def load(self) -> Policy:
        return load_configured(self.model, self.device, self.skeleton.dtype)

    def weights_sha256(self) -> str:
        return weights_sha256(self.path, self.adapter)


def resolve_run(config: EvaluateConfig) -> tuple[EvaluateConfig, int | None]:
    """The settings with a run's weights and folder written out, and the step of those weights.

    A warm-up comes before step 1, and so its checkpoints count as step 0.
    """
    if config.run is None:
        return config, None
    run = SavedRun.open(config.run)
    weights = distributed.from_leader(run.weights(config.checkpoint))  # a live run may save meanwhile
    is_only_result = config.checkpoint is None and not run.record.ends
    folder = str(config.folder) + ("" if config.output or is_only_result else f"-{weights.name}")
    model = config.model
    if not config.rescore:
        check_held_out(run, config.task)
        exported = Path() if distributed.rank() else loadable(run, weights)
        model = run.model(distributed.from_leader(exported), model)
    step = weights.step if weights.stage == "step" else 0
    return replace(config, run=None, checkpoint=None, output=folder, model=model), step


def describe_environment(policy: Policy, sampling: SamplingConfig) -> dict[str, Any]:
    device, wrapped = policy.device, isinstance(policy, MaskedLM)
    kernels = backend_for(device)
    libraries = ("torch", "transformers", "tokenizers", *["triton"] * (kernels == "triton"))
    if kernels == "native":
        from canvasanneal.ops.native.library import isa

        kernels = f"native ({isa()})"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "ranks": distributed.size(),
        "dtype": str(policy.dtype).removeprefix("torch."),
        "quantize": policy.quantize,
        "backends": {
            "kernels": kernels,
            "attention": "transformers" if wrapped else attention_name(policy),
            "sampler": runner_name(policy, sampling),
        },
        "versions": {
            "canvasanneal": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in libraries},
        },
    }
