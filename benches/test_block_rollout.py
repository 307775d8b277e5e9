"""Exact rollouts of block models: SDAR against its own loop on transformers, and LLaDA2 beside LLaDA-MoE."""

from functools import partial

import pytest
import torch

from benches.block_models import llada2_config, sdar_config, sdar_flops, sdar_twin
from benches.rollout_baseline import sdar_blocks
from benches.rollout_model import llada_moe_config, random_policy
from benches.step_inputs import seconds_of
from canvasanneal import sample
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.runner import release_graphs

GROUP = 6
# JetEngine's published rate for SDAR-4B is at 128 rows.
BATCHES = [(4, GROUP), (16, 8)] if torch.cuda.is_available() else [(4, GROUP)]


@pytest.fixture
def build(device, effort):
    size = (32, 2) if effort == "smoke" else (4 if device.type == "cpu" else 1,)
    return lambda config: random_policy(config(*size), device)


@pytest.fixture
def sampling(effort):
    return SamplingConfig(length=32 if effort == "smoke" else 256, tokens_per_step=2, temperature=0.9)


def prompts_for(policy, count, effort):
    shape = count, 8 if effort == "smoke" else 200
    return torch.randint(policy.eos_id, shape, generator=torch.Generator().manual_seed(0))


def seated(policy, prompts, group, sampling):
    batcher = Batcher(policy, sampling, len(prompts) * group, prompts.shape[1] + sampling.length)
    for key, prompt in enumerate(prompts):
        batcher.add(prompt, group_size=group, key=key)
    return batcher


def time_rollout(policy, prompts, group, sampling):
    rollout = partial(sample, policy, list(prompts), sampling, group_size=group)
    if policy.device.type == "cuda":
        rollout()  # compiles the kernels and captures the graphs
    seconds = seconds_of(rollout, policy.device)
    release_graphs(policy)
    return seconds


def speed(name, rows, sampling, seconds):
    rate = f"{rows * sampling.length / seconds:,.1f}"
    return {"sampler": name, "rows": rows, "seconds": f"{seconds:.2f}", "tokens/s": rate}


def test_the_baseline_samples_the_same_tokens():
    policy = random_policy(sdar_config(32, 2), "cpu", torch.float32)
    prompts, sampling = torch.arange(24).view(2, 12), SamplingConfig(length=16, tokens_per_step=2).fitted(4)
    *_, tokens = sdar_blocks(sdar_twin(policy, torch.float32), prompts, policy.mask_id, sampling)
    assert tokens.tolist() == sample(policy, list(prompts), sampling).tokens.tolist()


@pytest.mark.parametrize(("count", "group"), BATCHES)
def test_sdar(build, sampling, count, group, matrix_rate, device, effort, report):
    """Whole rollouts, with no early stop. The baseline takes the dtype that a trial finds faster."""
    policy, rows = build(sdar_config), count * group
    prompts, sampling = prompts_for(policy, count, effort), sampling.fitted(policy.block_size)
    prompts_BP = prompts.repeat_interleave(group, 0).to(device)

    def trial(dtype):
        blocks = sdar_blocks(sdar_twin(policy, dtype), prompts_BP[:, :8], policy.mask_id, sampling)
        next(blocks)
        return min(seconds_of(blocks.__next__, device) for _ in range(2))

    dtype = min((torch.bfloat16, torch.float32), key=trial)
    blocks = sdar_blocks(sdar_twin(policy, dtype), prompts_BP, policy.mask_id, sampling)
    theirs = seconds_of(partial(list, blocks), device)
    ours = time_rollout(policy, prompts, group, sampling)
    rate = sdar_flops(policy.shape, rows, group, prompts.shape[1], sampling) / ours
    report("Block rollout, SDAR-4B", speed(f"SDAR's loop, {dtype}", rows, sampling, theirs))
    gains = {
        "× baseline": f"{theirs / ours:.2f}",
        "needed GFLOP/s": f"{rate / 1e9:,.0f}",
        "of matrix rate": f"{rate / matrix_rate:.0%}",
    }
    report("Block rollout, SDAR-4B", speed("exact", rows, sampling, ours) | gains)


@pytest.mark.parametrize("group", [1, GROUP, 4 * GROUP])
def test_cache_memory(sampling, group, effort, report):
    """Cells do not depend on the model's size, so a tiny one is used."""
    policy = random_policy(sdar_config(32, 1), "cpu")
    prompts = prompts_for(policy, 2, effort)
    with seated(policy, prompts, group, sampling) as batcher:
        batcher.step()
        cells = batcher._state.cache.shape[2]
    distinct, unshared = prompts.numel() + 2 * group * sampling.length, prompts.shape[1] + sampling.length
    row = {"group": group, "cells": cells, "distinct tokens": distinct, "rows × width": 2 * group * unshared}
    report("Block cache, 2 prompts", row)
    assert cells == distinct + 1


@pytest.mark.parametrize(("count", "group"), BATCHES[:1])
def test_llada2_beside_llada_moe(build, sampling, count, group, device, effort, report):
    """LLaDA-MoE's steps all cost about the same, so a few are timed and scaled."""
    policy, rows, steps = build(llada_moe_config), count * group, sampling.length // sampling.tokens_per_step
    with seated(policy, prompts_for(policy, count, effort), group, sampling) as batcher:
        before = steps * min([seconds_of(batcher.step, device) for _ in range(4)][1:])
    release_graphs(policy)
    policy = build(llada2_config)
    after = time_rollout(policy, prompts_for(policy, count, effort), group, sampling)
    title = "Block rollout, LLaDA2-mini"
    report(title, speed("LLaDA-MoE", rows, sampling, before) | {"timed": f"best of 3 steps × {steps}"})
    report(
        title, speed("LLaDA2-mini", rows, sampling, after) | {"timed": "whole", "×": f"{before / after:.1f}"}
    )
