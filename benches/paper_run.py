"""Estimates for the paper's run on A100s, from arithmetic alone: `python -m benches.paper_run`."""

import math

import torch

from benches.rollout_model import llada_moe_config, rollout_flops
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.families.llada_moe import FAMILY
from canvasanneal.models.files import Settings
from canvasanneal.models.loading import build_transformer
from canvasanneal.models.lora import add_lora
from canvasanneal.models.policy import Origin
from canvasanneal.models.tokenizer import find_special_tokens
from canvasanneal.training.config import EngineConfig, TrainConfig
from canvasanneal.training.engines.choice import EnginePlan
from canvasanneal.training.preflight.memory import Workload, estimate

PROMPT, CAPACITY, GIB = 200, 80 * 2**30, 2**30
PEAK, SHARES_OF_PEAK = 312e12, (0.55, 0.35)  # an A100's nominal bf16 FLOP/s, and what is assumed of it
COLLECTIVE_SECONDS = 0.02  # assumed for each update on several GPUs: 34M gradients, and a few small messages
WAYS = {
    "attention LoRA": {},
    "attention LoRA, checkpointing": {"engine": EngineConfig(checkpoint_activations=True)},
    "expert LoRA": {"lora": LoraConfig(targets="all")},
    "full": {"finetune": "full"},
    "full, offload": {"finetune": "full", "engine": EngineConfig(offload=True)},
}


def skeleton_for(config):
    settings = Settings("config", llada_moe_config())
    origin = Origin(None, settings.values, find_special_tokens(settings, FAMILY, None))
    skeleton = build_transformer(settings, FAMILY, origin, "meta", torch.bfloat16)
    if config.finetune == "full":
        return skeleton.requires_grad_()
    add_lora(skeleton, config.lora, seed=0)
    return skeleton


def memory(config, gpus):
    tokens = math.ceil(config.batch_size / gpus) * (PROMPT + config.sampling.length)
    work = Workload(min(tokens, config.engine.micro_batch_tokens), has_reference=True)
    plan = EnginePlan(None, 2 if gpus > 1 or config.engine.offload else 0, config.engine.offload)
    uses = estimate(skeleton_for(config), config, plan, work, gpus, torch.device("cuda"), CAPACITY)
    return sum(uses.values()) / GIB


def flops(config, gpus):
    """Of the busiest GPU: a round's rollouts, and an update's old, reference, current and backward passes."""
    skeleton, groups = skeleton_for(config), math.ceil(config.batch_size / gpus)
    shape, length, size = skeleton.shape, config.sampling.length, config.group_size
    layer = 4 * shape.hidden + 2 * (PROMPT + length) + shape.experts + 3 * shape.top_k * shape.mlp_width
    forward = 2 * shape.hidden * ((PROMPT + length) * shape.layers * layer + length * shape.vocab_size)
    adapter = 1 + 8 * config.lora.rank / layer
    rollouts = rollout_flops(shape, groups * size, size, PROMPT, config.sampling)
    return adapter * rollouts, adapter * 4 * groups * forward


def time_row(config, gpus):
    rollouts, update = flops(config, gpus)
    rounds = math.ceil(config.steps / config.updates_per_round)
    cases = [
        (rollouts / (PEAK * s), update / (PEAK * s) + COLLECTIVE_SECONDS * (gpus > 1)) for s in SHARES_OF_PEAK
    ]
    (fast, quick), (slow, tardy) = cases
    least, most = ((rounds * sampling + config.steps * learning) / 60 for sampling, learning in cases)
    times = f"{fast:.1f} to {slow:.1f} s | {quick:.2f} to {tardy:.2f} s | {least:.0f} to {most:.0f} min"
    return f"| {gpus} | {config.batch_size} | {times} |"


if __name__ == "__main__":
    print("| GPUs | `batch_size` | A round's rollouts | An update | 1,600 steps |\n|---|---|---|---|---|")
    for gpus, batch_size in ((1, 16), (8, 16), (64, 16), (64, 128)):
        print(time_row(TrainConfig(batch_size=batch_size), gpus))
    print("\n| GiB a GPU | 1 GPU | 8 GPUs | 64 GPUs |\n|---|---|---|---|")
    for name, changes in WAYS.items():
        print(f"| {name} |", *(f"{memory(TrainConfig(**changes), gpus):.0f} |" for gpus in (1, 8, 64)))
