import pytest
import torch

import canvasanneal as ca
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from tests.models.checkpoints import MASK, random_ids


@pytest.mark.parametrize("cache", [None, "dual"])
def test_rows_with_their_own_settings_join_midway_and_equal_sampling_alone(checkpoint, cache):
    model, prompts = checkpoint("dream").load(), random_ids(5, 20, 2, 11)
    settings = [(16, 8, 0.0), (4, 1, 1.0), (12, 12, 2.0), (8, 2, 0.5)]
    batcher, rows, ended = Batcher(model, SamplingConfig(8, 4, 4, cache=cache), rows=2, width=40), [], []
    for prompt, (length, steps, temperature) in zip(prompts, settings, strict=True):
        rows += batcher.add(prompt, length=length, steps=steps, temperature=temperature, seed=3, key=7)
        ended += batcher.step()
    while batcher:
        ended += batcher.step()
    assert sorted(map(id, ended)) == sorted(map(id, rows))
    for row, prompt, (length, steps, temperature) in zip(rows, prompts, settings, strict=True):
        alone = ca.sample(
            model,
            [prompt],
            length=length,
            steps=steps,
            block_length=4,
            temperature=temperature,
            seed=3,
            keys=[7],
            cache=cache,
        )
        assert torch.equal(row.tokens, alone.tokens[0])
        assert torch.equal(row.commit_step, alone.commit_step[0])


def test_progress_can_be_read_and_a_row_cancelled(checkpoint):
    model, prompts = checkpoint("llada").load(), random_ids(5, 6, 7)
    batcher = Batcher(model, SamplingConfig(8, 4, 4), rows=1, width=16)
    [running], [waiting], [kept] = (batcher.add(prompt) for prompt in prompts)
    batcher.step()
    batcher.cancel(running)
    batcher.cancel(waiting)
    progress = []
    while batcher:
        progress.append((batcher.finished_length(kept), int((batcher.read(kept) == MASK).sum())))
        batcher.step()
    assert progress == [(0, 8), (0, 6), (4, 4), (4, 2)]
    batcher.cancel(kept)
    assert (running.tokens, waiting.tokens, batcher.finished_length(kept)) == (None, None, 8)
    assert torch.equal(
        batcher.read(kept), ca.sample(model, prompts[2:], length=8, steps=4, block_length=4).tokens[0]
    )


@pytest.mark.parametrize("cache", [None, "dual"])
def test_a_failing_row_harms_neither_its_neighbour_nor_its_slot(checkpoint, cache):
    model, good = checkpoint("llada-moe").load(), torch.tensor([1, 2, 3])
    expected = ca.sample(model, [good], length=8, steps=4, block_length=4, cache=cache).tokens[0]
    model.embed_tokens.weight[282] = torch.nan
    batcher = Batcher(model, SamplingConfig(8, 4, 4, cache=cache), rows=2, width=20)
    rows = [batcher.add(prompt)[0] for prompt in (torch.full((9,), 282), good, good, good)]
    batcher.step()
    batcher.read(rows[0])
    assert rows[0].error
    while batcher:
        batcher.step()
    assert "step 0" in rows[0].error
    assert all(row.error is None and torch.equal(row.tokens, expected) for row in rows[1:])
