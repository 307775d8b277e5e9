"""RL on causal rollouts, with MaxRL's advantages and a masked loss on the right replies."""

import pytest
import torch

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.evaluation.display import describe_decoding
from canvasanneal.methods.loading import OBJECTIVES
from canvasanneal.models.saving import save_model
from canvasanneal.sampling.batcher import Batcher
from tests.models.checkpoints import BLOCK, write_checkpoint
from tests.rl.naive import block_by_block
from tests.training.support import assert_identical, learner, rows, run, settings, terminated_at
from tests.training.test_objectives import by_checksum, graded_by, guided_by

CAUSAL = {
    "sampling": {"length": 14, "temperature": 2.0, "causal": True},
    "objective": {"name": "trajectory", "advantages": "maxrl", "masked_loss": 0.3},
    "evaluate": False,
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("causal")
    write_checkpoint(root / "llama", "llama", tokenizer=True)
    save_model(ca.load_model(root / "llama", convert=True), root / "model")
    return root / "model"


def test_an_update_is_maxrl_on_the_exact_likelihood_plus_the_masked_loss(converted, tmp_path):
    changes = {"objective": {"kl_weight": 0.0}, "updates_per_round": 1, "batch_size": 8}
    with learner(settings(converted, tmp_path, CAUSAL, changes)) as (stage, _), graded_by(by_checksum):
        metrics, rollouts = stage.step().metrics, stage.rollouts
    model, stepwise = ca.load_model(converted).requires_grad_(), ca.load_model(converted, block_size=1)
    for name, weight in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        setattr(stepwise.get_submodule(owner), leaf, weight)
    surrogate, masked, pieces = 0, 0, list(stage.learner.pieces(rollouts, 1))
    for group, start in enumerate(rollouts.starts):
        right = rollouts.correct_BG[group].float()
        if not right.any():
            continue
        for row, tokens in enumerate(rollouts.tokens_BGN[group]):
            table = (stepwise.logits(torch.cat([start.prompt, tokens]))[len(start.prompt) :] / 2).log_softmax(
                1
            )
            own = rollouts.live_BGN[group, row] & ~rollouts.teacher_BGN[group, row]
            surrogate += (right[row] / right.mean() - 1) * table[torch.arange(14), tokens][own].mean() / 32
        [view] = [each.views[0] for each in pieces if each.term and each.group == group]
        scored_GN = torch.tensor(view.scored_GN)
        assert not scored_GN[right == 0].any() and not (scored_GN & rollouts.teacher_BGN[group]).any()
        assert start.mask_ratio < 1 or scored_GN.any(1).sum() == 1
        masked -= (
            block_by_block(model.logits, view, BLOCK, model.mask_id).sum() / scored_GN.sum().clamp(min=1) / 8
        )
    gradients = torch.autograd.grad(0.3 * masked - surrogate, list(model.parameters()))
    assert metrics["masked_loss"] == pytest.approx(masked.item(), rel=1e-4) and metrics["sampler_gap"] < 1e-4
    assert metrics["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), rel=1e-3)
    assert metrics["solved_fraction"] == rollouts.correct_BG.any(1).float().mean() > 0


@pytest.mark.parametrize(
    ("name", "guidance"), list(zip(OBJECTIVES, ["igpo", "canvasanneal", "adaptive"] * 2, strict=True))
)
def test_every_objective_and_guidance_resumes_inside_a_round(converted, tmp_path, name, guidance):
    changes = {
        "objective": {"name": name, "distillation": 0.1},
        "guidance": guided_by(guidance),
        "steps": 3,
        "updates_per_round": 2,
    }
    with graded_by(by_checksum):
        run(converted, tmp_path / "whole", CAUSAL, changes)
        with terminated_at(1):
            run(converted, tmp_path / "cut", CAUSAL, changes)
        run(converted, tmp_path / "cut", CAUSAL, changes, resume=True)
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    assert all(row["masked_loss"] > 0 and row["grad_norm"] > 0 for row in rows(tmp_path / "whole")[:2])


def test_the_model_is_evaluated_and_saved_as_a_block_model(converted, tmp_path, monkeypatch):
    blocks, start = [], Batcher.__enter__
    monkeypatch.setattr(
        Batcher, "__enter__", lambda self: blocks.append(self.config.block_length) or start(self)
    )
    run(converted, tmp_path, CAUSAL, steps=1, evaluate=True)
    assert describe_decoding(ca.run("evaluate", run=str(tmp_path))["conditions"]) == "greedy"
    assert blocks == [BLOCK, 1, BLOCK, BLOCK] and ca.load_model(tmp_path / "model").block_size == BLOCK
    record = ca.run("evaluate", run=str(tmp_path), sampling={"causal": True}, output=str(tmp_path / "causal"))
    assert describe_decoding(record["conditions"]) == "greedy, causal"


def test_a_certain_end_is_neither_scored_nor_run(converted, tmp_path):
    def first_round(certainty):
        changes = {
            "objective": {"certainty": certainty, "masked_loss": 0.0},
            "sampling": {"temperature": 0.5},
        }
        with (
            learner(settings(converted, tmp_path, CAUSAL, changes)) as (stage, engine),
            graded_by(by_checksum),
        ):
            ran = []
            engine._policy.embed_tokens.register_forward_hook(lambda _, inputs, out: ran.append(len(out)))
            stage.step()
            return stage.rollouts, ran[-1]

    (whole, all_tokens), (cut, fewer_tokens) = first_round(None), first_round(0.6)
    assert (
        torch.equal(whole.tokens_BGN, cut.tokens_BGN)
        and whole.counted_BGN.all()
        and fewer_tokens < all_tokens
    )
    for logprobs, live, counted in zip(
        *(x.flatten(0, 1) for x in (cut.logprobs_BGN, cut.live_BGN, cut.counted_BGN)), strict=True
    ):
        end = max((j + 1 for j in range(14) if live[j] and logprobs[j].exp() < 0.6), default=0)
        assert counted.tolist() == [j < end for j in range(14)]


def test_the_masked_loss_serves_a_bidirectional_model_too(warm, tmp_path):
    with graded_by(by_checksum):
        run(warm, tmp_path, objective={"masked_loss": 1.0}, steps=4, evaluate=False)
    assert all(row["masked_loss"] > 0 for row in rows(tmp_path))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sampling": {"causal": True}}, "finished text is causal"),
        ({"sampling": {"causal": True, "threshold": 0.9}}, "cannot be used with causal"),
        ({"objective": {"advantages": "maxrl", "scale_advantages": True}}, "a scale of its own"),
        ({"objective": {"masked_loss": -1}}, "masked_loss is -1.0: it must be at least 0"),
        ({"objective": {"certainty": 99}}, "certainty is 99.0: it must be above 0 and below 1"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(warm, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        run(warm, tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()
