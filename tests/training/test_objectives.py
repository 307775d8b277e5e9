"""Whole updates under every objective, guidance and treatment of the prefix, against the naive formulas."""

import copy
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from canvasanneal import load_model
from canvasanneal.methods.loading import OBJECTIVES
from canvasanneal.models.blocks import NO_BLOCKS
from canvasanneal.models.policy import Policy
from canvasanneal.tasks.rewards.grading import Grade, Grader
from canvasanneal.training.engines.base import WEIGHTS
from canvasanneal.training.grpo.supervised import teacher_view
from canvasanneal.training.keyed import Stream
from canvasanneal.training.preflight.probe import most_tokens
from tests.training import naive_objectives
from tests.training.equation_6 import views_at
from tests.training.support import assert_identical, learner, rows, run, settings, terminated_at


def guided_by(name):
    """IGPO's hints are cut to suit a short trace."""
    return {"name": name} | ({"hint_length": [1, 2], "hint_share": [0.6, 0.9]} if name == "igpo" else {})


def graded_by(grade):
    return patch.object(Grader, "_grade", lambda _, items: [grade(item[0], len(items)) for item in items])


def by_checksum(text, _):
    """Varied rewards, and enough failures and successes for every kind of guidance to act."""
    return Grade({"r": sum(text.encode()) % 7 / 3}, sum(text.encode()) % 5 == 0)


def masked_logprobs(model, view, row, tokens, counted):
    ids = torch.tensor([*view.contexts[0], *view.canvas_GN[row]])
    table = model.logits(ids)[len(view.contexts[0]) :].double().log_softmax(-1)
    masked = [j for j, token in enumerate(view.canvas_GN[row]) if token == model.mask_id]
    return {j: table[j, tokens[j]] for j in masked if counted[j]}


def naive_rows(stage, step, policies):
    visible, stop_ids = stage.config.objective.prefix == "visible", policies["now"].stop_ids
    rollouts = stage.rollouts
    for group, (views, advantages) in enumerate(
        zip(views_at(stage, step), rollouts.advantages_BG, strict=True)
    ):
        made = []
        for row, tokens in enumerate(rollouts.tokens_BGN[group].tolist()):
            end = next((j + 1 for j, token in enumerate(tokens) if token in stop_ids), len(tokens))
            counted = rollouts.counted_BGN[group, row] & ~(rollouts.teacher_BGN[group, row] & visible)
            scores = {
                name: [masked_logprobs(model, view, row, tokens, counted) for view in views]
                for name, model in policies.items()
            }
            live = [j for j in range(end) if counted[j]]
            made.append(
                SimpleNamespace(
                    A=float(advantages[row]), live=live, rate=[view.rate for view in views], **scores
                )
            )
        yield made


def naive_distillation(stage, step, model):
    losses = []
    for slot, (tokens_GN, teacher_GN) in enumerate(
        zip(stage.rollouts.tokens_BGN, stage.rollouts.teacher_BGN, strict=True)
    ):
        view = teacher_view(
            stage.rollouts, slot, model.mask_id, False, Stream.DISTILLATION.rng(stage.config.seed, step, slot)
        )
        for row, tokens in enumerate(tokens_GN):
            losses.append(
                -naive_objectives.mean(masked_logprobs(model, view, row, tokens, teacher_GN[row]).values())
            )
    return naive_objectives.mean(losses)


@pytest.mark.parametrize("name", sorted(set(OBJECTIVES) - {"trajectory"}))  # which has a file of its own
@pytest.mark.parametrize(
    ("guidance", "prefix", "distillation", "tokens"),
    [("canvasanneal", "hidden", 0.0, 8192), ("adaptive", "visible", 0.7, 1), ("igpo", "hidden", 0.7, 200)],
)
def test_an_update_follows_the_formula(warm, tmp_path, name, guidance, prefix, distillation, tokens):
    objective = {"name": name, "prefix": prefix, "distillation": distillation, "kl_weight": 0.5}
    objective |= {} if name in ("spg", "wd1") else {"clip": 0.05}
    config = settings(
        warm,
        tmp_path,
        objective=objective,
        guidance=guided_by(guidance),
        engine={"micro_batch_tokens": tokens},
        curriculum={"p_pure": 0.2},
        optimizer={"max_grad_norm": 1e9, "learning_rate": 3e-3},
        sampling={"temperature": 2.0},
        batch_size=4,
        group_size=3,
        evaluate=False,
    )
    reference = load_model(warm)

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
    assert stage.rollouts.teacher_BGN.any() and stage.rollouts.counted_BGN.all() == (guidance != "igpo")

    groups = list(naive_rows(stage, 2, {"now": now, "old": old, "reference": reference}))
    loss = getattr(naive_objectives, name.replace("-", "_"))(groups, config.objective)
    if distillation:
        loss = loss + distillation * naive_distillation(stage, 2, now)
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(now.parameters()))])
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert (found - expected).norm() < 1e-4 * expected.norm()
    for views in views_at(stage, 2):
        most = most_tokens(stage, stage.rollouts.starts[0].prompt)[1]
        assert sum(view.tokens(NO_BLOCKS) for view in views) <= most


def test_igpo_retries_only_failed_groups_and_replaces_at_most_half(warm, tmp_path):
    def grade(self, items):
        is_retry = len(items) < 20
        right = [
            (is_retry and row not in (0, 4, 5, 6) and row < 8) or (not is_retry and row in (0, 7))
            for row in range(len(items))
        ]
        return [Grade({"r": float(verdict)}, verdict) for verdict in right]

    config = settings(warm, tmp_path, guidance=guided_by("igpo"))
    with learner(config) as (stage, _), patch.object(Grader, "_grade", grade):
        metrics = stage.step().metrics
    hinted = stage.rollouts.teacher_BGN.any(dim=2)
    assert hinted.sum(dim=1).tolist() == [0, 0, 2, 1, 0]
    assert ((stage.rollouts.advantages_BG > 0) == hinted)[2:].all()
    assert (metrics["rollouts"], metrics["reward_pure"], metrics["reward_guided"]) == (32, 2 / 20, 4 / 12)


@pytest.mark.parametrize("succeeds", [False, True])
def test_adaptive_help_follows_the_students_results_and_ends_blank(warm, tmp_path, succeeds):
    changes = {
        "guidance": {"name": "adaptive"},
        "curriculum": {"p_pure": 0},
        "optimizer": {"learning_rate": 0},
    }
    with graded_by(lambda *_: Grade({"r": 0.0}, succeeds)):
        run(warm, tmp_path, changes, steps=20, updates_per_round=1, evaluate=False)
    ratios = [row["mask_ratio"] for row in rows(tmp_path)]
    assert ratios[9] == 1 > ratios[0] if succeeds else ratios[9] < ratios[0] / 2
    assert ratios[18:] == [1, 1]


def test_a_tied_group_is_still_distilled_and_only_that(warm, tmp_path):
    config = settings(warm, tmp_path, objective={"kl_weight": 0, "distillation": 1}, updates_per_round=1)
    with (
        learner(config) as (stage, _),
        graded_by(lambda *_: Grade({"r": 0.0}, False)),
        patch.object(Policy, "forward", autospec=True, side_effect=Policy.forward) as forward,
    ):
        metrics = stage.step().metrics
    assert 0 < len(forward.call_args.args[1]) == stage.rollouts.teacher_BGN.flatten(1).any(dim=1).sum() < 5
    assert metrics["loss"] == metrics["distillation_loss"] > 0


@pytest.mark.parametrize(("guidance", "name"), [("adaptive", "espo"), ("igpo", "spg")])
def test_every_guidance_resumes_exactly_in_the_middle_of_a_round(warm, tmp_path, guidance, name):
    changes = {
        "guidance": guided_by(guidance),
        "objective": {"name": name, "distillation": 0.5},
        "steps": 10,
        "updates_per_round": 2,
        "evaluate": False,
    }
    with graded_by(by_checksum):
        run(warm, tmp_path / "whole", changes)
        with terminated_at(3):
            run(warm, tmp_path / "broken", changes)
        run(warm, tmp_path / "broken", changes, resume=True)
    assert_identical(tmp_path / "broken", tmp_path / "whole")


def test_adaptive_help_grows_under_long_traces_but_keeps_room_to_answer_and_ends_blank(warm, tmp_path):
    changes = {"guidance": {"name": "adaptive"}, "curriculum": {"p_pure": 0}, "sampling": {"length": 8}}
    with graded_by(lambda *_: Grade({"r": 0.0}, False)):
        run(warm, tmp_path, changes, steps=14, updates_per_round=1, evaluate=False, log_all_groups=True)
    log = rows(tmp_path)
    samples = rows(tmp_path, "samples.jsonl")
    full = [
        np.mean([row["teacher_tokens"] == 8 for row in samples if row["step"] == k + 1]) for k in range(9)
    ]
    assert full[0] == 0 and log[1]["surprise_budget"] < log[0]["surprise_budget"]
    crowded = [step for step in range(1, 9) if full[step] > 0.5]
    assert crowded and all(log[k]["surprise_budget"] > log[k - 1]["surprise_budget"] for k in crowded)
    assert log[-1]["mask_ratio"] == 1


def test_an_adaptive_run_of_few_rounds_ends_blank(warm, tmp_path):
    changes = {"guidance": {"name": "adaptive"}, "curriculum": {"p_pure": 0}}
    with graded_by(lambda *_: Grade({"r": 0.0}, False)):
        run(warm, tmp_path, changes, steps=6, updates_per_round=2, evaluate=False)
    assert [row["mask_ratio"] == 1 for row in rows(tmp_path)[::2]] == [False, False, True]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_visible_prefix_that_fills_the_canvas_leaves_nothing_to_learn(warm, tmp_path, name):
    changes = {"curriculum": {"p_pure": 0, "uniform": [0, 0]}, "sampling": {"length": 8}}
    config = settings(warm, tmp_path, changes, objective={"name": name, "prefix": "visible"}, batch_size=2)
    with learner(config) as (stage, _), graded_by(by_checksum):
        updates = [stage.step().metrics for _ in (1, 2)]
    assert stage.rollouts.teacher_BGN.all()
    assert all(metrics["loss"] == metrics["grad_norm"] == 0 for metrics in updates)
