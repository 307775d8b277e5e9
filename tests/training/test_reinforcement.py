import json
import math
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from canvasanneal import load_model
from canvasanneal.errors import RunError
from canvasanneal.models.joints import stored_views
from canvasanneal.models.policy import Policy
from canvasanneal.tasks.rewards.grading import Grade, Grader
from canvasanneal.training.engines.base import WEIGHTS
from canvasanneal.training.grpo.loop import written
from canvasanneal.training.keyed import Stream
from tests.training.equation_6 import check_update
from tests.training.support import before_step, flat, learner, poisoned_at, rows, run, settings, state


def graded_as(grade):
    return patch.object(Grader, "_grade", lambda _, pairs: [grade(row) for row in range(len(pairs))])


@pytest.mark.parametrize(("tokens", "beta"), [(1, 0.5), (60, 0.5), (8192, 0.5), (60, 0.0)])
def test_loss_and_gradient_equal_eq_6(warm, tmp_path, tokens, beta):
    check_update(warm, tmp_path, {"micro_batch_tokens": tokens}, beta)


def test_a_run_stops_at_its_last_step_and_leaves_the_documented_folder(warm, tmp_path):
    summary = run(warm, tmp_path, steps=25, updates_per_round=12, checkpoint_every=10, tensorboard=True)
    metrics = rows(tmp_path)
    assert [(row["step"], row["round"]) for row in metrics] == [(k + 1, k // 12 + 1) for k in range(25)]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step-000020",
        "step-000025",
    ]
    for row in metrics:
        assert row["reward"] == pytest.approx(
            sum(value for key, value in row.items() if key.startswith("reward/"))
        )
    assert [metrics[k]["clip_fraction"] for k in (0, 12, 24)] == [0, 0, 0]
    assert abs(metrics[0]["kl"]) < 1e-7 < metrics[-1]["kl"]
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert summary["eval_after"]["examples"] == summary["eval_before"]["examples"] == 5
    assert summary["backends"]["kernels"].startswith("native")

    saved = stored_views(load_model(tmp_path / "model"))
    assert all(
        torch.equal(weight, state(tmp_path)[f"weights/{name}"]) for name, weight in list(saved.items())[:3]
    )
    guided = [row for row in rows(tmp_path, "samples.jsonl") if row["teacher_tokens"]]
    assert guided and all(row["completion"].startswith(row["teacher_prefix"]) for row in guided)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curve = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [point.value for point in curve] == pytest.approx([row["loss"] for row in metrics])


def test_a_group_shares_one_canvas_and_guidance_is_annealed(warm, tmp_path):
    config = settings(
        warm, tmp_path, steps=1000, updates_per_round=1, batch_size=200, curriculum={"p_pure": 0}
    )
    with learner(config) as (stage, engine), engine.whole_policy() as policy:
        early, late = (
            [
                written(stage.guidance, start, stage.guidance.mask_ratio(start))
                for start in stage.actor.starts(number)
            ]
            for number in (0, 999)
        )
        rollouts = stage.actor.sample(policy, early[:8], config.group_size)
    assert sum(start.mask_ratio for start in early) / 200 == pytest.approx(1 / 6, abs=0.04)
    assert sum(start.mask_ratio for start in late) / 200 == pytest.approx(5 / 6, abs=0.04)
    for start, tokens_GN in zip(early, rollouts.tokens_BGN, strict=False):
        kept = math.floor((1 - start.mask_ratio) * 9)
        assert (tokens_GN[:, :kept] == policy.tokenizer.encode(start.example.trace)[:kept]).all()


def test_every_epoch_visits_every_example_once():
    order = [index for number in range(14) for index in Stream.RL_ORDER.batch(3, number, 5, 7)]
    epochs = [tuple(order[start : start + 7]) for start in range(0, 70, 7)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs) and len(set(epochs)) > 5


def test_training_leaves_the_global_generator_alone(warm, tmp_path):
    before = torch.get_rng_state()
    run(warm, tmp_path, steps=2)
    assert torch.equal(torch.get_rng_state(), before)


def test_rl_from_an_adapter_trains_it_and_takes_it_as_the_reference(warm, tmp_path):
    run(warm, tmp_path / "first", finetune="lora", optimizer={"learning_rate": 0.02}, merge=True)
    adapter, ids = tmp_path / "first/adapter", torch.arange(20)
    adapted = load_model(warm, adapter=adapter).logits(ids)
    torch.testing.assert_close(load_model(tmp_path / "first/model").logits(ids), adapted, atol=1e-4, rtol=0)
    assert (adapted - load_model(warm).logits(ids)).abs().max() > 0.01

    run(warm, tmp_path / "second", {"model": {"adapter": str(adapter)}}, finetune="lora")
    assert abs(rows(tmp_path / "second")[0]["kl"]) < 1e-7
    assert torch.equal(
        flat(state(tmp_path / "second"), "reference"), flat(state(tmp_path / "first"), "weights")
    )
    first, second = (
        load_file(tmp_path / name / "adapter/adapter_model.safetensors") for name in ("first", "second")
    )
    assert not any(torch.equal(first[name], second[name]) for name in first)


def test_bf16_training_keeps_updates_that_bf16_would_round_away(warm, tmp_path):
    config = settings(warm, tmp_path, {"model": {"dtype": "bfloat16"}}, optimizer={"learning_rate": 1e-6})
    with learner(config) as (stage, engine):
        start = engine.trained["norm.weight"].detach().clone()
        stage.step()
        assert torch.equal(engine.trained["norm.weight"], start)
        assert (engine.read(WEIGHTS, "norm.weight") != start.float()).all()


@pytest.mark.parametrize(
    ("beta", "masked", "scoring", "learning"),
    [(0.04, 0.5, 5 * 3 + 5 * 4, 5), (0.0, 0.5, 5 * 3, 2), (0.04, 0.0, 5 + 5, 5)],
)
def test_a_round_makes_only_the_forwards_it_needs(warm, tmp_path, beta, masked, scoring, learning):
    """Where no prompt is masked, every update scores the same views, and one forward serves them all."""
    sequences, calls, original = Counter(), Counter(), Policy.forward

    def counted(policy, prompts, *rest):
        sequences[torch.is_grad_enabled()] += len(prompts)
        calls[torch.is_grad_enabled()] += 1
        return original(policy, prompts, *rest)

    with (
        learner(settings(warm, tmp_path, objective={"kl_weight": beta, "prompt_mask_rate": masked})) as (
            stage,
            _,
        ),
        graded_as(lambda row: Grade({"r": float(row in (0, 4))}, False)),  # only two groups are not tied
        patch.object(Policy, "forward", counted),
    ):
        stage.step()
    assert sequences == {False: scoring, True: learning}
    assert calls == {False: 1 + (beta > 0), True: 1}


@pytest.mark.parametrize("beta", [0.0, 0.04])
def test_constant_rewards_are_survived_and_reported(warm, tmp_path, caplog, beta):
    with graded_as(lambda _: Grade({"r": 0.1}, False)):
        run(warm, tmp_path, objective={"kl_weight": beta})
    assert all(row["no_signal_fraction"] == 1 and math.isfinite(row["loss"]) for row in rows(tmp_path))
    assert "no group carries signal" in caplog.text


def test_a_failed_reward_does_not_move_its_groups_advantages(warm, tmp_path, caplog):
    scores = [Grade({}, False, "it raised"), *(Grade({"r": value}, False) for value in (1.0, 2.0, 3.0))]
    with learner(settings(warm, tmp_path)) as (stage, _), graded_as(lambda row: scores[row % 4]):
        metrics = stage.step().metrics
    assert stage.rollouts.advantages_BG.tolist() == [[0, -1, 0, 1]] * 5
    assert stage.rollouts.rewards_BG.isfinite().tolist() == [[False, True, True, True]] * 5
    assert (metrics["reward"], metrics["reward_errors"]) == (2, 5) and "it raised" in caplog.text


def test_a_runaway_kl_is_reported(warm, tmp_path):
    summary = run(warm, tmp_path, optimizer={"learning_rate": 0.3}, evaluate=False)
    assert any("KL to the reference is running away" in warning for warning in summary["warnings"])


def test_a_non_finite_gradient_is_skipped_and_repeats_abort(warm, tmp_path):
    with poisoned_at(2, 4, 5, 6), pytest.raises(RunError, match="3 updates in a row, up to step 6"):
        run(warm, tmp_path, checkpoint_every=1)
    assert [row["grad_norm"] is None for row in rows(tmp_path)] == [False, True, False, True, True, True]
    assert state(tmp_path)["applied_updates"] == 2 and flat(state(tmp_path), "weights").isfinite().all()


def test_nan_logits_stop_the_run_before_anything_is_scored(warm, tmp_path):
    def corrupt(engine, step):
        if step == 5:
            engine.trained["lm_head.weight"].detach().fill_(math.nan)

    with before_step(corrupt), pytest.raises(RunError, match="training step 5"):
        run(warm, tmp_path, checkpoint_every=4)
    assert len(rows(tmp_path)) == 4
    assert run(warm, tmp_path, checkpoint_every=4, resume=True)["skipped_updates"] == 0


def test_validation_examples_are_set_aside_and_the_best_step_is_reported(warm, tmp_path):
    config = {"validation": {"every": 4, "size": 3}}
    summary = run(warm, tmp_path / "run", config)
    scores = {
        row["step"]: row["validation_accuracy"]
        for row in rows(tmp_path / "run")
        if "validation_accuracy" in row
    }
    assert list(scores) == [4, 6]
    assert summary["best_validation"] == {
        "step": max(scores, key=scores.get),
        "accuracy": max(scores.values()),
    }
    with learner(settings(warm, tmp_path / "other", config)) as (stage, _):
        assert len(stage.actor.problems) == 7 - 3


@pytest.mark.parametrize(
    ("length", "reserve", "ratio", "counted"),
    [(8, 0, 0.0, True), (8, 0, 0.5, False), (8, 2, 0.0, False), (16, 0, 0.0, False)],
)
def test_groups_whose_trace_leaves_no_room_to_answer_are_counted(
    warm, tmp_path, length, reserve, ratio, counted
):
    curriculum = {"reserve": reserve, "uniform": [ratio, ratio]}
    config = settings(warm, tmp_path, sampling={"length": length}, curriculum=curriculum)
    with learner(config) as (stage, _), graded_as(lambda _: Grade({"r": 0.0}, False)):
        metrics = stage.step().metrics  # a trace has 9 tokens
    helped = stage.rollouts.teacher_BGN.flatten(1).any(dim=1).double().mean().item()
    assert 0 < helped < 1 and metrics["full_canvas_fraction"] == helped * counted
