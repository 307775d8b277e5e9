"""Truncation, the rules of remasking and the choice of rows, through the sampler."""

import pytest
import torch
from scipy.stats import chisquare

import canvasanneal as ca
from canvasanneal.sampling.batcher import Batcher, fit_settings
from canvasanneal.sampling.budget import tokens_run
from canvasanneal.sampling.config import SamplingConfig
from tests.models.checkpoints import MASK
from tests.ops.test_truncation import assert_follows, truncated
from tests.sampling.naive import naive_block_sample, naive_sample
from tests.sampling.test_sampler import PROMPTS, assert_same, canvases


@pytest.mark.parametrize("remasking", ["entropy", "margin"])
def test_remasking_equals_the_naive_loop(checkpoint, remasking):
    source, starts = checkpoint("dream"), canvases(16, 5, 0, 9, 0)
    out = ca.sample(
        source.load(), PROMPTS, length=16, steps=8, block_length=8, canvases=starts, remasking=remasking
    )
    rows = zip(PROMPTS, starts, strict=True)
    assert_same(out, [naive_sample(source, *row, 8, 8, remasking=remasking) for row in rows])
    assert not torch.equal(
        out.commit_step,
        ca.sample(source.load(), PROMPTS, length=16, steps=8, block_length=8, canvases=starts).commit_step,
    )


@pytest.mark.parametrize("remasking", ["entropy", "margin"])
def test_a_block_models_remasking_equals_the_naive_loop(checkpoint, remasking):
    source = checkpoint("sdar")
    model = source.load()
    out = ca.sample(model, PROMPTS, length=13, tokens_per_step=1, remasking=remasking)
    for row, prompt in enumerate(PROMPTS):
        blank = torch.full((13,), model.mask_id)
        expected = naive_block_sample(source.logits, model, prompt, blank, 1, remasking=remasking)
        assert (out.tokens[row].tolist(), out.commit_step[row].tolist()) == expected
    assert not torch.equal(
        out.commit_step, ca.sample(model, PROMPTS, length=13, tokens_per_step=1).commit_step
    )


@pytest.mark.parametrize("family", ["llada", "sdar"])
def test_random_remasking_makes_every_order_as_likely_and_is_keyed(checkpoint, family):
    model, prompt = checkpoint(family).load(), PROMPTS[0][:4]

    def orders(**options):
        settings = {"block_length": 4, "tokens_per_step": 1, "remasking": "random", "group_size": 480}
        return ca.sample(model, [prompt], length=4, **settings, **options).commit_step

    counts = (first := orders()).unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24 and chisquare(counts).pvalue > 1e-3
    assert torch.equal(orders(rows=range(9)), first[:9])
    assert not torch.equal(orders(rows=range(9), seed=1), first[:9])


@pytest.mark.parametrize("family", ["llada", "sdar", "modernbert"])
def test_draws_are_truncated_and_their_records_are_not(checkpoint, family):
    source, prompt, options = checkpoint(family), PROMPTS[3], {"top_p": 0.8, "top_k": 12}
    model = source.load()
    logits = source.logits(torch.cat([prompt, torch.tensor([model.mask_id])]))[-1].detach().double()
    out = ca.sample(
        model, [prompt], length=1, steps=1, block_length=1, temperature=2.0, group_size=600, **options
    )
    assert_follows(out.tokens[:, 0], truncated(logits, model.mask_id, 2.0, **options))
    entropy = torch.distributions.Categorical(logits=logits).entropy().expand(600, 1)
    expected = (logits / 2).log_softmax(0)[out.tokens], entropy
    torch.testing.assert_close((out.logprobs.double(), out.entropy.double()), expected, rtol=0, atol=1e-4)


def test_records_are_of_the_pass_that_committed_and_zero_where_nothing_was_drawn(checkpoint):
    source, prompt, [canvas] = checkpoint("llada"), PROMPTS[0], canvases(8, 1)
    model = source.load()
    settings = {"canvases": [canvas], "temperature": 1.0, "top_k": 3}
    whole = ca.sample(model, [prompt], length=8, steps=8, block_length=8, **settings)
    tokens, steps = whole.tokens[0], whole.commit_step[0]
    for i in range(1, 8):
        logits = source.logits(torch.cat([prompt, tokens.where(steps < steps[i], MASK)]))[len(prompt) + i]
        drawn_from = torch.distributions.Categorical(logits=logits.detach())
        expected = drawn_from.log_prob(tokens[i]), drawn_from.entropy()
        torch.testing.assert_close((whole.logprobs[0, i], whole.entropy[0, i]), expected, rtol=0, atol=1e-4)
    model.stop_ids = (int(canvas[0]),)
    stopped = ca.sample(model, [prompt], length=8, steps=8, block_length=8, stop_early=True, **settings)
    for name in "logprobs", "entropy":
        assert torch.equal(getattr(stopped, name)[0], getattr(whole, name)[0].where(steps == 0, 0))


def test_each_row_of_a_batch_has_its_own_truncation(checkpoint):
    model, choices = checkpoint("llada").load(), [{}, {"top_p": 0.5}, {"top_k": 1}, {"top_k": 2**70}]
    with Batcher(model, SamplingConfig(8, 4, 8, 2.0, top_k=5), rows=3, width=20) as batcher:
        rows = [batcher.add(PROMPTS[0], key=7, **own)[0] for own in choices]
        while batcher:
            batcher.step()
    alone = [{"top_k": 5}, {"top_k": 5, "top_p": 0.5}, {"temperature": 0.0}, {}]
    for row, own in zip(rows, alone, strict=True):
        expected = ca.sample(
            model, PROMPTS[:1], length=8, steps=4, block_length=8, keys=[7], **{"temperature": 2.0} | own
        )
        assert torch.equal(row.tokens, expected.tokens[0])
    assert len({str(row.tokens) for row in rows}) == 4


@pytest.mark.parametrize(("family", "meant"), [("llada", "dual"), ("sdar", None), ("modernbert", None)])
def test_the_automatic_cache_is_dual_where_a_model_can_use_that(checkpoint, family, meant):
    model = checkpoint(family).load()
    auto, expected, exact = (
        ca.sample(model, PROMPTS, length=16, steps=8, block_length=8, cache=cache)
        for cache in ("auto", meant, None)
    )
    assert torch.equal(auto.tokens, expected.tokens) and torch.equal(auto.logprobs, expected.logprobs)
    assert torch.equal(auto.logprobs, exact.logprobs) == (meant is None)


@pytest.mark.parametrize(("family", "cache"), [("llada-moe", None), ("dream", "dual"), ("sdar", None)])
def test_chosen_rows_are_those_of_the_whole(checkpoint, family, cache):
    model, rows = checkpoint(family).load(), [11, 1, 2, 7, 1]
    whole, some = (
        ca.sample(
            model,
            PROMPTS,
            length=8,
            steps=4,
            block_length=4,
            temperature=1.0,
            group_size=3,
            cache=cache,
            rows=own,
        )
        for own in (None, rows)
    )
    torch.testing.assert_close(
        vars(some),
        {name: None if x is None else x[rows] for name, x in vars(whole).items()},
        rtol=0,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("llada", {}),
        ("llada", {"cache": "prefix"}),
        ("llada", {"cache": "dual", "tokens_per_step": 3}),
        ("sdar", {}),
    ],
    ids=str,
)
def test_the_expected_work_of_a_row_is_what_it_runs(checkpoint, family, mode):
    model, ran, prompt = checkpoint(family).load(), [], PROMPTS[0]
    model.embed_tokens.register_forward_hook(lambda _, inputs, output: ran.append(len(output)))
    canvas = torch.full((24,), model.mask_id).index_fill_(0, torch.arange(13), 7)
    ca.sample(model, [prompt], length=24, steps=12, block_length=8, canvases=[canvas], **mode)
    # A block model also runs the 20 tokens that its group shares, and never stores its last block.
    extra = 20 - model.block_size if model.block_size else 0
    config = fit_settings(model, SamplingConfig(24, 12, 8, **mode))
    assert tokens_run(model, config, len(prompt), canvas) + extra == sum(ran)
