"""Whole updates under the trajectory objective, against a naive replay of every state."""

import copy

import pytest
import torch

from canvasanneal import load_model
from canvasanneal.errors import InputError
from canvasanneal.training.engines.base import WEIGHTS
from tests.models.checkpoints import write_checkpoint
from tests.rl.naive import replay
from tests.training import naive_objectives as naive
from tests.training.equation_6 import views_at
from tests.training.support import (
    assert_identical,
    assert_same_training,
    learner,
    rows,
    run,
    settings,
    terminated_at,
)
from tests.training.test_objectives import by_checksum, graded_by, guided_by

CASES = {
    "every state": ({"states": None}, {}),
    "sampled states, scaled, by tokens": ({"states": 2, "scale_advantages": True, "average": "tokens"}, {}),
    "merged states": ({"states": 2, "thinning": "merge"}, {"guidance": guided_by("igpo")}),
    "cached": ({"correction": 1.01}, {"sampling": {"cache": "dual"}, "engine": {"micro_batch_tokens": 1}}),
    "cached, uncorrected": ({"correction": None}, {"sampling": {"cache": "prefix"}}),
    "minibatches": ({"average": "tokens"}, {"minibatches": 2, "batch_size": 3}),
    "blocks": (
        {"states": None},
        {"guidance": {"name": "adaptive"}, "sampling": {"length": 13, "tokens_per_step": 1}},
    ),
}


def naive_update(stage, policies):
    """The second update's loss, and its mean gap between the old policy and the sampler."""
    config, objective, rollouts = stage.config, stage.config.objective, stage.rollouts
    losses, lengths, gaps = [], [], []
    for b, ([view], start) in enumerate(zip(views_at(stage, 2), rollouts.starts, strict=True)):
        rewards = rollouts.rewards_BG[b]
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4 if objective.scale_advantages else 1)
        for g, (tokens, steps) in enumerate(
            zip(rollouts.tokens_BGN[b], rollouts.commit_step_BGN[b], strict=True)
        ):
            if config.minibatches > 1 and 2 * (b * config.group_size + g) < rollouts.rewards_BG.numel():
                continue
            merges = objective.thinning == "merge"
            order = torch.from_numpy(view.order_GN[g]) if merges else steps
            now, old, reference = (replay(p.logits, p, start.prompt, tokens, order, 2.0) for p in policies)
            live = (rollouts.live_BGN[b, g] & (steps >= 0)).nonzero()[:, 0].tolist()
            scored, terms = [j for j in live if view.scored_GN[g, j]], []
            assert len(set(order[scored].tolist())) == min(
                objective.states or 99, len(set(steps[live].tolist()))
            )
            for j in scored:
                weight = 1.0
                in_whole_block = j < len(tokens) - (len(start.prompt) + len(tokens)) % (
                    policies[0].block_size or 1
                )
                if in_whole_block and steps[j] == steps[order == order[j]].min():
                    gaps.append(old[j] - rollouts.logprobs_BGN[b, g, j])
                    weight = min(gaps[-1].exp(), objective.correction) if objective.correction else 1.0
                gain = naive.clipped((now[j] - old[j]).exp(), advantages[g] * weight, objective)
                terms.append(objective.kl_weight * naive.k3(reference[j] - now[j]) - gain)
            losses.append(naive.mean(terms))
            lengths.append(len(live) if objective.average == "tokens" else 1)
    return sum(loss * n for loss, n in zip(losses, lengths, strict=True)) / sum(lengths), torch.stack(gaps)


@pytest.mark.parametrize("case", CASES)
def test_an_update_follows_the_formula(warm, tmp_path, case):
    if case == "blocks":
        write_checkpoint(warm := tmp_path / "sdar", "sdar", tokenizer=True)
    objective, changes = CASES[case]
    usual = {
        "objective": {
            "name": "trajectory",
            "kl_weight": 0.5,
            "clip": 0.02,
            "clip_high": 0.06,
            "thinning": "sample",
        },
        "optimizer": {"max_grad_norm": 1e9, "learning_rate": 3e-3},
        "sampling": {"temperature": 2.0, "steps": 8},
        "curriculum": {"p_pure": 0.2},
        "batch_size": 4,
        "group_size": 3,
        "evaluate": False,
    }
    config, reference = (
        settings(warm, tmp_path / "run", usual, changes, objective=objective),
        load_model(warm),
    )

    def snapshot():
        policy = copy.deepcopy(reference)
        policy.load_state_dict({key: engine.read(WEIGHTS, key) for key in engine.trained})
        return policy

    with learner(config) as (stage, engine), graded_by(by_checksum):
        engine.trained["norm.weight"].detach().mul_(1.1)  # so that the old policy is not the reference
        old = snapshot()
        stage.step()
        now = snapshot().requires_grad_()
        engine.forget_moments()
        metrics = stage.step().metrics
        found = torch.cat([engine.read("exp_avg", key).flatten() for key in engine.trained]) / (1 - 0.9)
    assert stage.rollouts.teacher_BGN.any() and metrics["clip_fraction"] > 0

    loss, gaps = naive_update(stage, (now, old, reference))
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(now.parameters()))])
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert metrics["sampler_gap"] == pytest.approx(gaps.abs().mean().item(), abs=1e-5)
    assert gaps.max() > 0.02 if "cached" in case else gaps.abs().max() < 1e-4


def test_micro_batches_and_a_restart_in_the_middle_of_a_round_change_nothing(warm, tmp_path):
    changes = {
        "objective": {"name": "trajectory", "states": 2},
        "sampling": {"cache": "dual"},
        "minibatches": 2,
    }
    run(warm, tmp_path / "whole", changes)
    with terminated_at(2):
        run(warm, tmp_path / "cut", changes)
    run(warm, tmp_path / "cut", changes, resume=True)
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    run(warm, tmp_path / "small", changes, engine={"micro_batch_tokens": 50})
    assert_same_training(tmp_path / "small", tmp_path / "whole")
    assert all(row["sampler_gap"] > 0 for row in rows(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"minibatches": 3}, "multiple of minibatches 3"),
        ({"minibatches": 24, "updates_per_round": 24}, "exceeds a round's completions"),
        ({"objective": {"name": "trajectory", "states": 0}}, "objective.states must be positive"),
    ],
)
def test_refusals(warm, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        run(warm, tmp_path, changes)
