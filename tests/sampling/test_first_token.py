"""Nemotron's decoding, against its authors' procedure run on transformers' Ministral 3 with no cache."""

import pytest
import torch
from torch.testing import assert_close

import canvasanneal as ca
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from tests.models.checkpoints import BLOCK, MASK, open_logits, random_ids
from tests.sampling.test_blocks import canvases

PROMPTS = random_ids(9, 3, 18, 0)


@torch.no_grad()
def published_sample(reference, prompt, canvas, tokens_per_step=1, threshold=None, causal=False):
    """The tokens, and the pass that committed each."""
    size = 1 if causal else BLOCK
    ids = torch.cat([prompt, canvas, torch.full((-len(canvas) % size,), MASK)])
    commit_pass, number = torch.full_like(ids, -1), 0
    for first in range(len(prompt), len(ids), size):
        while masked := [i for i in range(first, first + size) if ids[i] == MASK]:
            logits = open_logits(reference, ids[: first + size], first)
            if masked[0] == first > 0:
                masked, logits[first] = [first], logits[first - 1]
            confidence, best = logits.softmax(1).index_fill(1, torch.tensor(MASK), 0).max(1)
            masked.sort(key=lambda i, confidence=confidence: -confidence[i])
            count = max(1, sum(confidence[masked] >= threshold)) if threshold else tokens_per_step
            for i in masked[:count]:
                ids[i], commit_pass[i] = best[i], number
            number += 1
    return (x[len(prompt) :][: len(canvas)].tolist() for x in (ids, commit_pass))


@pytest.mark.parametrize("mode", [{"tokens_per_step": 2}, {"threshold": 0.4}, {"causal": True}], ids=str)
def test_greedy_decoding_is_the_authors(checkpoint, mode):
    source = checkpoint("nemotron")
    model = source.load()
    starts = canvases(model, 13)
    starts[3][2] = 7  # with nothing but masks to see, all positions would tie
    out = ca.sample(model, PROMPTS, length=13, canvases=starts, group_size=2, hints=True, **mode)
    for index, (prompt, canvas) in enumerate(zip(PROMPTS, starts, strict=True)):
        tokens, passes = published_sample(source.reference, prompt, canvas, **mode)
        assert out.tokens[2 * index : 2 * index + 2].tolist() == [tokens] * 2
        assert out.commit_step[2 * index : 2 * index + 2].tolist() == [passes] * 2


@pytest.mark.parametrize("mode", [{"tokens_per_step": 2}, {"threshold": 0.4}, {"causal": True}], ids=str)
def test_the_learner_scores_every_token_as_the_sampler_drew_it(checkpoint, mode):
    model = checkpoint("nemotron").load()
    settings = {"canvases": canvases(model, 13), "group_size": 3, "temperature": 0.8, "hints": True, **mode}
    out = ca.sample(model, PROMPTS, length=13, **settings)
    assert torch.equal(
        out.tokens, ca.sample(model, PROMPTS, length=13, max_batch_tokens=50, **settings).tokens
    )
    for prompt, tokens, steps, drawn in zip(
        PROMPTS, *(x.split(3) for x in (out.tokens, out.commit_step, out.logprobs)), strict=True
    ):
        scored = ca.trajectory_logprobs(
            model, prompt, tokens, steps, temperature=0.8, causal="causal" in mode
        )
        assert_close(scored, drawn, atol=1e-4, rtol=0)


def test_a_later_turn_reuses_the_keys_of_the_text_before_it(checkpoint):
    model, config = checkpoint("nemotron").load(), SamplingConfig(length=10, tokens_per_step=3)
    with Batcher(model, config, 1, 39) as batcher:
        prompt, costs = PROMPTS[0], []
        for _ in range(2):
            [row], before = batcher.add(prompt), batcher.tokens_run
            while batcher:
                batcher.step()
            assert torch.equal(row.tokens, ca.sample(model, [prompt], config).tokens[0])
            prompt = torch.cat([prompt, row.tokens, *random_ids(10, seed=1)])
            costs.append(batcher.tokens_run - before)
    # What is new of the prompt, three blocks that are denoised in one step, and two of them stored.
    assert costs == [9 + 3 * BLOCK + 2 * BLOCK, 2 + 10 + 3 * BLOCK + 2 * BLOCK]
