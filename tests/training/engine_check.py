"""An engine's promises, checked against autograd and AdamW's formula on every rank of a job."""

from functools import partial

import pytest
import torch

from canvasanneal import distributed, load_model
from canvasanneal.models.joints import stored_views
from canvasanneal.rl.likelihood import one_step_logprobs
from canvasanneal.training.config import OptimizerConfig, RunConfig
from canvasanneal.training.engines.base import WEIGHTS
from canvasanneal.training.engines.choice import plan_engine

MAX_NORM, RATE, DECAY = 0.05, 1e-3, 0.1


def random_loss(seed, policy):
    ids = torch.randint(200, (4, 5 + seed), generator=torch.Generator().manual_seed(seed))
    return -one_step_logprobs(policy, ids[0], ids[1:]).mean()


def check_engine(model, dtype, engine_config):
    optimizer = OptimizerConfig(max_grad_norm=MAX_NORM, weight_decay=DECAY)
    plan = plan_engine(RunConfig(optimizer=optimizer, engine=engine_config), torch.device("cpu"), dtype)
    engine = plan.start(load_model(model, dtype=dtype).requires_grad_())
    oracle = load_model(model, dtype=dtype).requires_grad_()
    last, tolerance = distributed.size() - 1, 1e-5 if dtype == torch.float32 else 2**-7

    def read(kind):
        return torch.cat([engine.read(kind, name).flatten() for name in engine.trained])

    def snapshot():
        return {name: tensor.clone() for name, tensor in engine.state()}

    def mine(losses, owners):
        return [loss for loss, owner in zip(losses, owners, strict=True) if owner == distributed.rank()]

    def check_step(owners):
        losses = [partial(random_loss, seed) for seed in range(len(owners))]
        for name, weight in oracle.named_parameters():
            weight.detach().copy_(engine.read(WEIGHTS, name))
        parts = (torch.autograd.grad(loss(oracle), list(oracle.parameters())) for loss in losses)
        gradient = sum(torch.cat([tensor.flatten().float() for tensor in part]) for part in parts)
        norm = gradient.norm().item()
        assert norm > MAX_NORM
        engine.forget_moments()
        before = read(WEIGHTS)
        assert engine.update(mine(losses, owners), RATE) == pytest.approx(norm, rel=tolerance)
        # From zero, the first moment is a tenth of the clipped gradient, and Adam steps along its sign.
        clipped = read("exp_avg") * 10
        assert (clipped - gradient / norm * MAX_NORM).norm() < tolerance * MAX_NORM
        expected = before * (1 - RATE * DECAY) - RATE * clipped / (clipped.abs() + 1e-8)
        torch.testing.assert_close(read(WEIGHTS), expected, rtol=1e-6, atol=1e-7)

    check_step([0, 0, 0, last])
    saved = snapshot()
    poisoned = [partial(random_loss, 0), lambda policy: random_loss(1, policy) * torch.nan]
    assert not engine.update(mine(poisoned * 2, [0, last, 0, last]), RATE) < torch.inf
    torch.testing.assert_close(snapshot(), saved, rtol=0, atol=0)
    check_step([last, last])  # nothing of the NaN is left, and a rank may have no work

    engine.restore(saved.__getitem__)
    with engine.whole_policy() as policy:
        for name, weight in stored_views(policy).items():
            assert torch.equal(weight, saved[f"{WEIGHTS}/{name}"].to(dtype)), name
    torch.testing.assert_close(snapshot(), saved, rtol=0, atol=0)
    check_step([0])
