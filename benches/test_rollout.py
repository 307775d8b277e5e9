"""Rollouts as training runs them, against the usual loop on transformers and llama.cpp, and their profile.

CANVASANNEAL_BENCH_SECONDS is how long a rollout may run before the rest of it is extrapolated; `inf` times
whole ones. CANVASANNEAL_BENCH_LLAMA_CPP is the folder that holds llama-bench and llama-quantize.
"""

import math
import os
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from benches import llama_cpp
from benches.rollout_baseline import baseline_steps
from benches.rollout_model import llada_moe_config, random_policy, rollout_flops, transformers_twin
from benches.step_inputs import seconds_of
from canvasanneal import sample
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.joints import stored_factors
from canvasanneal.models.lora import init_adapter
from canvasanneal.models.quantization import quantize_policy
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.runner import release_graphs

GROUP = 6
ON_GPU = torch.cuda.is_available()
# A round of the paper's on one GPU, and on each of eight.
ROWS = {"headline": 96, "few": 12} if ON_GPU else {"headline": GROUP}
FEWEST = min(ROWS.values())
EVALUATED = 1319 if ON_GPU else 2  # GSM8K's test set; only a GPU keeps anything from one batch to the next
MODES = {"exact": None, "dual cache": "dual", "prefix cache": "prefix"}
WAYS = [*(("bf16", mode) for mode in MODES), ("int8", "exact"), ("int8", "dual cache")]
# transformers' "batched_mm" copies an expert's weights for each token: terabytes at these sizes.
BASELINES = ["eager", "grouped_mm"]
for_each_batch = pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)


class Subject:
    """The model, with an adapter that has learned something. A GPU of 24 GB holds one form at a time."""

    def __init__(self, divisor, layers, device):
        self.divisor, self.layers, self.device = divisor, layers, device
        self.lora = LoraConfig(rank=128 // divisor, alpha=64 / divisor)
        self._held = {}

    def policy(self, weights):
        if weights not in self._held:
            if ON_GPU:
                self.release()
            policy = random_policy(llada_moe_config(self.divisor, self.layers), self.device)
            init_adapter(policy, self.lora, seed=0)
            generator = torch.Generator(self.device).manual_seed(0)
            for factor in stored_factors(policy).values():
                factor.detach().normal_(std=0.01, generator=generator)
            self._held[weights] = quantize_policy(policy) if weights == "int8" else policy
        return self._held[weights]

    def release(self):
        while self._held:
            release_graphs(self._held.popitem()[1])


@pytest.fixture(scope="module")
def subject(device, effort):
    subject = Subject(*((32, 2) if effort == "smoke" else (1 if ON_GPU else 4, 16)), device)
    yield subject
    subject.release()


@pytest.fixture(scope="module")
def sampling(effort):
    if effort == "smoke":
        return SamplingConfig(length=16, steps=8, block_length=8, temperature=0.9)
    return SamplingConfig(length=256, steps=128, block_length=32, temperature=0.9)


@pytest.fixture(scope="module")
def prompt_length(effort):
    return 8 if effort == "smoke" else 200


@pytest.fixture(scope="module")
def ours():
    """The seconds of a whole rollout, by (rows, weights, mode), for the peers to be compared with."""
    return {}


@pytest.fixture
def patience(effort):
    usual = {"full": math.inf if ON_GPU else 30, "quick": 30 if ON_GPU else 5, "smoke": 0}[effort]
    return float(os.environ.get("CANVASANNEAL_BENCH_SECONDS", usual))


def prompts_for(policy, count, length):
    return torch.randint(policy.eos_id, (count, length), generator=torch.Generator().manual_seed(0))


def roll_out(policy, prompts, sampling, enough, group=GROUP):
    """Denoise until the rows end or `enough(steps)` holds, and return the number of steps."""
    with Batcher(policy, sampling, len(prompts) * group, prompts.shape[1] + sampling.length) as batcher:
        for key, prompt in enumerate(prompts):
            batcher.add(prompt, group_size=group, key=key)
        steps = 0
        while batcher and not enough(steps):
            batcher.step()
            steps += 1
    return steps


def time_rollout(policy, prompts, sampling, patience):
    """The seconds and the number of the steps that were timed.

    After the first step, which a group shares, a cache is timed over whole blocks, each with its full pass.
    """
    stride = sampling.steps_per_block if sampling.cache or ON_GPU else 1
    synchronize = getattr(torch, policy.device.type).synchronize

    def enough(steps):
        if steps <= 1 or (steps - 1) % stride:
            return False
        synchronize()
        return time.perf_counter() - start > patience

    synchronize()
    start = time.perf_counter()
    steps = roll_out(policy, prompts, sampling, enough)
    synchronize()
    return time.perf_counter() - start, steps


def report_peer(report, ours, name, rows, sampling, seconds, timed):
    row = {"peer": name, "rows": rows, "seconds": f"{seconds:.2f}"}
    row |= {"tokens/s": f"{rows * sampling.length / seconds:,.1f}", "timed": timed}
    gains = {" ".join(way): f"{seconds / taken:.2f}×" for (size, *way), taken in ours.items() if size == rows}
    report("Rollout peers, and how many times as fast ours are", row | gains)


@pytest.mark.parametrize("experts", BASELINES)
def test_baseline_samples_the_same_tokens(experts):
    policy = random_policy(llada_moe_config(32, 2), "cpu", torch.float32)
    prompts, sampling = torch.arange(20).view(2, 10), SamplingConfig(length=16, steps=8, block_length=8)
    *_, tokens = baseline_steps(transformers_twin(policy, experts), prompts, policy.mask_id, sampling)
    assert tokens.tolist() == sample(policy, list(prompts), sampling).tokens.tolist()


@pytest.mark.parametrize(("weights", "mode"), WAYS)
@for_each_batch
def test_rollout(subject, weights, mode, rows, prompt_length, sampling, patience, matrix_rate, ours, report):
    """Steps that were not timed are taken to do their products at the same rate as those that were."""
    # A prefix cache's steps shrink from block to block, so its first ones do not stand for the rest.
    if mode == "prefix cache" and patience < math.inf:
        pytest.skip("a prefix cache is only timed whole: set CANVASANNEAL_BENCH_SECONDS to inf")
    policy, config = subject.policy(weights), replace(sampling, cache=MODES[mode])
    evaluated, prompts = (prompts_for(policy, count, prompt_length) for count in (EVALUATED, rows // GROUP))
    roll_out(policy, evaluated, replace(sampling, temperature=0.0), lambda steps: steps == 1, group=1)
    if ON_GPU:  # a step of each size compiles its kernels at first, and is captured the second time
        warm = math.inf if config.cache == "prefix" else 2 * config.steps_per_block + 1
        roll_out(policy, prompts, config, lambda steps: steps == warm)
    taken, steps = time_rollout(policy, prompts, config, patience)
    release_graphs(policy)

    flops = partial(rollout_flops, policy.shape, rows, GROUP, prompt_length, config, subject.lora.rank)
    rate = flops(min(steps, config.steps)) / taken
    ours[rows, weights, mode] = seconds = flops() / rate
    row = {"sampler": f"{weights} {mode}", "rows": rows, "seconds": f"{seconds:.2f}"}
    row["tokens/s"] = f"{rows * config.length / seconds:,.1f}"
    row |= {"needed GFLOP/s": f"{rate / 1e9:,.0f}", "of bf16 matrix rate": f"{rate / matrix_rate:.0%}"}
    row["timed"] = "whole" if steps >= config.steps else f"{steps} of {config.steps} steps"
    if weights == "int8" and (before := ours.get((rows, "bf16", mode))):
        row["× bf16"] = f"{before / seconds:.2f}"
    report("Rollout, with an adapter, after an evaluation", row)


@pytest.mark.parametrize("experts", BASELINES)
@for_each_batch
def test_transformers(subject, experts, rows, prompt_length, sampling, baseline_dtype, ours, effort, report):
    """Its steps all cost the same, so a few are timed and scaled. It is spared the adapter."""
    policy, timed = subject.policy("bf16"), 3 if effort == "full" else 2
    prompts_BP = prompts_for(policy, rows // GROUP, prompt_length).repeat_interleave(GROUP, 0)
    model = transformers_twin(policy, experts, baseline_dtype)
    steps = baseline_steps(model, prompts_BP.to(policy.device), policy.mask_id, sampling)
    seconds = sampling.steps * min(seconds_of(steps.__next__, policy.device) for _ in range(timed))
    name = f"transformers, {experts} experts, {baseline_dtype}"
    report_peer(report, ours, name, rows, sampling, seconds, f"best of {timed} steps")


def test_llama_cpp(subject, prompt_length, sampling, ours, effort, tmp_path, report):
    """Its step is one pass for each row in turn. A model of two layers finds its fastest settings."""
    if ON_GPU or not (folder := os.environ.get("CANVASANNEAL_BENCH_LLAMA_CPP")):
        pytest.skip("on a CPU, set CANVASANNEAL_BENCH_LLAMA_CPP to the folder of llama.cpp's programs")
    peer = llama_cpp.Peer(Path(folder), tmp_path, prompt_length + sampling.length)
    formats = llama_cpp.FORMATS if effort == "full" else ["Q4_0", "Q8_0"]
    trials = peer.seconds(random_policy(llada_moe_config(subject.divisor, 2), "cpu"), formats, repeats=3)
    for (name, flash), seconds in trials.items():
        row = {"format": name, "flash attention": flash, "ms a row": f"{1e3 * seconds:.1f}"}
        report("llama.cpp's settings, on two layers", row)
    name, flash = min(trials, key=trials.get)
    (seconds,) = peer.seconds(subject.policy("bf16"), [name], [flash], repeats=5).values()
    seconds *= FEWEST * sampling.steps
    report_peer(report, ours, f"llama.cpp, {name}", FEWEST, sampling, seconds, "best of 5 passes of a row")


@pytest.mark.parametrize("mode", ["exact", "dual cache"])
@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_profile(subject, weights, mode, prompt_length, sampling, device, report):
    """The first steps, without CUDA graphs. On a GPU the shares are of the time that kernels run."""
    policy, config = subject.policy(weights), replace(sampling, cache=MODES[mode], cuda_graphs=False)
    count = config.steps_per_block if config.cache or ON_GPU else 3
    run = partial(roll_out, policy, prompts_for(policy, FEWEST // GROUP, prompt_length), config)
    run(lambda steps: steps == 1 + ON_GPU)
    # Without Kineto, an op's time on a GPU would include the wait for Python to launch its kernels.
    options = {"use_device": "cuda", "use_kineto": True} if device.type == "cuda" else {}
    with torch.autograd.profiler.profile(**options) as profile:
        wall = seconds_of(partial(run, lambda steps: steps == count), device)
    seconds = Counter()
    for event in profile.function_events:
        if event.cpu_parent is None and event.device_type == torch.autograd.DeviceType.CPU:
            package, _, name = event.name.rpartition("::")
            micros = event.device_time_total if device.type == "cuda" else event.cpu_time_total
            seconds[name if package == "canvasanneal" else "other torch ops"] += micros / 1e6
    if device.type == "cpu":
        seconds["Python between ops"] = wall - seconds.total()
    for name, taken in seconds.most_common():
        row = {"op": name, "ms a step": f"{1e3 * taken / count:.2f}"}
        row["share"] = f"{taken / seconds.total():.1%}"
        report(f"Rollout profile, {weights} {mode}, {FEWEST} rows, {count} steps", row)


@torch.no_grad()
def test_routing(subject, prompt_length, sampling, baseline_dtype, device, report):
    """Both sides must load the experts alike and widely, or the timings compare different work."""
    policy, shape = subject.policy("bf16"), (FEWEST, prompt_length + sampling.length)
    tokens_BW = torch.randint(policy.eos_id, shape, generator=torch.Generator().manual_seed(1)).to(device)
    first_mask = shape[1] - sampling.length // 2
    tokens_BW[:, first_mask:] = policy.mask_id
    twin = transformers_twin(policy, "grouped_mm", baseline_dtype)
    ours, theirs = [[] for _ in policy.layers], []
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[2]))
        for layer, seen in zip(policy.layers, ours, strict=True)
    ]
    for layer in twin.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: theirs.append(args[1].view(*shape, -1)))
    twin.model(tokens_BW)
    for tokens_W in tokens_BW:
        policy.logits(tokens_W)
    for hook in hooks:
        hook.remove()

    def loads(routes):
        return torch.stack(
            [layer.flatten().bincount(minlength=policy.shape.experts) for layer in routes]
        ).float()

    sides = {
        "CanvasAnneal": torch.stack([torch.stack(seen) for seen in ours]),
        "transformers": torch.stack(theirs),
    }
    for name, routes in sides.items():
        load, block = loads(routes), loads(routes[:, :, first_mask : first_mask + sampling.block_length])
        row = {"side": name, "busiest expert / mean": f"{(load.amax(1) / load.mean(1)).mean():.2f}"}
        row["idlest / mean"] = f"{(load.amin(1) / load.mean(1)).mean():.2f}"
        report(
            "Routing, mean over layers",
            row | {"experts that a block uses": f"{(block > 0).sum() / len(block):.1f}"},
        )
    found, expected = map(loads, sides.values())
    torch.testing.assert_close(found, expected, rtol=0.2, atol=min(20, expected.mean().item() / 10))
