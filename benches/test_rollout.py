"""Whole rollouts in tokens a second, against the usual loop on transformers, and where their time goes."""

from collections import Counter
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch

from benches.rollout_baseline import baseline_steps
from benches.rollout_model import llada_moe_config, random_policy, rollout_flops, transformers_twin
from benches.step_inputs import seconds_of
from canvasanneal import sample
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.runner import release_graphs

GROUP = 6
ROWS = [12, 96] if torch.cuda.is_available() else [6]
MODES = {"exact": None, "prefix cache": "prefix", "dual cache": "dual"}
# transformers' "batched_mm" copies an expert's weights for each token: terabytes at these sizes.
BASELINES = {"baseline, eager": "eager", "baseline, grouped_mm": "grouped_mm"}


@pytest.fixture(scope="module")
def policy(device, effort):
    config = (
        llada_moe_config(32, 2) if effort == "smoke" else llada_moe_config(4 if device.type == "cpu" else 1)
    )
    model = random_policy(config, device)
    yield model
    release_graphs(model)


@pytest.fixture(scope="module")
def sampling(effort):
    if effort == "smoke":
        return SamplingConfig(length=16, steps=8, block_length=8, temperature=0.9)
    return SamplingConfig(length=256, steps=128, block_length=32, temperature=0.9)


@pytest.fixture
def prompts(policy, effort, rows):
    shape = rows // GROUP, 8 if effort == "smoke" else 200
    return torch.randint(policy.eos_id, shape, generator=torch.Generator().manual_seed(0))


def block_steps(sampling):
    return sampling.steps * sampling.block_length // sampling.length


def first_steps(policy, prompts, sampling, count):
    with Batcher(policy, sampling, len(prompts) * GROUP, prompts.shape[1] + sampling.length) as batcher:
        for key, prompt in enumerate(prompts):
            batcher.add(prompt, group_size=GROUP, key=key)
        for _ in range(count):
            batcher.step()


@pytest.mark.parametrize("experts", BASELINES.values())
def test_baseline_samples_the_same_tokens(experts):
    policy = random_policy(llada_moe_config(32, 2), "cpu", torch.float32)
    prompts, sampling = torch.arange(20).view(2, 10), SamplingConfig(length=16, steps=8, block_length=8)
    *_, tokens = baseline_steps(transformers_twin(policy, experts), prompts, policy.mask_id, sampling)
    assert tokens.tolist() == sample(policy, list(prompts), **asdict(sampling)).tokens.tolist()


@pytest.mark.parametrize("rows", ROWS)
def test_rollout(policy, prompts, rows, sampling, matrix_rate, device, effort, report):
    """Ours are whole rollouts. A baseline's steps all cost the same, so a few are timed and scaled."""
    prompts_BP = prompts.repeat_interleave(GROUP, 0).to(device)
    timed_steps = 5 if effort == "full" else 2
    seconds = {}
    for name, experts in BASELINES.items():
        steps = baseline_steps(transformers_twin(policy, experts), prompts_BP, policy.mask_id, sampling)
        next(steps)
        seconds[name] = sampling.steps * min(seconds_of(steps.__next__, device) for _ in range(timed_steps))

    settings = {name: replace(sampling, cache=cache) for name, cache in MODES.items()}
    if effort == "quick" and (rows > ROWS[0] or device.type == "cpu"):
        del settings["prefix cache"]
    for name, config in settings.items():
        rollout = partial(sample, policy, list(prompts), group_size=GROUP, **asdict(config))
        if device.type == "cuda":
            rollout()  # compiles the kernels and captures the graphs
        seconds[name] = seconds_of(rollout, device)
        release_graphs(policy)

    for name, taken in seconds.items():
        row = {"sampler": name, "rows": rows, "seconds": f"{taken:.2f}"}
        row["tokens/s"] = f"{rows * sampling.length / taken:,.1f}"
        row |= {f"× {experts}": f"{seconds[baseline] / taken:.2f}" for baseline, experts in BASELINES.items()}
        if name in settings:
            rate = rollout_flops(policy.shape, rows, GROUP, prompts.shape[1], settings[name]) / taken
            row |= {"needed GFLOP/s": f"{rate / 1e9:,.0f}", "of matrix rate": f"{rate / matrix_rate:.0%}"}
        row["timed"] = "whole" if name in settings else f"best of {timed_steps} steps × {sampling.steps}"
        report("Rollout", row)


@pytest.mark.parametrize("rows", ROWS[:1])
@pytest.mark.parametrize("mode", ["exact", "dual cache"])
def test_profile(policy, prompts, rows, sampling, mode, device, report):
    """The first block, without CUDA graphs. On a GPU the shares are of the time that kernels run."""
    config = replace(sampling, cache=MODES[mode], cuda_graphs=False)
    first_steps(policy, prompts, config, 2)
    # Without Kineto, an op's time on a GPU would include the wait for Python to launch its kernels.
    options = {"use_device": "cuda", "use_kineto": True} if device.type == "cuda" else {}
    with torch.autograd.profiler.profile(**options) as profile:
        wall = seconds_of(partial(first_steps, policy, prompts, config, block_steps(config)), device)
    seconds = Counter()
    for event in profile.function_events:
        if event.cpu_parent is None and event.device_type == torch.autograd.DeviceType.CPU:
            package, _, name = event.name.rpartition("::")
            micros = event.device_time_total if device.type == "cuda" else event.cpu_time_total
            seconds[name if package == "canvasanneal" else "other torch ops"] += micros / 1e6
    if device.type == "cpu":
        seconds["Python between ops"] = wall - seconds.total()
    for name, taken in seconds.most_common():
        row = {"op": name, "ms a step": f"{1e3 * taken / block_steps(config):.2f}"}
        report(f"Rollout profile, {mode}, {rows} rows", row | {"share": f"{taken / seconds.total():.1%}"})


@pytest.mark.parametrize("rows", ROWS[:1])
@torch.no_grad()
def test_routing(policy, prompts, rows, sampling, device, report):
    """Both sides must load the experts alike and widely, or the timings compare different work."""
    shape = rows, prompts.shape[1] + sampling.length
    tokens_BW = torch.randint(policy.eos_id, shape, generator=torch.Generator().manual_seed(1)).to(device)
    first_mask = shape[1] - sampling.length // 2
    tokens_BW[:, first_mask:] = policy.mask_id
    twin = transformers_twin(policy, "grouped_mm")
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
    torch.testing.assert_close(*map(loads, sides.values()), rtol=0.2, atol=20)
