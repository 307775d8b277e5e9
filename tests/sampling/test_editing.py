"""Token editing, against a sampler that follows LLaDA2.1's rule and runs the whole sequence at every step."""

from collections import Counter

import pytest
import torch

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from tests.sampling.naive import naive_editing_sample
from tests.sampling.test_blocks import PROMPTS, canvases

EDITING = {"threshold": 0.3, "editing_threshold": 0.15, "max_post_steps": 2}


def listed(writes):
    step_E, column_E = (writes.tokens_KL >= 0).nonzero(as_tuple=True)
    columns = writes.step_K[step_E], writes.start_K[step_E] + column_E, writes.tokens_KL[step_E, column_E]
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize(
    "mode", [EDITING, {"tokens_per_step": 2, "editing_threshold": 0.0, "max_post_steps": 0}], ids=str
)
def test_every_write_is_the_naive_samplers(checkpoint, mode):
    model = checkpoint("llada2").load()
    starts, edits = canvases(model, 13), 0
    out = ca.sample(model, PROMPTS, length=13, canvases=starts, group_size=2, hints=True, **mode)
    for index, (prompt, canvas) in enumerate(zip(PROMPTS, starts, strict=True)):
        tokens, written = naive_editing_sample(model.logits, model, prompt, canvas, **mode)
        last_steps = {position: step for step, position, _ in written}
        edits += len(written) - len(last_steps)
        for row in 2 * index, 2 * index + 1:
            assert out.tokens[row].tolist() == tokens and listed(out.writes[row]) == written
            assert out.commit_step[row].tolist() == [last_steps.get(position, -1) for position in range(13)]
    assert edits > 10


def test_rows_that_share_passes_write_what_they_would_alone(checkpoint):
    """With few tokens for one position a block, rows part and meet again, also as one closes its block."""
    model, canvas = checkpoint("llada2").load(), torch.full((7,), 9)
    canvas[[2, 6]], head = model.mask_id, model.lm_head.weight
    head[2:4], head[4:] = -head[:2], 0  # the two best tokens are always among the first four
    settings = {"length": 7, "temperature": 5.0, "top_k": 2, "editing_threshold": 0.0, "max_post_steps": 3}
    settings |= {"canvases": [canvas], "group_size": 12, "hints": True}
    together = ca.sample(model, PROMPTS[:1], **settings)
    for row, writes in enumerate(together.writes):
        [alone] = ca.sample(model, PROMPTS[:1], rows=[row], **settings).writes
        assert listed(writes) == listed(alone)
        torch.testing.assert_close(writes.logprobs_KL, alone.logprobs_KL, atol=2e-4, rtol=0)


def test_early_stops_and_finished_text_wait_for_the_block_to_close(checkpoint):
    model = checkpoint("llada2").load()
    model.stop_ids = (model.eos_id, *range(15))
    settings = {"length": 14, "temperature": 0.7, **EDITING}
    whole = ca.sample(model, PROMPTS, group_size=3, keys=range(4), **settings)
    with Batcher(model, SamplingConfig(stop_early=True, **settings), 5, 32) as batcher:
        rows = [row for key, ids in enumerate(PROMPTS) for row in batcher.add(ids, group_size=3, key=key)]
        while batcher:
            batcher.step()
            for row, tokens in zip(rows, whole.tokens, strict=True):
                finished = batcher.finished_length(row) * (row.tokens is None)
                assert torch.equal(batcher.read(row)[:finished], tokens[:finished])
    seen = Counter()
    for row, full, writes in zip(rows, whole.tokens.tolist(), whole.writes, strict=True):
        end = next((i + 1 for i, token in enumerate(full) if token in model.stop_ids), len(full))
        assert row.tokens[:end].tolist() == full[:end]
        assert row.writes.start_K.max() < end
        seen["stopped"] += len(row.writes.step_K) < len(writes.step_K)
        seen["end edited away"] += any(
            at < end - 1 and token in model.stop_ids for _, at, token in listed(writes)
        )
    assert min(seen.values()) >= 2


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llada", {}, "needs a block model"),
        ("llama", {}, "needs a block model"),
        ("llada2", {"remasking": "entropy"}, "edits by confidence"),
        ("llada2", {"editing_threshold": 1.5}, "from 0 to 1"),
        ("llada2", {"max_post_steps": -1}, "max_post_steps is -1"),
    ],
)
def test_refusals(checkpoint, family, settings, message):
    with pytest.raises(InputError, match=message):
        ca.sample(checkpoint(family).load(), PROMPTS, length=32, **{"editing_threshold": 0.5} | settings)
