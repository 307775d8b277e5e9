"""An update against a d1-style one, in time and memory, and memory over a long run."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from benches.learner_baseline import BaselineLearner
from benches.rollout_model import llada_moe_config, random_policy
from canvasanneal.models.config import LoraConfig
from canvasanneal.models.joints import stored_factors
from canvasanneal.models.lora import init_adapter
from canvasanneal.rl.config import RatioConfig
from canvasanneal.training.config import TrainConfig
from canvasanneal.training.engines.base import twin
from canvasanneal.training.engines.plain import TorchEngine
from canvasanneal.training.grpo.learner import Learner
from tests.rl.groups import rollouts_of

GROUP = 6
BASELINES = {"d1-style, eager experts": "eager", "d1-style, grouped_mm": "grouped_mm"}


def random_rollouts(policy, groups, prompt, length):
    """Every token is live and every row has an advantage, so no work is skipped."""
    generator = torch.Generator().manual_seed(0)
    prompts_BP = torch.randint(policy.eos_id, (groups, prompt), generator=generator)
    tokens_BGN = torch.randint(policy.eos_id, (groups, GROUP, length), generator=generator)
    rewards_BG = torch.linspace(-1, 1, GROUP).repeat(groups, 1)
    advantages = {"advantages_BG": rewards_BG, "advantages_BGN": rewards_BG[..., None].expand_as(tokens_BGN)}
    return rollouts_of(prompts_BP, tokens_BGN, rewards_BG=rewards_BG, verdicts_BG=rewards_BG, **advantages)


def rows_of(rollouts, device):
    prompts = torch.stack([start.prompt for start in rollouts.starts]).repeat_interleave(GROUP, dim=0)
    rows = prompts, rollouts.tokens_BGN.flatten(0, 1), rollouts.advantages_BG.flatten()
    return [part.to(device) for part in rows]


class OurLearner:
    """What a training run does with a round of rollouts."""

    def __init__(self, policy, config):
        self.config, self.engine = config, TorchEngine(policy, config.optimizer)
        blank = {name: torch.zeros_like(factor) for name, factor in self.engine.trained.items()}
        self.learner = Learner(config, policy)
        self.learner.scorer.reference = twin(policy, blank)

    def first_moments(self):
        return {name: self.engine.read("exp_avg", name) for name in self.engine.trained}

    def learn(self, rollouts):
        with self.engine.whole_policy() as policy:
            rollouts = self.learner.scorer.with_frozen_scores(policy, rollouts)
        for step in self.config.steps_of(0):
            self.learner.update(self.engine, step, rollouts)


@pytest.mark.parametrize("experts", BASELINES.values())
def test_baseline_makes_the_same_update(experts):
    objective = RatioConfig(kl_weight=0.5, prompt_mask_rate=0)
    config = TrainConfig(
        batch_size=2, updates_per_round=1, lora=LoraConfig(rank=4, alpha=8), objective=objective
    )
    policy = random_policy(llada_moe_config(32, 2), "cpu", torch.float32)
    theirs, rollouts = BaselineLearner(policy, experts, config), random_rollouts(policy, 2, 8, 16)
    init_adapter(policy, config.lora, seed=0)
    generator = torch.Generator().manual_seed(0)
    for factor, same in zip(stored_factors(policy).values(), theirs.trained.values(), strict=True):
        same.data.copy_(factor.data.normal_(std=0.1, generator=generator))
    ours = OurLearner(policy, config)
    ours.learn(rollouts)
    theirs.update(*rows_of(rollouts, "cpu"))
    found = torch.cat([value.flatten() for value in stored_factors(policy, ours.first_moments()).values()])
    expected = torch.cat(
        [theirs.optimizer.state[each]["exp_avg"].flatten() for each in theirs.trained.values()]
    )
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_update(device, effort, baseline_dtype, race, peak_bytes, report):
    """Ours is a whole round, over its updates. A baseline's updates all cost the same, so one is timed."""
    divisor = 32 if effort == "smoke" else 4 if device.type == "cpu" else 1
    policy = random_policy(llada_moe_config(divisor, 2 if effort == "smoke" else 16), device)
    sizes = (8, 32) if effort == "smoke" else (200, 256)
    rollouts = random_rollouts(policy, 2 if device.type == "cuda" else 1, *sizes)
    config = TrainConfig(lora=LoraConfig(rank=128 // divisor, alpha=64 / divisor))
    config = replace(
        config, batch_size=len(rollouts.starts), sampling=replace(config.sampling, length=sizes[1])
    )
    runs, peaks = {}, {}

    def enter(name, start):
        """Memory includes the optimizer's state. This first call also warms the contender up."""
        peaks[name] = peak_bytes(lambda: runs.setdefault(name, start())())

    for name, experts in BASELINES.items():
        learner = BaselineLearner(policy, experts, config, baseline_dtype)
        enter(name, lambda learner=learner: partial(learner.update, *rows_of(rollouts, device)))
    init_adapter(policy, config.lora, seed=0)
    enter("CanvasAnneal", lambda: partial(OurLearner(policy, config).learn, rollouts))

    seconds = race(runs, rounds=1 if effort != "full" else 10 if device.type == "cuda" else 2, warmup=0)
    seconds["CanvasAnneal"] /= config.updates_per_round
    fastest, leanest = (min(figures[name] for name in BASELINES) for figures in (seconds, peaks))
    for name in runs:
        row = {"Learner": name, "dtype": baseline_dtype if name in BASELINES else policy.dtype}
        row |= {"s an update": f"{seconds[name]:.3f}"}
        row |= {"× the faster baseline": f"{fastest / seconds[name]:.1f}"}
        row |= {"MB beyond the weights": f"{peaks[name] / 1e6:,.0f}", "share": f"{peaks[name] / leanest:.2f}"}
        title = f"Update of {len(rollouts.starts) * GROUP} rows, LLaDA-MoE at 1/{divisor} width, LoRA"
        report(title, row)
    if effort != "smoke" and device.type == "cpu":
        assert fastest / seconds["CanvasAnneal"] >= 6 and peaks["CanvasAnneal"] <= leanest / 4


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_memory_stays_flat(tmp_path, effort, report, engine):
    rounds = {"full": 500, "quick": 150, "smoke": 5}[effort]
    command = [sys.executable, "-m", "benches.long_run", tmp_path, engine, str(rounds)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    readings = torch.tensor(json.loads(output.splitlines()[-1])) / 1e6
    fifths = readings.view(5, -1, 2).amax(dim=1)
    row = {"Engine": engine, "process": " ".join(f"{size:.0f}" for size in fifths[:, 0])}
    if fifths[:, 1].any():
        row["GPU"] = " ".join(f"{size:.0f}" for size in fifths[:, 1])
    report(f"Peak MB in each fifth of {rounds} rounds", row)
    if effort != "smoke":
        assert (fifths[-1] <= 1.01 * fifths[1]).all()
