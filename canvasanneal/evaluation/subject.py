"""The model that a command asks: checked before its weights are read, and described for the record."""

import functools
import hashlib
import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch

from canvasanneal import __version__, distributed
from canvasanneal.errors import InputError
from canvasanneal.models.config import ModelConfig
from canvasanneal.models.files import find_folder
from canvasanneal.models.loading import load_model, load_skeleton, resolve_device, resolve_dtype
from canvasanneal.models.masked_lm import MaskedLM
from canvasanneal.models.policy import Policy
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.ops.backends import backend_for
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.runner import attention_name, runner_name


@dataclass(frozen=True)
class Subject:
    path: str
    adapter: str | None
    device: torch.device
    skeleton: Policy
    tokenizer: Tokenizer

    @classmethod
    def find(cls, model: ModelConfig, sampling: SamplingConfig) -> Self:
        if not model.path:
            raise InputError("set model.path to a model's folder or hub id")
        device = resolve_device(model)
        skeleton = load_skeleton(
            model.path, resolve_dtype(model, device), model.adapter, model.block_size, model.quantize
        )
        if skeleton.tokenizer is None:
            raise InputError(f"{model.path} has no tokenizer, so it cannot read or write text")
        fit_settings(skeleton, sampling)
        return cls(model.path, model.adapter, device, skeleton, skeleton.tokenizer)

    def load(self) -> Policy:
        like = self.skeleton
        return load_model(self.path, self.device, like.dtype, self.adapter, like.block_size, like.quantize)

    def weights_sha256(self) -> str:
        """Of the model's and the adapter's configs and weight files, wherever they are kept."""
        parts = [(self.path, ("config.json", "model*.safetensors"))]
        if self.adapter:
            parts.append((self.adapter, ("adapter_config.json", "adapter_model.safetensors")))
        digest = hashlib.sha256()
        for location, patterns in parts:
            folder = find_folder(location, patterns)
            for file in sorted(file for pattern in patterns for file in folder.glob(pattern)):
                digest.update(_file_sha256(file.resolve(), file.stat().st_ctime_ns))
        return digest.hexdigest()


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


@functools.cache  # the rows of a table share one base model
def _file_sha256(file: Path, changed_at: int) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
