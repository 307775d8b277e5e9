"""That each part of a round is handed what Algorithm 1 hands it. The parts are tested elsewhere."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

import canvasanneal as ca
from canvasanneal.methods.guidances.igpo import hint_canvas
from canvasanneal.tasks import get_task
from canvasanneal.tasks.rewards.grading import Grade, Grader
from canvasanneal.training.keyed import Stream
from tests.training.support import learner, settings
from tests.training.test_objectives import by_checksum, graded_by, guided_by

FROZEN = {"optimizer": {"learning_rate": 0}, "updates_per_round": 2, "steps": 8, "seed": 5}


def played(config, rounds):
    """Each round's rollouts and first metrics, and the stage."""
    with learner(config) as (stage, _):
        logs = [(stage.step(), stage.rollouts, stage.step())[:2] for _ in range(rounds)]
    return [(rollouts, log.metrics) for log, rollouts in logs], stage


@pytest.mark.parametrize("masking", ["suffix", "random"])
def test_rounds_equal_algorithm_1_written_out_with_the_public_functions(warm, tmp_path, masking):
    curriculum = {"p_pure": 0.3, "masking": masking, "reserve": 9}
    config = settings(warm, tmp_path, FROZEN, curriculum=curriculum, sampling={"temperature": 1.3})
    rounds, stage = played(config, 3)
    model, task, scattered = ca.load_model(warm), get_task("sorting"), False
    for number, (rollouts, metrics) in enumerate(rounds):
        rewards, ratios = torch.zeros(5, 4, dtype=torch.float64), []
        for slot, index in enumerate(Stream.RL_ORDER.batch(5, number, 5, 7)):
            example, rng = stage.actor.problems[index].example, Stream.CURRICULUM.rng(5, number, slot)
            ratios.append(ca.Curriculum(p_pure=0.3).mask_ratio((2 * number + 1) / 8, rng))
            trace, scatter = model.tokenizer.encode(example.trace), rng if masking == "random" else None
            canvas = ca.make_canvas(trace, 16, ratios[-1], model.mask_id, reserve=9, scatter=scatter)
            prompt = model.tokenizer.encode_prompt(task.messages(example))
            out = ca.sample(
                model,
                [prompt],
                length=16,
                steps=4,
                block_length=8,
                temperature=1.3,
                canvases=[canvas],
                group_size=4,
                seed=5,
                keys=[5 * number + slot],
            )
            assert torch.equal(rollouts.tokens_BGN[slot], out.tokens)
            assert torch.equal(rollouts.commit_step_BGN[slot], out.commit_step)
            assert torch.equal(rollouts.logprobs_BGN[slot], out.logprobs)
            for row, tokens in enumerate(out.tokens):
                rewards[slot, row] = sum(task.reward(model.tokenizer.decode(tokens), example).values())
            scattered |= bool((canvas != model.mask_id).int().diff().max() > 0)
        torch.testing.assert_close(rollouts.advantages_BG, (rewards - rewards.mean(1, keepdim=True)).float())
        guided = torch.tensor(ratios) < 1
        assert metrics["mask_ratio"] == pytest.approx(np.mean(ratios))
        assert metrics["guided_fraction"] == pytest.approx(guided.double().mean().item())
        assert metrics["reward_guided"] == pytest.approx(rewards[guided].mean().item())
        assert (metrics["round"], metrics["rollouts"]) == (number + 1, 20 * (number + 1))
    assert scattered == (masking == "random")


def test_each_update_and_group_masks_the_prompt_afresh(warm, tmp_path):
    _, stage = played(settings(warm, tmp_path, FROZEN, objective={"prompt_mask_rate": 0.5}), 1)
    views = [
        stage.learner.scorer.views(stage.rollouts, group, step)[0] for group in range(5) for step in (1, 2)
    ]
    masks = np.array([view.contexts[0] == stage.actor.skeleton.mask_id for view in views])
    assert len(np.unique(masks, axis=0)) > 8 and 0.3 < masks.mean() < 0.7


@pytest.mark.parametrize("name", ["diffu-grpo", "espo", "trajectory"])
def test_a_policy_that_does_not_move_has_ratio_1_and_no_kl_at_every_update(warm, tmp_path, name):
    objective = {"name": name, "clip": 1e-4, "prompt_mask_rate": 0.5, "states": 2}
    with learner(settings(warm, tmp_path, FROZEN, objective=objective, updates_per_round=4)) as (stage, _):
        for metrics in (stage.step().metrics for _ in range(8)):
            assert metrics["clip_fraction"] == 0 and abs(metrics["kl"]) < 1e-9 < metrics["grad_norm"]


def test_adaptive_guidance_hides_the_longest_end_of_the_trace_that_its_budget_pays_for(warm, tmp_path):
    config = settings(warm, tmp_path, FROZEN, guidance={"name": "adaptive"}, curriculum={"p_pure": 0})
    with graded_by(lambda *_: Grade({"r": 0.0}, False)):
        rounds, _ = played(config, 2)
    model, budget = ca.load_model(warm), None
    for rollouts, metrics in rounds:
        surprises = [
            -ca.one_step_logprobs(
                model, start.prompt, torch.cat([start.trace, torch.full((7,), -100)])[None]
            )[0, :9]
            for start in rollouts.starts
        ]
        budget = budget or max(1.0, float(torch.stack(surprises).sum(1).median()) / 2)
        hidden = [max(n for n in range(10) if surprise[9 - n :].sum() <= budget) for surprise in surprises]
        assert [start.mask_ratio for start in rollouts.starts] == pytest.approx([n / 9 for n in hidden])
        assert rollouts.teacher_BGN.sum(2).tolist() == [[9 - n] * 4 for n in hidden]
        budget *= np.exp(-np.mean([n > 0 for n in hidden]))  # every group was all wrong
        assert metrics["surprise_budget"] == pytest.approx(budget, rel=1e-5)


def test_adaptive_guidance_leaves_the_pure_share_blank(warm, tmp_path):
    config = settings(warm, tmp_path, FROZEN, guidance={"name": "adaptive"}, curriculum={"p_pure": 0.5})
    [(rollouts, _)], _ = played(config, 1)
    pure = [Stream.CURRICULUM.rng(5, 0, slot).random() < 0.5 for slot in range(5)]
    assert (~rollouts.teacher_BGN.flatten(1).any(1)).tolist() == pure and 0 < sum(pure) < 5


def test_each_update_moves_the_weights_at_its_own_rate(warm, tmp_path):
    config = settings(warm, tmp_path, steps=4, optimizer={"schedule": "linear", "ramp": 0.5})
    with learner(config) as (stage, engine), patch.object(engine, "update", wraps=engine.update) as update:
        logged = [stage.step().metrics["learning_rate"] for _ in range(4)]
    given = [call.args[1] for call in update.call_args_list]
    assert logged == given == pytest.approx([5e-4, 1e-3, 2e-3 / 3, 1e-3 / 3])


def test_igpo_keeps_its_retries_whole_and_counts_the_hints_of_highest_entropy(warm, tmp_path):
    def grade(self, pairs):
        calls.append(pairs)
        return [Grade({"r": float(len(calls) == 2)}, len(calls) == 2) for _ in pairs]

    calls, config = [], settings(warm, tmp_path, FROZEN, guidance=guided_by("igpo"))
    with patch.object(Grader, "_grade", grade):
        [(rollouts, _)], _ = played(config, 1)
    model = ca.load_model(warm)
    for b, start in enumerate(rollouts.starts):
        blank = torch.cat([start.prompt, torch.full((16,), model.mask_id)])
        entropy = torch.distributions.Categorical(logits=model.logits(blank)[-16:]).entropy()
        for row in range(2):
            canvas = hint_canvas(
                start.trace, 16, 0, model.mask_id, config.guidance, Stream.HINTS.rng(5, b, row)
            )
            out = ca.sample(
                model,
                [start.prompt],
                length=16,
                steps=4,
                block_length=8,
                temperature=0.9,
                canvases=[canvas],
                seed=5,
                keys=[2**48 + 4 * b + row],
            )
            assert torch.equal(rollouts.tokens_BGN[b, row], out.tokens[0])
            assert torch.equal(rollouts.logprobs_BGN[b, row], out.logprobs[0])
            assert rollouts.live_BGN[b, row].sum() == len(model.tokenizer.live_ids(out.tokens[0]))
            hints = (canvas != model.mask_id).nonzero()[:, 0]
            assert hints[rollouts.counted_BGN[b, row, hints]].tolist() == [hints[entropy[hints].argmax()]]
        assert rollouts.counted_BGN[b, 2:].all() and not rollouts.teacher_BGN[b, 2:].any()


def test_samples_show_the_rows_that_were_graded(warm, tmp_path):
    with learner(settings(warm, tmp_path, FROZEN)) as (stage, _), graded_by(by_checksum):
        first, second = stage.step(), stage.step()
    assert len(first.samples) == 2 * 4 and not second.samples and second.metrics["rollout_time"] == 0
    for sample in first.samples:
        assert sample["reward"] == by_checksum(sample["completion"], 0).total
        assert "".join(sample["tokens"]).startswith(sample["completion"])
        assert sample["teacher_tokens"] == sample["commit_step"].count(-1)
