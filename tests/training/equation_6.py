"""Eq. 3 to 6 written out naively, and a check of an engine's update against them."""

import copy

import pytest
import torch

from canvasanneal import load_model
from canvasanneal.training.engines.base import WEIGHTS
from tests.training.support import learner, settings


def naive_loss(now, old, reference, prompts, completions, advantages, clip, beta):
    total = 0
    for prompt, group, group_advantages in zip(prompts, completions, advantages, strict=True):
        for completion, advantage in zip(group, group_advantages, strict=True):
            ids = torch.cat([prompt, torch.full_like(completion, now.mask_id)])
            tables = [
                model.logits(ids)[len(prompt) :].double().log_softmax(-1) for model in (now, old, reference)
            ]
            terms = []
            for j, token in enumerate(completion.tolist()):
                score, old_score, reference_score = (table[j, token] for table in tables)
                ratio, gap = (score - old_score).exp(), reference_score - score
                surrogate = min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
                terms.append(surrogate - beta * (gap.exp() - gap - 1))
                if token in now.stop_ids:
                    break
            total = total + sum(terms) / len(terms) / len(group)
    return -total / len(prompts)


def views_at(stage, step):
    return [
        stage.learner.scorer.views(stage.rollouts, group, step) for group in range(stage.config.batch_size)
    ]


def check_update(model, output, engine_settings, beta=0.5):
    """The second round's second update, where the current, old and reference policies all differ."""
    config = settings(
        model,
        output,
        engine=engine_settings,
        updates_per_round=2,
        objective={"kl_weight": beta, "clip": 0.05},
        optimizer={"max_grad_norm": 1e9, "learning_rate": 3e-3},
        sampling={"temperature": 2.0},  # so that completions end at different lengths
        evaluate=False,
    )
    reference = load_model(model)

    def snapshot():
        policy = copy.deepcopy(reference)
        policy.load_state_dict({name: engine.read(WEIGHTS, name) for name in engine.trained})
        return policy

    with learner(config) as (stage, engine):
        stage.step()
        stage.step()
        old = snapshot()
        stage.step()
        now = snapshot().requires_grad_()
        engine.forget_moments()
        metrics = stage.step().metrics
        # From zero, Adam's first moment is (1 - β1) times the gradient.
        found = torch.cat([engine.read("exp_avg", name).flatten() for name in engine.trained]) / (1 - 0.9)

    targets, advantages = stage.rollouts.tokens_BGN, stage.rollouts.advantages_BG
    assert len(stage.rollouts.live_BGN.sum(-1).unique()) > 1 and metrics["clip_fraction"] > 0
    prompts = [torch.from_numpy(view.contexts[0]) for (view,) in views_at(stage, 4)]
    assert any((prompt == now.mask_id).any() for prompt in prompts)
    loss = naive_loss(now, old, reference, prompts, targets, advantages, 0.05, beta)
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(now.parameters()))])
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-7)
    assert metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-4)
    assert (found - expected).norm() < 1e-4 * expected.norm()
