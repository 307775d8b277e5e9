"""Rollouts from the curriculum's canvases, on which rows fall out of step, with their CUDA graph captures."""

from dataclasses import asdict, replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benches.block_models import llada2_config, sdar_config
from benches.rollout_model import llada_moe_config, random_policy
from benches.step_inputs import seconds_of
from canvasanneal import sample
from canvasanneal.models.quantization import quantize_policy
from canvasanneal.rl.canvas import make_canvas
from canvasanneal.rl.curriculum import Curriculum
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.runner import GraphRunner, release_graphs, runner_name

GROUP, ROUNDS, MOST_CAPTURES = 6, 4, 120
# Each model's config, layers on a GPU, weights, and settings. LLaDA2-mini's 20 layers would take 30 GiB.
CASES = {
    "SDAR-4B, int8": (sdar_config, 36, "int8", {"tokens_per_step": 1, "stop_early": True}),
    "SDAR-4B, bf16": (sdar_config, 36, "bf16", {"tokens_per_step": 1, "stop_early": True}),
    "LLaDA2-mini's first 10 layers": (llada2_config, 10, "bf16", {"stop_early": True}),
    "LLaDA-MoE, dual cache": (llada_moe_config, 16, "bf16", {"cache": "dual"}),
}


def round_inputs(policy, groups, length, progress, random):
    """Prompts of 35 to 80% of the canvas's length, and canvases from traces of a third of it or more."""

    def text(least, most):
        size = int(random.uniform(least, most) * length)
        return torch.from_numpy(random.integers(policy.eos_id - 1, size=size) | 1)  # end tokens are even

    ratios = [Curriculum().mask_ratio(progress, random) for _ in range(groups)]
    canvases = [make_canvas(text(0.33, 1), length, ratio, policy.mask_id) for ratio in ratios]
    return [text(0.35, 0.8) for _ in ratios], canvases


@pytest.mark.parametrize("case", CASES)
def test_curriculum_rounds(case, device, effort, report):
    """The first round also compiles and tunes the kernels."""
    config, layers, weights, settings = CASES[case]
    is_whole = device.type == "cuda" and effort != "smoke"
    divisor, groups, length = (1, 16, 256) if is_whole else (32, 2, 32)
    policy = random_policy(config(divisor, layers if is_whole else 2), device)
    policy = quantize_policy(policy) if weights == "int8" else policy
    # Random weights draw tokens about evenly, so with these a reply ends after about a canvas's length.
    policy.stop_ids = (policy.eos_id, *range(0, policy.eos_id, length))
    sampling, random = (
        replace(SamplingConfig(length, length // 2, temperature=0.9), **settings),
        np.random.default_rng(0),
    )

    with patch.object(GraphRunner, "_capture", autospec=True, side_effect=GraphRunner._capture) as capture:
        for number in range(ROUNDS):
            prompts, canvases = round_inputs(policy, groups, length, number / ROUNDS, random)
            rollout = partial(
                sample, policy, prompts, canvases=canvases, group_size=GROUP, **asdict(sampling)
            )
            before, drawn = capture.call_count, []
            seconds = seconds_of(lambda: drawn.append(rollout()), device)  # noqa: B023
            given = torch.stack(canvases).repeat_interleave(GROUP, 0)
            assert torch.equal(drawn[0].tokens == given, given != policy.mask_id)
            tokens = int((drawn[0].logprobs < 0).sum())
            row = {"model": case, "round": number + 1, "seconds": f"{seconds:.2f}"}
            row |= {"tokens drawn/s": f"{tokens / seconds:,.0f}", "captures": capture.call_count - before}
            report(f"Curriculum rounds, {groups * GROUP} rows, at 1/{divisor} width", row)
    release_graphs(policy)
    if runner_name(policy, sampling) == "cuda graphs":
        assert 0 < capture.call_count <= MOST_CAPTURES
