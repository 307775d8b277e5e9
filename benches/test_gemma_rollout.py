"""Rollouts of DiffusionGemma at a quarter of its width, against transformers' own `generate`.

Random weights never settle, so both sides take every step. The real model takes about 12 a canvas.
"""

from functools import partial

import pytest
import torch

from benches.block_models import gemma_config
from benches.gemma_model import gemma_twin, random_gemma
from benches.step_inputs import seconds_of
from canvasanneal import sample
from canvasanneal.sampling.runner import release_graphs

pytest.importorskip("transformers.models.diffusion_gemma")

EXPERTS = "eager", "grouped_mm"
PROMPT = 200


def build(device, divisor, layers, vocabulary, dtype=torch.bfloat16):
    config = gemma_config(divisor, layers)
    config["text_config"]["vocab_size"] = vocabulary
    return random_gemma(config, device, dtype)


def generate(twin, prompt, rows, steps):
    """One canvas for each row. Its tokens per forward pass show that it took every step."""
    size = twin.config.canvas_length
    output = twin.generate(prompt.repeat(rows, 1), max_new_tokens=size, max_denoising_steps=steps)
    assert output.tokens_per_forward.tolist() == pytest.approx([size / steps] * rows)


def roll_out(policy, prompt, rows, steps):
    """The same, with the record of each step that RL needs. It shows that every step was taken."""
    options = {"length": policy.block_size, "steps_per_canvas": steps, "temperature": 1.0}
    samples = sample(policy, [prompt], group_size=rows, **options)
    assert [len(writes.step_K) for writes in samples.writes] == [steps] * rows


@pytest.mark.parametrize("experts", EXPERTS)
def test_the_baseline_is_the_same_model(experts):
    policy, ids = build("cpu", 44, 6, 300, torch.float32), torch.arange(2, 270)
    theirs = gemma_twin(policy, experts, torch.float32)(
        input_ids=ids[None, :12], decoder_input_ids=ids[None, 12:]
    )
    torch.testing.assert_close(policy.logits(ids, open_from=12)[12:], theirs.logits[0], rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("vocabulary", "rows", "steps"), [(65_536, 4, 4), (262_144, 2, 3)], ids=["quarter", "whole vocabulary"]
)
def test_gemma(vocabulary, rows, steps, baseline_dtype, device, effort, report):
    """The head is a third of the products, as in the real model, or with the whole vocabulary two thirds."""
    divisor, layers, vocabulary = (44, 1, 300) if effort == "smoke" else (4, 30, vocabulary)
    rows, steps = (6 * rows, 12) if device.type == "cuda" else (rows, steps)
    prompt = torch.randint(2, 300, (PROMPT,), generator=torch.Generator().manual_seed(0))

    def trial(experts):
        twin = gemma_twin(build(device, divisor, 1, 300), experts, baseline_dtype)
        return min(seconds_of(partial(generate, twin, prompt.to(device), rows, 1), device) for _ in range(2))

    experts, policy = min(EXPERTS, key=trial), build(device, divisor, layers, vocabulary)
    twin = gemma_twin(policy, experts, baseline_dtype)
    calls = {
        f"transformers, {experts} experts, {baseline_dtype}": partial(generate, twin, prompt.to(device)),
        f"exact, {policy.dtype}": partial(roll_out, policy, prompt),
    }
    seconds = []
    for name, call in calls.items():
        if device.type == "cuda":
            call(rows, steps)  # compiles the kernels and captures the graphs
        seconds.append(seconds_of(partial(call, rows, steps), device))
        row = {"sampler": name, "vocabulary": f"{vocabulary:,}", "rows": rows, "steps": steps}
        row |= {"seconds": f"{seconds[-1]:.2f}", "× baseline": f"{seconds[0] / seconds[-1]:.2f}"}
        report("Rollout, DiffusionGemma at a quarter of its width", row)
    release_graphs(policy)
