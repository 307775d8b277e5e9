"""Learning from a sampler that edits, against one plain forward for each state that its writes lead to."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.training.engines.base import WEIGHTS
from tests.models.checkpoints import random_ids, write_checkpoint
from tests.sampling.test_editing import EDITING, listed
from tests.training import naive_objectives as naive
from tests.training.support import assert_identical, learner, rows, run, settings, terminated_at
from tests.training.test_objectives import by_checksum, graded_by, guided_by

TINY = {"sampling": {"length": 7, "temperature": 0.7, **EDITING}, "batch_size": 2, "group_size": 2}
TINY |= {"evaluate": False, "updates_per_round": 2, "steps": 2}


@pytest.fixture(scope="module")
def llada2(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("editing") / "llada2", "llada2", tokenizer=True)
    return folder


def naive_logprobs(model, prompt, canvas, writes, temperature):
    """Each position's sum over its draws. States come from the draws alone, not from the recorded blocks."""
    size, start = model.block_size, len(prompt)
    ids = torch.cat([prompt, canvas, torch.full((-(start + len(canvas)) % size,), model.mask_id)])
    sums, written = [torch.zeros(())] * len(ids), listed(writes)
    for step in sorted({step for step, _, _ in written}):
        logprobs = (model.logits(ids.clone()) / temperature).log_softmax(1)
        for at, token in ((start + at, token) for when, at, token in written if when == step):
            ids[at], sums[at] = token, sums[at] + logprobs[at, token]
    return torch.stack(sums[start : start + len(canvas)])


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_the_sampler_and_the_learner_agree_on_every_draw(llada2, temperature):
    """The prompt ends within a block, and so does the canvas, beyond which greedy decoding writes too."""
    model, [prompt] = ca.load_model(llada2), random_ids(6)
    canvas = torch.full((8,), model.mask_id).index_fill(0, torch.tensor([0, 3]), 9)
    options = {"length": 8, "canvases": [canvas], "group_size": 2, "hints": True, **EDITING}
    out = ca.sample(model, [prompt], temperature=temperature, **options)
    assert all(len({at for _, at, _ in listed(each)}) < len(listed(each)) for each in out.writes)
    expected = torch.stack(
        [naive_logprobs(model, prompt, canvas, each, temperature or 1) for each in out.writes]
    )
    for found in (
        out.logprobs,
        ca.trajectory_logprobs(model, prompt, out.tokens, out.commit_step, writes=out.writes),
    ):
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    with pytest.raises(InputError, match="segments merges steps"):
        ca.trajectory_logprobs(model, prompt, out.tokens, out.commit_step, 2, writes=out.writes)
    with pytest.raises(InputError, match=r"were edited, .* give writes=samples\.writes"):
        ca.trajectory_logprobs(model, prompt, out.tokens[1:].clone(), out.commit_step[1:].int())
    plain = ca.sample(model, [prompt], temperature=0.7, **options | {"editing_threshold": 1.0})
    found = ca.trajectory_logprobs(model, prompt, plain.tokens, plain.commit_step, temperature=0.7)
    torch.testing.assert_close(found, plain.logprobs, atol=2e-4, rtol=1e-4)


def test_an_update_follows_the_formula(llada2, tmp_path):
    objective = {"name": "trajectory", "states": None, "kl_weight": 0, "clip": 0.02}
    optimizer, base = {"max_grad_norm": 1e9, "learning_rate": 3e-3}, ca.load_model(llada2)
    config = settings(llada2, tmp_path / "run", TINY, objective=objective, optimizer=optimizer)
    with learner(config) as (stage, engine), graded_by(by_checksum):
        stage.step()
        now = copy.deepcopy(base).requires_grad_()
        now.load_state_dict({key: engine.read(WEIGHTS, key) for key in engine.trained}, strict=False)
        engine.forget_moments()
        metrics = stage.step().metrics
        found = torch.cat([engine.read("exp_avg", key).flatten() for key in engine.trained]) / (1 - 0.9)

    losses, rollouts = [], stage.rollouts
    for (b, g, _), writes in rollouts.writes.items():
        start, rewards = rollouts.starts[b], rollouts.rewards_BG[b]
        new, old = (naive_logprobs(model, start.prompt, start.canvas_N, writes, 0.7) for model in (now, base))
        gains = [
            naive.clipped((new[at] - old[at]).exp(), rewards[g] - rewards.mean(), config.objective)
            for at in {at for _, at, _ in listed(writes)}
        ]
        losses.append(-naive.mean(gains))
    loss, weights = naive.mean(losses), [now.get_parameter(key) for key in engine.trained]
    expected = torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights, materialize_grads=True)])
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert metrics["sampler_gap"] < 1e-4 and metrics["clip_fraction"] > 0

    # Views that sample other steps must not share their frozen scores.
    viewer = stage.learner.scorer.viewer
    thin = replace(viewer, config=replace(config.objective, states=2))
    views = [thin.views(rollouts, 0, np.random.default_rng(seed))[0] for seed in range(2)]
    assert views[0].content() != views[1].content()
    assert all(view.states.turn_S.tolist() == [0, 0, 1, 1] for view in views)


def test_sampled_steps_replaced_rows_and_a_restart_in_mid_round_keep_the_samplers_states(llada2, tmp_path):
    changes = {"objective": {"name": "trajectory", "states": 2}, "guidance": guided_by("igpo")}
    with graded_by(by_checksum):
        run(llada2, tmp_path / "whole", TINY, changes)
        with terminated_at(1):
            run(llada2, tmp_path / "cut", TINY, changes)
        run(llada2, tmp_path / "cut", TINY, changes, resume=True)
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    assert all(row["sampler_gap"] < 1e-4 and row["grad_norm"] > 0 for row in rows(tmp_path / "whole"))
    assert any(sample["teacher_tokens"] for sample in rows(tmp_path / "whole", "samples.jsonl"))
