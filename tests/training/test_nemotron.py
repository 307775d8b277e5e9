"""Nemotron through SFT, RL and saving."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.training.preflight.checks import prepare
from canvasanneal.training.sft import Supervised, demonstrations
from tests.episodes.support import agent_settings, write_agent
from tests.models.checkpoints import BLOCK, edit_json, open_logits, random_ids, write_checkpoint
from tests.training.support import assert_identical, rows, run, terminated_at
from tests.training.test_block_models import sft_settings
from tests.training.test_objectives import by_checksum, graded_by


@pytest.fixture
def reference(tmp_path):
    return write_checkpoint(tmp_path / "base", "nemotron", tokenizer=True)


def test_sft_adds_the_next_token_loss_at_the_configs_weight(reference, tmp_path):
    edit_json(tmp_path / "base" / "config.json", ar_loss_weight=1.5, dlm_loss_weight=0.5)
    config = sft_settings(tmp_path / "base", tmp_path / "run", finetune="full")
    setup = prepare(config)
    model, data = setup.load_policy(), demonstrations(setup.training, setup.task, setup.skeleton, 10)
    stage, expected = Supervised(data, model, config, config.optimizer, 9, 2), 0.0
    for row in (row for row in stage.noised_batch(1) if not row.causal):
        start, clean = len(row.clean) - len(row.rates), row.clean
        assert len(row.rates) % BLOCK == 0 and model.end_of_turn_id in clean[-BLOCK:]
        next_token = open_logits(reference, clean, len(clean)).log_softmax(1).roll(1, 0)
        end = start + clean[start:].tolist().index(model.end_of_turn_id)
        total = 3 * sum(next_token[i, clean[i]] for i in range(start, end + 1))
        for first in range(start, len(clean), BLOCK):
            ids = torch.cat([clean[: first + 1], row.sequence[first + 1 : first + BLOCK]])
            logprobs = open_logits(reference, ids, first).log_softmax(1)
            logprobs = torch.cat([next_token[: first + 1], logprobs[first + 1 :]])
            total += sum(logprobs[i, clean[i]] for i in range(first, first + BLOCK) if i in row.positions)
        expected -= total.item() / len(row.rates) / 2
    assert stage.update(setup.engine.start(model), 1)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sampling", [{"threshold": 0.3}, {"causal": True}], ids=str)
def test_rl_after_a_teachers_prefix_is_on_policy_and_resumes(reference, tmp_path, sampling):
    changes = {
        "objective": {"name": "trajectory", "distillation": 0.1},
        "sampling": {"length": 14, "temperature": 2.0, **sampling},
        "curriculum": {"p_pure": 0.0},
        **{"finetune": "lora", "steps": 2, "updates_per_round": 2, "batch_size": 3, "evaluate": False},
    }
    with graded_by(by_checksum):
        run(tmp_path / "base", tmp_path / "whole", changes)
        with terminated_at(1):
            run(tmp_path / "base", tmp_path / "cut", changes)
        run(tmp_path / "base", tmp_path / "cut", changes, resume=True)
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    first, last = rows(tmp_path / "whole")
    assert first["guided_fraction"] > 0 and first["sampler_gap"] < 1e-5 and last["kl"] > 0


def test_each_turn_of_an_episode_counts_its_blocks_from_its_own_context(tmp_path):
    agent = ca.load_model(folder := write_agent(tmp_path / "agent", "nemotron"))
    agent.lm_head.weight[:, 1:] *= 0.5  # or one random token would crowd out the calls
    ca.save_model(agent, folder, overwrite=True)
    settings = agent_settings() | {"batch_size": 4, "objective": {"name": "trajectory"}}
    ca.run("train", model={"path": str(folder)}, output=str(tmp_path / "run"), **settings)
    logged = rows(tmp_path / "run")[0]
    assert logged["turns"] > 1.5 and logged["guided_fraction"] > 0 and logged["sampler_gap"] < 1e-4


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_merged_adapter_is_saved_in_the_published_layout(reference, tmp_path, quantize):
    model = ca.add_lora(ca.load_model(tmp_path / "base", quantize=quantize), rank=2, targets="all")
    generator, [ids] = torch.Generator().manual_seed(0), random_ids(30)
    for name, factor in model.named_parameters():
        if ".lora." in name:
            factor.data.normal_(std=0.02, generator=generator)
    ca.save_adapter(model, tmp_path / "adapter")
    ca.save_model(model, tmp_path / "saved")
    published, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "saved"))
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("base", "saved")]
    assert saved.keys() == published.keys() and configs[0] == configs[1]
    before = open_logits(reference, ids, 22)[22:]
    reference.lm_head.load_state_dict({"weight": saved.pop("diffusion_head.weight")})
    reference.model.load_state_dict({name.removeprefix("encoder."): x for name, x in saved.items()})
    after = open_logits(reference, ids, 22)[22:]
    adapted = ca.load_model(tmp_path / "base", adapter=tmp_path / "adapter")
    assert not torch.allclose(after, before, atol=0.1)
    assert_close(adapted.logits(ids, 22)[22:], after, atol=2e-4, rtol=0)
    assert (model.logits(ids, 22)[22:] - after).norm() < (0.1 if quantize else 1e-4) * after.norm()
