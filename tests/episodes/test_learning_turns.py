"""What the learner makes of an episode's turns, against each turn scored alone."""

from dataclasses import replace
from itertools import cycle, product, takewhile
from unittest.mock import patch

import numpy as np
import pytest
import torch

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.methods.guidances.igpo import Inpainting
from canvasanneal.methods.loading import OBJECTIVES, get_objective
from canvasanneal.rl.likelihood import view_logprobs
from canvasanneal.training.runs import train
from tests.episodes.support import LENGTH, config_of, first_round, rows_of, spelled, transcript
from tests.rl.groups import config_of as objective_config
from tests.training.support import assert_same_training, learner, rows, terminated_at

FAMILIES = ["llada-moe", "sdar", "llama"]
EVERY_STATE = {"objective": {"name": "trajectory", "states": None}}


def turns_of(rollouts):
    """Each played turn's group and row, its positions, and its context."""
    for b, g, t in (rollouts.context_BGT >= 0).nonzero().tolist():
        context = rollouts.history_BGC[b, g, : rollouts.context_BGT[b, g, t]].long()
        yield b, g, slice(t * LENGTH, (t + 1) * LENGTH), context


@pytest.mark.parametrize(("family", "causal"), [*product(FAMILIES, [False]), ("llama", True)])
def test_the_learner_the_sampler_and_a_lone_turn_agree(agent, tmp_path, family, causal):
    frozen = {"optimizer": {"learning_rate": 0}, "sampling": {"causal": causal, "temperature": 1.0}}
    with learner(config_of(agent(family), tmp_path, EVERY_STATE, frozen)) as (stage, engine):
        metrics, rollouts = stage.step().metrics, stage.rollouts
        views = [stage.learner.scorer.views(rollouts, group, 1)[0] for group in range(2)]
        with engine.whole_policy() as model:
            learned = view_logprobs(model, views)
    drawn = rollouts.live_BGN & ~rollouts.teacher_BGN
    assert drawn[..., 2 * LENGTH :].any() and rollouts.teacher_BGN.any() and metrics["sampler_gap"] < 1e-4
    torch.testing.assert_close(learned, rollouts.logprobs_BGN * drawn, atol=2e-4, rtol=0)
    for b, g, turn, context in turns_of(rollouts):
        row = rollouts.tokens_BGN[b, g, None, turn], rollouts.commit_step_BGN[b, g, None, turn]
        alone = ca.trajectory_logprobs(model, context, *row, causal=causal)[0]
        torch.testing.assert_close(learned[b, g, turn], alone * drawn[b, g, turn], atol=2e-4, rtol=0)


def test_a_context_is_the_last_one_and_the_reply_as_drawn_and_its_results(agent, tmp_path):
    rollouts, _ = first_round(config_of(agent(), tmp_path, {"batch_size": 4}))
    model, kinds = ca.load_model(agent()), set()
    for b, g, turn, context in turns_of(rollouts):
        if not turn.start:
            expected, messages = context.tolist(), iter(rollouts.grades[b][g].transcript.messages[1:])
            assert model.tokenizer.decode_all(context).count("Count. Reach") == 1
        assert context.tolist() == expected
        said = rollouts.tokens_BGN[b, g, turn][rollouts.live_BGN[b, g, turn]].tolist()
        kinds.add(is_ended := said[-1] in model.stop_ids)
        results = "\n".join(
            f"<tool_response>\n{each['content']}\n</tool_response>" for each in takewhile(is_result, messages)
        )
        following = f"\n<|im_start|>user\n{results}<|im_end|>\n<|im_start|>assistant\n"
        expected += said + [model.end_of_turn_id] * (not is_ended)
        expected += model.tokenizer.encode_rendered([following])[0].tolist()
    assert kinds == {True, False}


def is_result(message):
    return message["role"] == "tool"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_result_is_never_masked_and_changes_no_earlier_score(agent, tmp_path, family):
    with learner(config_of(agent(family), tmp_path, {"curriculum": {"p_pure": 1}})) as (stage, _):
        stage.step()
    rollouts, model = stage.rollouts, ca.load_model(agent(family))
    b, g = divmod(int((rollouts.context_BGT >= 0).sum(2).argmax()), 4)
    prompt, second, third = rollouts.context_BGT[b, g, :3].tolist()
    changed = replace(rollouts, history_BGC=rollouts.history_BGC.clone())
    changed.history_BGC[b, g, second + LENGTH + 1 : third] = 7  # all that follows the second reply
    for name in OBJECTIVES:
        objective = get_objective(name)
        viewer = replace(stage.learner.scorer.viewer, objective=objective, config=objective_config(name))
        views, others = (viewer.views(each, b, np.random.default_rng(0)) for each in (rollouts, changed))
        assert all((view.contexts.history_GC[:, prompt:] != model.mask_id).all() for view in views)
        assert objective.replays != any(model.mask_id in view.contexts[0] for view in views)
        before, after = (
            view_logprobs(model, [x.only(np.arange(4) == g) for x in each])[:, g] for each in (views, others)
        )
        torch.testing.assert_close(after[:, : 2 * LENGTH], before[:, : 2 * LENGTH], atol=1e-5, rtol=0)
        assert (after - before)[:, 2 * LENGTH :].abs().max() > 1e-3


@pytest.mark.parametrize(("family", "budget"), [("llada-moe", 8192), ("sdar", 1)])
def test_an_episodes_advantage_reaches_all_its_turns_and_results_count_for_nothing(
    agent, tmp_path, family, budget
):
    plain = {"objective": {"kl_weight": 0, "prompt_mask_rate": 0}, "engine": {"micro_batch_tokens": budget}}
    rollouts, logs = first_round(config_of(agent(family), tmp_path, plain))
    model, loss = ca.load_model(agent(family)).requires_grad_(), 0
    rewards = torch.tensor([[grade.total for grade in group] for group in rollouts.grades])
    for b, g, turn, context in turns_of(rollouts):
        scores = ca.one_step_logprobs(model, context, rollouts.tokens_BGN[b, g, None, turn])[0]
        share = scores[rollouts.live_BGN[b, g, turn]].sum() / rollouts.live_BGN[b, g].sum()
        loss -= (rewards[b, g] - rewards[b].mean()) * share / 8
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
    assert logs.metrics["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-3) != 0


@pytest.mark.parametrize(
    ("objective", "guidance", "family"),
    list(zip(OBJECTIVES, cycle(["canvasanneal", "adaptive", "igpo"]), cycle(["sdar", "llada-moe"]))),
)
def test_every_objective_and_guidance_learns_from_episodes(agent, tmp_path, objective, guidance, family):
    methods = {
        "objective": {"name": objective, "distillation": 0.1, "masked_loss": 0.1},
        "guidance": {"name": guidance, **({"hint_length": [1, 2]} if guidance == "igpo" else {})},
        "curriculum": {"p_pure": 0, "uniform": [0.3, 0.7]},
        "steps": 20,  # adaptive gives no help in a run's last round
    }
    # IGPO retries a group that is all wrong, and keeps those retries that are right.
    with patch.object(Inpainting, "revise", revise_every_group):
        rollouts, logs = first_round(config_of(agent(family), tmp_path, methods, pass_mark=0.0))
    assert 0 < logs.metrics["grad_norm"] < np.inf and logs.metrics["distillation_loss"] > 0
    assert logs.metrics["masked_loss"] > 0 and logs.metrics["turns"] > 1
    for b, g in np.ndindex(2, 4):
        assert (rollouts.context_BGT[b, g] >= 0).sum() == rollouts.grades[b][g].transcript.turns


def revise_every_group(guidance, policy, rollouts, revise=Inpainting.revise):
    rollouts.verdicts_BG[:] = 0
    revise(guidance, policy, rollouts)


def test_an_objective_that_takes_all_rows_blocks_for_alike_is_refused(agent, tmp_path):
    def draw(group, config, rng):
        return [ca.Masking(group.open_GN & (group.block_N >= 0))]

    objective = {"objective": {"name": replace(get_objective("diffu-grpo"), draw=draw)}}
    first_round(config_of(agent("llada-moe"), tmp_path, objective))
    with pytest.raises(InputError, match=r"read group\.block_GN"):
        first_round(config_of(agent("sdar"), tmp_path, objective))


@pytest.mark.parametrize(
    ("ratio", "given"),
    [
        (1.0, []),
        (0.8, [spelled("add", 1)]),
        (0.75, [spelled("add", 1), spelled("add", 2)]),  # of which the second lacks its end token
        (0.0, [spelled("add", 1), spelled("add", 2), "</think>"]),
    ],
)
def test_the_mask_ratio_says_how_much_of_a_transcript_is_given(agent, tmp_path, ratio, given):
    data = [row | {"trace": transcript(1, 2, answer="</think>The answer")} for row in rows_of()]
    curriculum = {
        "curriculum": {"p_pure": 0, "uniform": [ratio, ratio]},
        "sampling": {"length": 12, "steps": 3},
    }
    rollouts, _ = first_round(config_of(agent(), tmp_path, curriculum, rows=data))
    assert rollouts.starts[0].turn_ends == (2, 4) and len(rollouts.starts[0].trace) == 12
    for grade in rollouts.grades[0]:
        messages = grade.transcript.messages
        assert [each["content"][: each["given"]] for each in messages if "given" in each] == given
        if given:  # the result is the environment's, and not the transcript's
            assert messages[1] == {"role": "tool", "name": "add", "content": "+"}
    assert rollouts.teacher_BGN.sum(2).unique().tolist() == [int(12 * (1 - ratio))]


def test_a_run_resumes_in_mid_round_without_calling_a_tool(agent, tmp_path):
    log = tmp_path / "calls"

    def go(name, **more):
        train(config_of(agent(), tmp_path / name, {"steps": 2, **more}, rows=rows_of(log=str(log))))

    go("whole")
    with terminated_at(1):
        go("broken")
    calls = log.read_text()
    go("broken", resume=True)
    assert log.read_text() == calls != ""
    assert rows(tmp_path / "broken")[1]["grad_norm"] > 0
    assert_same_training(tmp_path / "broken", tmp_path / "whole")
