"""An estimate of the memory that one rank needs, made before any weights are loaded."""

from dataclasses import dataclass

import psutil
import torch

from canvasanneal import distributed
from canvasanneal.errors import require
from canvasanneal.models.gemma import DiffusionGemma, GemmaLayer
from canvasanneal.models.layers import Experts, SparseMlp
from canvasanneal.models.policy import Policy
from canvasanneal.models.transformer import Transformer
from canvasanneal.ops.logprobs import default_chunk_bytes
from canvasanneal.sampling.budget import batch_tokens_on, bytes_per_token
from canvasanneal.training.config import RunConfig
from canvasanneal.training.engines.choice import EnginePlan
from canvasanneal.training.engines.zero_settings import BUCKET_ELEMENTS

GIB = 2**30
_USABLE = 0.985  # of a GPU's nominal size: PyTorch finds 23.6 GiB on one of 24 GB, and 79.2 on one of 80
_RUNTIME_BYTES = GIB  # libraries and their workspaces
# In values for each output of a matrix product that a token meets; tests/training/test_memory.py checks them.
_KEPT_BY_A_LAYER = 1.5
_KEPT_WITH_A_FROZEN_MLP = 1.0
_KEPT_WITH_FROZEN_EXPERTS = 1.25
_IN_USE_BY_ONE_BACKWARD = 3.0
_GEMMA_NORMS = 8  # hidden sizes that its layer keeps besides: the inputs of its further norms


@dataclass(frozen=True)
class Workload:
    tokens: int
    """The tokens in this rank's largest micro-batch."""
    has_reference: bool
    signal_bytes: int = 0
    """A round's recorded self-conditioning signals, all of which every rank holds on the host."""


def plan_memory(
    skeleton: Policy, config: RunConfig, engine: EnginePlan, work: Workload, device: torch.device
) -> str:
    """The estimate in words. Raises InputError, naming what to change, if it does not fit."""
    host_share = psutil.virtual_memory().total // distributed.local_size()
    place, capacity = str(device), host_share
    if config.card_gb:
        place, capacity = f"a GPU of {config.card_gb:g} GB", gpu_bytes(config.card_gb)
        device = torch.device("cuda")
    elif device.type == "cuda":
        capacity = torch.cuda.get_device_properties(device).total_memory
    uses = estimate(skeleton, config, engine, work, distributed.size(), device, capacity)
    parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in uses.items())
    total = sum(uses.values())
    finding = f"about {total / GIB:.1f} GiB a rank of the {capacity / GIB:.1f} on {place} ({parts})"
    signals = work.signal_bytes * (device.type == "cuda")  # on a CPU they are among the uses
    if signals:
        finding += f", and {signals / GIB:.1f} GiB of the host's for the signals of a turn a row"
    if config.engine.check_memory:
        require(
            total <= capacity,
            f"this run needs {finding}. Try {', '.join(_remedies(uses, skeleton, config, device))}; "
            "or overrule this estimate with --engine.check_memory false",
        )
        offloaded = engine.offload * _trained(skeleton) * 16 / distributed.size()
        require(
            offloaded <= host_share or config.card_gb,  # a named GPU is in another machine
            f"engine.offload needs about {offloaded / GIB:.1f} GiB of host memory a rank, and there is "
            f"{host_share / GIB:.1f}. Try --finetune lora, or more nodes",
        )
        require(
            offloaded + signals <= host_share or config.card_gb,
            f"self-conditioning signals need about {signals / GIB:.1f} GiB of host memory a rank, and "
            f"there is {(host_share - offloaded) / GIB:.1f}. Try a lower --objective.states or --batch_size",
        )
    return finding


def gpu_bytes(gb: float) -> int:
    return int(_USABLE * gb * GIB)


def estimate(
    skeleton: Policy,
    config: RunConfig,
    engine: EnginePlan,
    work: Workload,
    ranks: int,
    device: torch.device,
    capacity: int,
) -> dict[str, float]:
    """Bytes by use, on a device of that capacity."""
    width, trained, cached = skeleton.dtype.itemsize, _trained(skeleton), config.sampling.cache is not None
    weights = weight_bytes(skeleton)
    # The plain engine updates fp32 weights in place.
    masters = 0 if width == 4 and not engine.zero_stage else 4
    on_host = engine.offload and device.type == "cuda"
    logits = min(default_chunk_bytes(device), work.tokens * skeleton.vocab_size * width)
    sampled = config.sampling.max_batch_tokens or batch_tokens_on(skeleton, cached, device, capacity)
    return {
        # Stage 3 keeps its shard while it gathers the whole model for rollouts.
        "weights": weights + (weights / ranks if engine.zero_stage == 3 else 0),
        "reference": width * trained * work.has_reference,
        "gradients": _gradients(skeleton, engine.zero_stage, ranks),
        "optimizer": 0 if on_host else trained * (masters + 8) / ranks,
        "activations": _activations(skeleton, config, work.tokens) + 2 * logits + _dequantised(skeleton),
        # A GPU keeps this between rounds, in its graphs' pool.
        "sampling": sampled * bytes_per_token(skeleton, cached),
        **({"signals": work.signal_bytes} if work.signal_bytes and device.type == "cpu" else {}),
        "runtime": _RUNTIME_BYTES,
    }


def _gradients(skeleton: Policy, zero_stage: int, ranks: int) -> float:
    width, trained = skeleton.dtype.itemsize, _trained(skeleton)
    whole = trained * width if zero_stage < 2 else 0
    largest = max(weight.numel() for weight in skeleton.parameters() if weight.requires_grad)
    in_transit = max(largest, min(trained, BUCKET_ELEMENTS)) * (width + 4) if zero_stage else 0
    return whole + in_transit + trained * 4 / ranks


def _activations(skeleton: Policy, config: RunConfig, tokens: int) -> float:
    outputs = weights_met(skeleton) / skeleton.num_layers / skeleton.hidden_size  # for a token, in one layer
    norms = _GEMMA_NORMS * skeleton.hidden_size * isinstance(skeleton, DiffusionGemma)
    kept = norms + outputs * _kept_share(skeleton, config)
    if config.engine.checkpoint_activations:
        kept = 2 * skeleton.hidden_size
    in_use = _IN_USE_BY_ONE_BACKWARD * (outputs + norms)
    return tokens * skeleton.dtype.itemsize * (skeleton.num_layers * kept + in_use)


def _kept_share(skeleton: Policy, config: RunConfig) -> float:
    targets = config.lora.targets if config.finetune == "lora" else "all"
    if targets == "dense" and any(isinstance(module, Experts) for module in skeleton.modules()):
        return _KEPT_WITH_FROZEN_EXPERTS
    return _KEPT_WITH_A_FROZEN_MLP if targets == "attention" else _KEPT_BY_A_LAYER


def _dequantised(skeleton: Policy) -> int:
    """The bytes of the float copy of one module's int8 weights, which a backward pass makes in turn."""
    return skeleton.dtype.itemsize * max(
        sum(weight.numel() for weight in module.parameters(recurse=False) if weight.dtype == torch.int8)
        for module in skeleton.modules()
    )


def _remedies(uses: dict[str, float], skeleton: Policy, config: RunConfig, device: torch.device) -> list[str]:
    """The three settings that would help most."""
    training, on_gpu = uses["reference"] + uses["gradients"] + uses["optimizer"], device.type == "cuda"
    keeps_layers = not config.engine.checkpoint_activations
    savings = {
        "--finetune lora": training * (config.finetune == "full"),
        "--lora.targets attention": training * (config.finetune == "lora" and config.lora.targets == "all"),
        "--model.dtype bfloat16": uses["weights"] / 2 * (skeleton.dtype == torch.float32),
        "--model.quantize int8": _saved_by_int8(skeleton) * (config.finetune == "lora"),
        "--engine.offload": uses["optimizer"] * on_gpu,
        "--engine.checkpoint_activations": uses["activations"] * 0.8 * keeps_layers,
        "a lower --engine.micro_batch_tokens": uses["activations"] / 2,
        "a lower --sampling.max_batch_tokens": uses["sampling"] / 2,
        "a lower --objective.states": uses.get("signals", 0) / 2,
        "more GPUs": uses["optimizer"] / 2 * on_gpu,
    }
    return sorted(filter(savings.__getitem__, savings), key=savings.__getitem__, reverse=True)[:3]


def _saved_by_int8(skeleton: Policy) -> float:
    if skeleton.quantize or not isinstance(skeleton, Transformer):
        return 0
    frozen = (weight for weight in skeleton.layers.parameters() if not weight.requires_grad)
    return sum(weight.nbytes - weight.numel() for weight in frozen)


def _trained(skeleton: Policy) -> int:
    return sum(weight.numel() for weight in skeleton.parameters() if weight.requires_grad)


def weight_bytes(skeleton: Policy) -> int:
    return sum(tensor.nbytes for tensor in (*skeleton.parameters(), *skeleton.buffers()))


def weights_met(skeleton: Policy) -> float:
    """The active parameters: those that one token meets between the embedding and the head."""
    met: float = sum(each.numel() for each in skeleton.parameters() if skeleton.vocab_size not in each.shape)
    for mlp in skeleton.modules():
        if isinstance(mlp, SparseMlp | GemmaLayer):
            met -= sum(map(torch.numel, mlp.experts.parameters())) * (1 - mlp.top_k / mlp.experts.count)
    return met
