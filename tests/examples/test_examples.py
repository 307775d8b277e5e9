"""Each example runs, and its fused form gives what its plain form does."""

import re

import pytest
import torch
from scipy.stats import chi2_contingency

import canvasanneal as ca
from examples import grpo_loss, own_loop, sampling_loop
from tests.models.checkpoints import write_checkpoint


def test_the_sampling_loops_agree(capsys):
    sampling_loop.main(vocabulary=5000)
    assert "agree: 64 of 64" in capsys.readouterr().out


def test_both_sampling_steps_keep_the_same_draws_as_often():
    """The kept token depends on the temperature and on which of two positions is more confident."""
    logits = torch.tensor([[1.0, 0.5, 0, -0.5, 3], [0, 0.3, 1.2, 0.1, 2]]).expand(4000, -1, -1)
    tokens = torch.full((4000, 2), sampling_loop.MASK_ID)
    steps = sampling_loop.plain_step, sampling_loop.fused_step
    outcomes = torch.stack([step(logits, tokens, 1, 0.7, seed=0) @ torch.tensor([5, 1]) for step in steps])
    counts = (outcomes[..., None] == outcomes.unique()).sum(1)
    assert chi2_contingency(counts).pvalue > 1e-3


def test_the_grpo_losses_agree(capsys):
    grpo_loss.main(vocabulary=5000)
    printed = capsys.readouterr().out
    plain, fused = map(float, re.findall(r"loss (\S+),", printed))
    assert fused == pytest.approx(plain, abs=2e-5) and abs(plain) > 1e-3
    assert float(printed.split()[-1]) < 1e-4


def test_an_own_loop_learns_and_saves_what_it_learned(tmp_path):
    def mean_reward(model):
        prompt = model.tokenizer.encode_prompt([{"role": "user", "content": own_loop.QUESTIONS[0]}])
        rows = ca.sample(model, [prompt], group_size=32, seed=-1, **own_loop.SAMPLING).tokens
        return sum(own_loop.reward(model.tokenizer.decode(row)) for row in rows) / len(rows)

    base = tmp_path / "base"
    write_checkpoint(base, "llada", tokenizer=True)
    own_loop.train(str(base), tmp_path, steps=20)
    before = mean_reward(ca.load_model(base))
    for trained in ca.load_model(base, adapter=tmp_path / "adapter"), ca.load_model(tmp_path / "model"):
        assert mean_reward(trained) > before + 0.25
