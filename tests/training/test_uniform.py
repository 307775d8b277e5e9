"""SFT and RL under uniform noise, against DiffusionGemma in transformers."""

import json
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

import canvasanneal as ca
from canvasanneal import generate
from canvasanneal.errors import InputError
from canvasanneal.rl.noise import corrupt
from canvasanneal.settings.nested import merged
from canvasanneal.training.engines.base import WEIGHTS
from canvasanneal.training.preflight.checks import Setup, prepare
from canvasanneal.training.sft import Supervised, demonstrations
from tests.episodes.support import agent_settings
from tests.models.gemma_checkpoint import CANVAS, END_OF_TURN, VOCAB, gemma_logits, write_gemma
from tests.training.support import assert_identical, learner, rows, run, settings, terminated_at
from tests.training.test_block_models import sft_settings
from tests.training.test_objectives import by_checksum, graded_by

TINY = {
    "objective": {"name": "trajectory"},
    "sampling": {"length": 14, "steps_per_canvas": 3, "entropy_bound": 1.0, "temperature": 1.5},
    **{"steps": 2, "updates_per_round": 2, "batch_size": 2, "group_size": 2, "evaluate": False},
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uniform") / "gemma"
    return folder, write_gemma(folder, max_position_embeddings=2048)


def test_each_canvas_has_its_own_rate_of_random_tokens():
    noisy, rate = (
        x.reshape(40, 1000) for x in corrupt(np.full(40_000, 3), 1000, 5, np.random.default_rng(0))
    )
    assert np.abs((noisy != 3).mean(1) - 0.8 * rate[:, 0]).max() < 0.06 and set(noisy.flat) == set(range(5))
    assert (rate == rate[:, :1]).all() and rate.min() < 0.1 and rate.max() > 0.9


def test_sft_has_the_authors_loss_on_every_turn(gemma, tmp_path):
    folder, reference = gemma
    turns = [("user", "One?"), ("assistant", "Two canvases."), ("user", "More?"), ("assistant", "No.")]
    messages = [{"role": role, "content": text} for role, text in turns]
    task = {"name": "custom"}
    for split, chat in ("train_data", messages), ("eval_data", messages[2:]):
        (file := tmp_path / f"{split}.jsonl").write_text(json.dumps({"messages": chat}))
        task[split] = str(file)
    changes = {"finetune": "full", "evaluate": False, "sampling": {"tokens_per_step": None}}
    setup = prepare(config := sft_settings(folder, tmp_path / "run", task=task, **changes))
    model, data = setup.load_policy(), demonstrations(setup.training, setup.task, setup.skeleton, 10)
    stage, expected = Supervised(data, model, config, config.optimizer, 9, 2), 0.0
    replies = [row for row in stage.noised_batch(1) if not row.causal]
    assert [len(row.rates) for row in replies] == [2 * CANVAS, CANVAS] * 2
    assert {row.is_conditioned for row in replies} == {False, True}
    for row in replies:
        for first in range(len(row.clean) - len(row.rates), len(row.clean), CANVAS):
            shown = reference, row.clean[:first], row.sequence[first : first + CANVAS]
            _, logits = gemma_logits(*shown, gemma_logits(*shown)[1] if row.is_conditioned else None)
            expected += torch.nn.functional.cross_entropy(logits, row.clean[first : first + CANVAS]) / 6
    text = row.clean[: len(row.clean) - CANVAS + len("No.") + 1]
    assert text[-1] == END_OF_TURN
    expected += torch.nn.functional.cross_entropy(
        gemma_logits(reference, text, text[:CANVAS])[0][:-1], text[1:]
    )
    assert stage.update(setup.engine.start(model), 1)["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_an_update_is_the_policy_gradient_of_the_kept_draws(gemma, tmp_path):
    """Each step is run again by transformers, with the last one's logits as a constant."""
    folder, reference = gemma
    changes = {"objective": {"kl_weight": 0}, "optimizer": {"max_grad_norm": 1e9, "learning_rate": 0}}
    config = settings(folder, tmp_path, TINY, changes, curriculum={"p_pure": 0.0})
    with learner(config) as (stage, engine), graded_by(by_checksum):
        metrics = stage.step().metrics
        found = engine.read("exp_avg", "layers.0.self_attn.o_proj.weight") / (1 - 0.9)
        assert torch.equal(engine.read(WEIGHTS, "norm.weight"), reference.model.decoder.norm.weight)

    rollouts, loss = stage.rollouts, 0
    weight = reference.model.decoder.layers[0].self_attn.o_proj.weight.requires_grad_()
    for (b, g, _), writes in rollouts.writes.items():
        total, positions = 0, set()
        for step, start in enumerate(writes.start_K.tolist()):
            if start not in writes.start_K[:step]:
                earlier = None
            text = torch.cat([rollouts.starts[b].prompt, rollouts.tokens_BGN[b, g, :start]])
            logits = (
                gemma_logits(reference, text, writes.before_KL[step], earlier)[1] / writes.temperature_K[step]
            )
            given = torch.nn.functional.pad(rollouts.starts[b].canvas_N, (0, 2), value=-1)[
                start : start + CANVAS, None
            ]
            earlier = logits.detach().where(given < 0, -1e4 * (torch.arange(VOCAB) != given))
            kept = (writes.tokens_KL[step] >= 0).nonzero()[:, 0]
            total += logits.log_softmax(1)[kept, writes.tokens_KL[step, kept]].sum()
            positions |= set((start + kept).tolist())
        assert not rollouts.teacher_BGN[b, g, list(positions)].any()
        loss -= rollouts.advantages_BG[b, g] * total / max(1, len(positions)) / 4
    [expected] = torch.autograd.grad(loss, weight)
    weight.requires_grad_(False)
    assert (found - expected).norm() < 1e-3 * expected.norm() and metrics["sampler_gap"] < 1e-3
    for start, tokens_GN in zip(rollouts.starts, rollouts.tokens_BGN, strict=True):
        assert (tokens_GN == start.canvas_N)[:, start.canvas_N >= 0].all()
    assert rollouts.teacher_BGN.any()


def test_episodes_resume_in_mid_round_on_the_samplers_states(gemma, tmp_path):
    """The teacher's turns make the calls, and the model writes what is left."""
    own = {"finetune": "lora", "curriculum": {"p_pure": 0.0}, "model": {"path": gemma[0]}}
    own |= {"sampling": {"length": 72, "steps_per_canvas": 2}, "objective": {"states": 1}}
    train = partial(ca.run, "train", **merged([agent_settings(), TINY, own]))
    with graded_by(by_checksum):
        train(output=tmp_path / "whole")
        with terminated_at(1):
            train(output=tmp_path / "cut")
        train(output=tmp_path / "cut", resume=True)
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    first, last = rows(tmp_path / "whole")
    assert first["turns"] > 1 and first["sampler_gap"] < 1e-3 and first["grad_norm"] > 0 and last["kl"] > 0


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({"objective": {"name": "diffu-grpo"}}, "the objective diffu-grpo needs a mask token"),
        ({"objective": {"distillation": 0.1}}, "objective.distillation needs a mask token"),
        ({"guidance": {"name": "adaptive"}}, "the guidance adaptive needs a mask token"),
        ({"guidance": {"name": "igpo"}}, "the guidance igpo needs a mask token"),
        ({"sampling": {"top_p": 0.9}}, "sampling.top_p cannot be used"),
    ],
)
def test_what_needs_masks_is_refused_before_weights_load(gemma, tmp_path, changes, line):
    with (
        patch.object(Setup, "load_policy", side_effect=AssertionError),
        pytest.raises(InputError, match=line),
    ):
        run(gemma[0], tmp_path, TINY, changes)


def test_generate_fills_gaps_around_given_text(gemma, capsys):
    generate.main(["--model.path", str(gemma[0]), "--canvas", "a[MASK:2]bc[MASK]d", "--sampling.steps", "2"])
    text = capsys.readouterr().out.removesuffix("\n")
    assert text.startswith("a") and "bc" in text and text.endswith("d") and len(text) > 4
