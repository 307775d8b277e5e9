"""Estimates for the paper's run on GSM8K, from arithmetic alone: `python -m benches.paper_run`."""

import math
from dataclasses import replace

import torch

from benches.rollout_model import llada_moe_config
from canvasanneal.models.config import LoraConfig, ModelConfig
from canvasanneal.models.families.llada_moe import FAMILY
from canvasanneal.models.files import Settings
from canvasanneal.models.loading import build_transformer
from canvasanneal.models.lora import init_adapter
from canvasanneal.models.policy import Origin
from canvasanneal.models.tokenizer import find_special_tokens
from canvasanneal.training.config import EngineConfig, TrainConfig
from canvasanneal.training.engines.choice import EnginePlan
from canvasanneal.training.preflight.duration import GPUS, Sizes, seconds_at_peak, span
from canvasanneal.training.preflight.memory import Workload, estimate, gpu_bytes

PROMPT, HELD_OUT, GIB = 200, 1319, 2**30
INT8, CHECKPOINTING = ModelConfig("llada-moe", quantize="int8"), EngineConfig(checkpoint_activations=True)
WAYS = {
    "attention LoRA": {},
    "attention LoRA, checkpointing": {"engine": CHECKPOINTING},
    "attention LoRA, int8": {"model": INT8},
    "attention LoRA, int8, checkpointing": {"model": INT8, "engine": CHECKPOINTING},
    "attention LoRA, dual cache": {"sampling": replace(TrainConfig().sampling, cache="dual")},
    "expert LoRA": {"lora": LoraConfig(targets="all")},
    "full": {"finetune": "full"},
    "full, offload": {"finetune": "full", "engine": EngineConfig(offload=True)},
}


def skeleton_for(config):
    settings = Settings("config", llada_moe_config())
    origin = Origin(None, settings.values, find_special_tokens(settings, FAMILY, None))
    skeleton = build_transformer(settings, FAMILY, origin, "meta", torch.bfloat16, config.model.quantize)
    if config.finetune == "full":
        return skeleton.requires_grad_()
    init_adapter(skeleton, config.lora, seed=0)
    return skeleton


def cell(skeleton, config, gpu, gpus):
    width, capacity = PROMPT + config.sampling.length, gpu_bytes(gpu.gb)
    tokens = min(math.ceil(config.batch_size / gpus) * width, config.engine.micro_batch_tokens)
    plan = EnginePlan(None, 2 if gpus > 1 or config.engine.offload else 0, config.engine.offload)
    uses = estimate(skeleton, config, plan, Workload(tokens, True), gpus, torch.device("cuda"), capacity)
    parts = seconds_at_peak(skeleton, config, Sizes(config.steps, PROMPT, HELD_OUT, group=width), gpu, gpus)
    needed = sum(uses.values())
    return f"{needed / GIB:.0f} GiB, {span(sum(parts.values())) if needed <= capacity else 'too much'}"


if __name__ == "__main__":
    machines = [*((gpu, 1) for gpu in GPUS), (GPUS[2], 8)]
    print("| Settings |", *(f"{gpus} × {gpu.name}, {gpu.gb} GB |" for gpu, gpus in machines))
    print("|---" * (len(machines) + 1) + "|")
    for name, changes in WAYS.items():
        config = TrainConfig(**changes)
        skeleton = skeleton_for(config)
        print(f"| {name} |", *(f"{cell(skeleton, config, *machine)} |" for machine in machines))
