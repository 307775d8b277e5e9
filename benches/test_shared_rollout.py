"""What causal rollouts and shared passes save on the converted SmolLM2, in groups of 8 on Countdown.

Set CANVASANNEAL_BENCH_MODEL to the result of the README's SFT. Without it, the model is converted on the spot
and not trained, so that its replies fill the canvas and part at once: the case with the least to share.
"""

import os
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.prompts import encode_problems
from canvasanneal.sampling.block_schedule import BlockSchedule
from canvasanneal.sampling.schedule import Schedule
from canvasanneal.tasks.config import PromptConfig, TaskConfig
from canvasanneal.tasks.loading import build_task

SMOLLM, LENGTH, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 8


def unshared(rollout):
    """The baseline. A group shares only its first pass, and every step runs the token before its block and
    all of that block, even a lone mask."""

    def advance(self, left_S, original=BlockSchedule.advance):
        stored_S = np.maximum(self.block_start() - self.shift, 0)
        done = original(self, left_S)
        self.stored_S = stored_S
        return done

    def window(self, block_S):
        return self.stored_S * (self.left_S > 0), block_S + self.block_length

    with ExitStack() as stack:
        stack.enter_context(
            patch.object(Schedule, "regroup", lambda self, slots, _: self._lead(slots, slots))
        )
        stack.enter_context(patch.multiple(BlockSchedule, advance=advance, _window=window))
        return rollout()


@pytest.mark.parametrize("causal", [True, False])
def test_against_a_pass_for_each_row(causal, device, baseline_dtype, effort, race, report):
    path = os.environ.get("CANVASANNEAL_BENCH_MODEL", SMOLLM)
    load = partial(ca.load_model, path, device, baseline_dtype, convert=True, bare_prompts=True)
    try:
        model = load()
    except InputError as error:
        pytest.skip(f"{path} cannot be loaded: {error}")
    if not model.has_causal_text:
        pytest.skip(f"{path} was not converted from an autoregressive checkpoint")
    task = build_task(TaskConfig("countdown", brief=True))
    examples = task.generate("eval")[: {"full": 4 if path == SMOLLM else 16, "quick": 2, "smoke": 1}[effort]]
    prompts = [problem.prompt for problem in encode_problems(examples, task, model, LENGTH, PromptConfig())]
    settings = {"temperature": 1.0, "group_size": GROUP, "tokens_per_step": 1, "stop_early": True}
    contenders = {
        "unshared": partial(
            unshared,
            partial(ca.sample, load(block_size=1) if causal else model, prompts, length=LENGTH, **settings),
        ),
        "ours": partial(ca.sample, model, prompts, length=LENGTH, causal=causal, **settings),
    }
    drawn = {}
    seconds = race(
        {name: lambda name=name: drawn.update({name: contenders[name]().tokens}) for name in contenders},
        rounds=3 if device.type == "cuda" else 1,
        warmup=device.type == "cuda",
    )
    same = np.mean((drawn["ours"] == drawn["unshared"]).all(1).tolist())
    row = {"rollouts": "causal, against blocks of 1" if causal else f"blocks of {model.block_size}"}
    row |= {f"{name} s": f"{taken:.2f}" for name, taken in seconds.items()}
    row |= {"×": f"{seconds['unshared'] / seconds['ours']:.2f}", "same replies": f"{same:.0%}"}
    state = "untrained" if path == SMOLLM else "trained"
    report(f"Shared passes, {state} model, {len(prompts)} groups of {GROUP}, {baseline_dtype}", row)
