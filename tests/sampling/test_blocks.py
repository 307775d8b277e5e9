"""The cached sampler of block models, against one that runs the whole sequence at every step."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.pool import Pool
from tests.models.checkpoints import AUTOREGRESSIVE, BLOCK_FAMILIES, random_ids
from tests.sampling.naive import naive_block_sample

PROMPTS = random_ids(9, 3, 16, 6)


def canvases(model, length):
    """Blank, a prefix, a longer one, and tokens scattered so that a later block needs no step."""
    made = torch.full((4, length), model.mask_id)
    [ids] = random_ids(length, seed=5)
    made[1, :3], made[2, :9], made[3, 4:11] = ids[:3], ids[:9], ids[4:11]
    return list(made)


@pytest.mark.parametrize(
    "mode", [{"tokens_per_step": 1}, {"tokens_per_step": 3}, {"threshold": 0.3}], ids=str
)
@pytest.mark.parametrize("family", [*BLOCK_FAMILIES, AUTOREGRESSIVE[0]])
def test_the_cache_changes_no_token(checkpoint, family, mode):
    source = checkpoint(family)
    model = source.load()
    starts = canvases(model, 13)
    logits_of = model.logits if family in AUTOREGRESSIVE else source.logits  # transformers' has no mask
    out = ca.sample(model, PROMPTS, length=13, canvases=starts, group_size=2, **mode)
    for index, (prompt, canvas) in enumerate(zip(PROMPTS, starts, strict=True)):
        tokens, passes = naive_block_sample(logits_of, model, prompt, canvas, **mode)
        assert out.tokens[2 * index : 2 * index + 2].tolist() == [tokens] * 2
        assert out.commit_step[2 * index : 2 * index + 2].tolist() == [passes] * 2


@pytest.mark.parametrize("family", ["sdar", "llama"])
def test_draws_do_not_depend_on_the_room_in_the_cache(checkpoint, family):
    """With less room, rows wait, join a group that is under way, and reuse the cells of others."""
    model = checkpoint(family).load()
    settings = {"temperature": 1.0, "canvases": canvases(model, 13), "group_size": 3, "tokens_per_step": 1}
    roomy = ca.sample(model, PROMPTS, length=13, **settings)
    assert len(roomy.tokens.unique(dim=0)) > 8
    for cells in (1, 50, 75):
        tight = ca.sample(model, PROMPTS, length=13, max_batch_tokens=cells, **settings)
        assert torch.equal(tight.tokens, roomy.tokens) and torch.equal(tight.commit_step, roomy.commit_step)


@pytest.mark.parametrize("family", ["sdar", "llama"])
def test_a_row_stops_at_its_end_token_and_keeps_the_text_before_it(checkpoint, family):
    model = checkpoint(family).load()
    model.stop_ids = (model.eos_id, *range(25))
    whole, stopped = (
        ca.sample(
            model, PROMPTS, length=22, temperature=1.0, group_size=3, stop_early=stop, max_batch_tokens=90
        )
        for stop in (False, True)
    )
    ended = 0
    for full, short, steps in zip(
        whole.tokens.tolist(), stopped.tokens.tolist(), stopped.commit_step, strict=True
    ):
        end = next((i + 1 for i, token in enumerate(full) if token in model.stop_ids), len(full))
        assert short[:end] == full[:end] and set(short[end + model.block_size :]) <= {model.eos_id}
        assert steps.max() == steps[:end].max() or end == len(full)
        ended += end < len(full) - model.block_size
    assert ended >= 3


def test_a_groups_prompt_and_prefix_are_run_and_stored_once(checkpoint):
    model, ran = checkpoint("sdar").load(), []
    assert model.block_size == 4
    model.embed_tokens.register_forward_hook(lambda _, inputs, output: ran.append(len(output)))
    [prompt], canvas = random_ids(100), torch.full((16,), model.mask_id)
    canvas[:8] = 7
    with Batcher(model, SamplingConfig(length=16, tokens_per_step=2, temperature=1.0), 6, 116) as batcher:
        rows, distinct = batcher.add(prompt, canvas=canvas, group_size=6), []
        while batcher:
            batcher.step()
            distinct.append(len({tuple(batcher.read(row).tolist()) for row in rows}))
        assert batcher._state.cache.shape[2] == 1 + 108 + 6 * 8
    assert ran == [112, distinct[0] * 4, distinct[1] * 8, distinct[2] * 4]  # the third also stores a block


def test_rows_join_a_running_batch_and_show_their_finished_blocks(checkpoint):
    model, config = checkpoint("sdar").load(), SamplingConfig(length=10, tokens_per_step=2)
    expected = ca.sample(model, PROMPTS, length=10, tokens_per_step=2).tokens
    with Batcher(model, config, 4, 64) as batcher:
        rows, finished = [], []
        for prompt in PROMPTS:  # each makes the cache grow
            rows += batcher.add(prompt)
            batcher.step()
            finished.append(batcher.finished_length(rows[0]))
            assert torch.equal(batcher.read(rows[0])[: finished[-1]], expected[0, : finished[-1]])
        batcher.cancel(rows[2])
        while batcher:
            batcher.step()
    assert finished == [0, 3, 3, 7]  # the prompt's 9 tokens leave the first block 3 positions
    assert all(torch.equal(rows[index].tokens, expected[index]) for index in (0, 1, 3))


def test_steps_set_the_tokens_of_a_step(checkpoint):
    model = checkpoint("sdar").load()
    by_steps, by_tokens = (
        ca.sample(model, PROMPTS, length=11, steps=4),
        ca.sample(model, PROMPTS, length=11, tokens_per_step=3),
    )
    assert torch.equal(by_steps.commit_step, by_tokens.commit_step)


def test_tokens_per_step_replaces_steps_for_a_bidirectional_model(checkpoint):
    model = checkpoint("llada").load()
    by_tokens = ca.sample(model, PROMPTS, length=16, steps=7, block_length=8, tokens_per_step=2)
    assert torch.equal(by_tokens.tokens, ca.sample(model, PROMPTS, length=16, steps=8, block_length=8).tokens)
    uneven = ca.sample(model, PROMPTS, length=16, block_length=8, tokens_per_step=3).commit_step
    assert uneven[0].bincount().tolist() == [3, 3, 2, 3, 3, 2]


def test_refusals(checkpoint):
    model = checkpoint("sdar").load()
    with pytest.raises(InputError, match="cache is exact and always on"):
        ca.sample(model, PROMPTS, length=8, cache="dual")
    with pytest.raises(InputError, match="tokens_per_step is 0"):
        ca.sample(model, PROMPTS, length=8, tokens_per_step=0)
    with pytest.raises(InputError, match="has a mask"):
        ca.sample(model, [torch.tensor([1, model.mask_id])], length=8)


def test_the_pool_never_hands_out_a_cell_twice_and_loses_none():
    pool, rng, held = Pool(60), np.random.default_rng(0), []
    for _ in range(500):
        if held and rng.random() < 0.55:
            pool.give_back(held.pop(rng.integers(len(held))))
        elif runs := pool.take(*(counts := rng.integers(0, 15, 2).tolist())):
            assert list(map(len, runs)) == counts
            held += runs
        cells = [cell for run in held for cell in run]
        assert len(set(cells)) == len(cells) and all(0 < cell < pool.reached for cell in cells)
    for run in held:
        pool.give_back(run)
    assert pool.take(60) == [range(1, 61)] and pool.take(1) is None


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("family", ["sdar", "llada2"])
def test_the_published_samplers_cases(shared, family, ragged):
    folder = shared / "golden" / family
    cases, data = json.loads((folder / "cases.json").read_text()), load_file(folder / "cases.safetensors")
    model = ca.load_model(folder, block_size=cases["block_size"])
    for case in cases["generate"] + cases["prefill"]:
        name, length = case["name"], case["gen_length"]
        blank = torch.full((length,), model.mask_id)
        prefix = data.get(f"{name}.prefix_ids", blank[:0])
        prompts, starts = [data[f"{name}.prompt_ids"]], [torch.cat([prefix, blank[len(prefix) :]])]
        if ragged:
            prompts, starts = [torch.arange(61), *prompts, torch.arange(2)], [blank, *starts, blank]
        settings = {key: case[key] for key in ("tokens_per_step", "threshold")}
        out = ca.sample(model, prompts, length=length, canvases=starts, **settings)
        assert out.tokens[int(ragged)].tolist() == data[f"{name}.completion_ids"].tolist(), name
        assert out.commit_step[int(ragged)].tolist() == data[f"{name}.commit_rank"].tolist(), name
