"""An estimate of how long a run takes on a GPU, from its products, bytes and launches, and a data sheet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import torch

from canvasanneal import distributed
from canvasanneal.methods.loading import get_objective
from canvasanneal.models.policy import Policy
from canvasanneal.sampling.batcher import fit_settings
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.training.config import RunConfig, TrainConfig
from canvasanneal.training.grpo.stage import Reinforcement
from canvasanneal.training.preflight.checks import Setup
from canvasanneal.training.preflight.memory import weight_bytes, weights_met
from canvasanneal.training.preflight.probe import most_tokens
from canvasanneal.training.preflight.traffic import Traffic, traffic
from canvasanneal.training.sft import Supervised
from canvasanneal.training.stage import Stage


class Gpu(NamedTuple):
    name: str
    gb: int
    bf16_flops: float
    """The peak FLOP/s of dense products, with sums in fp32."""
    fp32_flops: float
    bytes_per_second: float


GPUS = (
    Gpu("RTX 4090", 24, 165e12, 83e12, 1.0e12),
    Gpu("A100", 40, 312e12, 19.5e12, 1.55e12),
    Gpu("A100", 80, 312e12, 19.5e12, 2.0e12),
    Gpu("H100", 80, 989e12, 67e12, 3.35e12),
)
_SHARES_OF_PEAK = 0.7, 0.45  # the range of utilisation that is assumed
_INT8_GAIN = 1.7  # of the products in rollouts, whose peak rate doubles
_LAUNCH_SECONDS = 2e-6  # within a CUDA graph


class Sizes(NamedTuple):
    """What the settings do not say. Lengths are means, in tokens."""

    steps: int
    prompt: float
    held_out: int = 0
    validation: int = 0
    group: float = 0
    """The tokens that scoring one group of completions takes."""
    supervised: float = 0
    """The tokens of all supervised updates together."""


def describe_duration(setup: Setup[RunConfig], stages: Sequence[Stage], gb: float) -> str:
    """A line for each typical GPU of about that size."""
    sizes, ranks = _sizes(setup, stages), distributed.size()
    nearest = min((gpu.gb for gpu in GPUS), key=lambda size: abs(size - gb))
    lines = []
    for gpu in (gpu for gpu in GPUS if gpu.gb == nearest):
        parts = seconds_at_peak(setup.skeleton, setup.config, sizes, gpu, ranks)
        total = sum(parts.values())
        shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in parts.items() if seconds)
        lines.append(f"{span(total)} on {ranks} × {gpu.name} ({shares})")
    most, least = _SHARES_OF_PEAK
    method = (
        f"This is an estimate: the products, bytes and launches of blank canvases at {least:.0%} to "
        f"{most:.0%} of the GPU's peak.\n"
        "It omits loading, compiling, rewards, checkpoints and messages between ranks."
    )
    if not setup.skeleton.has_mask:
        method += " Every canvas is taken to need its most steps."
    return "\n".join([*lines, method])


def span(seconds: float) -> str:
    """The time that work of so many seconds at a GPU's peak should take, in words."""
    least, most = (seconds / share / 60 for share in _SHARES_OF_PEAK)
    if most < 2:
        return "under 2 minutes"
    return (
        f"{least:.0f} to {most:.0f} minutes" if most < 120 else f"{least / 60:.1f} to {most / 60:.1f} hours"
    )


def seconds_at_peak(
    skeleton: Policy, config: RunConfig, sizes: Sizes, gpu: Gpu, ranks: int
) -> dict[str, float]:
    """The busiest rank's seconds at the GPU's peak, by use."""
    costs = _Costs(skeleton, traffic(skeleton), gpu, sizes.prompt, _INT8_GAIN if config.model.quantize else 1)
    length, exact = config.sampling.length, replace(config.sampling, cache=None, threshold=None, causal=False)
    # A backward pass through frozen weights costs one forward, and through trained weights two.
    passes: float = 2 + (config.finetune == "full") + config.engine.checkpoint_activations
    rollouts, tokens = 0.0, passes * sizes.supervised / ranks
    if isinstance(config, TrainConfig):
        rounds = math.ceil(sizes.steps / config.updates_per_round)
        rows = config.batch_size * config.group_size
        rollouts = rounds * costs.sampling(math.ceil(rows / ranks), config.sampling)
        passes += config.objective.kl_weight > 0
        passes += get_objective(config.objective.name).has_ratio * (1 - 1 / config.updates_per_round)
        tokens += passes * sizes.steps * math.ceil(config.batch_size / config.parts / ranks) * sizes.group

    def evaluations(examples: int, every: int, besides: int) -> float:
        times = besides + (math.ceil(sizes.steps / every) if every else 0)
        return times * costs.sampling(math.ceil(examples / ranks), exact) if examples else 0.0

    return {
        "rollouts": rollouts,
        "updates": costs.products(tokens, tokens * length / (sizes.prompt + length), length)
        + costs.activations(tokens, tokens),
        "evaluation": evaluations(sizes.held_out, config.evaluate_every, 2)
        + evaluations(sizes.validation, config.validation.every, 0),
    }


@dataclass(frozen=True)
class _Costs:
    """Seconds at the GPU's peak."""

    skeleton: Policy
    traffic: Traffic
    gpu: Gpu
    prompt: float
    sampling_gain: float

    def products(self, tokens: float, reads: float, length: int) -> float:
        """The seconds of a forward's products. The last layer runs only the tokens that the head reads."""
        model, layers = self.skeleton, self.skeleton.num_layers
        layer = 2 * weights_met(model) / layers + 4 * (self.prompt + length) * model.hidden_size
        flops = tokens * (layers - 1) * layer + reads * (layer + 2 * model.hidden_size * model.vocab_size)
        return flops / (self.gpu.fp32_flops if model.dtype == torch.float32 else self.gpu.bf16_flops)

    def activations(self, tokens: float, keys: float) -> float:
        """The time to move those tokens' activations, and to read so many keys and values."""
        return (tokens * self.traffic.token_bytes + keys * self.traffic.key_bytes) / self.gpu.bytes_per_second

    def sampling(self, rows: int, settings: SamplingConfig) -> float:
        """The seconds of sampling: products or reading weights, plus activations and launches."""
        settings = fit_settings(self.skeleton, settings)
        size, length, each = settings.block_tokens, settings.length, settings.steps_per_block
        blocks, width = math.ceil(length / size), self.prompt + length
        each += settings.edits * min(settings.max_post_steps, 1)  # at least, to find that nothing is edited
        reads = blocks * size * (each if settings.edits else (each + 1) / 2)
        if (
            not self.skeleton.has_mask
        ):  # all is read, and the mean of the embeddings costs about as much again
            reads = 2 * blocks * size * each
        if self.skeleton.block_size:
            tokens = width + (0 if settings.causal else blocks * each * size)
            seen = self.prompt + length / 2
        else:
            later = {"prefix": (length + size) / 2, "dual": size}.get(settings.cache or "", width)
            tokens, seen = blocks * (width + (each - 1) * later), width
        products = rows * self.products(tokens, reads, length) / self.sampling_gain
        steps = blocks * each
        weights = steps * weight_bytes(self.skeleton) / self.gpu.bytes_per_second
        launches = steps * self.traffic.launches * _LAUNCH_SECONDS
        return max(products, weights) + rows * self.activations(tokens, steps * seen) + launches


def _sizes(setup: Setup[RunConfig], stages: Sequence[Stage]) -> Sizes:
    prompt = fmean(len(problem.prompt) for problem in setup.training)
    group = supervised = 0.0
    for stage in stages:
        if isinstance(stage, Supervised):
            supervised += stage.steps * stage.batch_size * fmean(row.tokens for row in stage.data)
        elif isinstance(stage, Reinforcement):
            typical = min((problem.prompt for problem in setup.training), key=lambda p: abs(len(p) - prompt))
            _, group = most_tokens(stage, typical)
    return Sizes(stages[-1].steps, prompt, len(setup.held_out), len(setup.validation), group, supervised)
