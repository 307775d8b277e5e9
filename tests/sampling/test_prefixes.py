"""Prefix caching: finished text is computed and stored once, and changes no token."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import canvasanneal as ca
from canvasanneal.ops.backends import backend_for
from canvasanneal.sampling import budget, runner
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.prefix_cache import PrefixCache
from tests.kernels.sanitizer import poisoned_memory
from tests.models.checkpoints import random_ids
from tests.sampling.naive import naive_block_sample
from tests.sampling.queued import asynchronous

SYSTEM, *QUESTIONS = random_ids(22, 5, 3, 7)
PROMPTS = [torch.cat([SYSTEM, question]) for question in QUESTIONS]


def finish(batcher):
    while batcher:
        batcher.step()


def play(batcher, prompts, group_size, turns):
    """Each turn's context, key, member and row. A turn is added as soon as the last one has ended."""
    played = {}

    def add(context, key, members):
        for member, row in zip(members, batcher.add(context, members=members, key=key), strict=True):
            played[row] = context, key, member

    for index, prompt in enumerate(prompts):
        add(prompt, index * turns, range(group_size))
    while batcher:
        for row in batcher.step():
            context, key, member = played[row]
            if (key + 1) % turns:
                ends = [
                    i + 1 for i, token in enumerate(row.tokens.tolist()) if token in batcher.model.stop_ids
                ]
                [result] = random_ids(key % 4, seed=key)
                add(torch.cat([context, row.tokens[: min(ends, default=None)], result]), key + 1, [member])
    return [(*facts, row) for row, facts in played.items()]


@pytest.mark.parametrize("family", ["sdar", "llama"])
def test_every_turn_equals_a_sampler_with_no_cache(checkpoint, family):
    model = checkpoint(family).load()
    with poisoned_memory(), Batcher(model, SamplingConfig(length=9, tokens_per_step=2), 4, 80) as batcher:
        turns = play(batcher, PROMPTS[:2], 1, 3)
    for context, _, _, row in turns:
        expected = naive_block_sample(model.logits, model, context, torch.full((9,), model.mask_id), 2)
        assert (row.tokens.tolist(), row.commit_step.tolist()) == expected


@pytest.mark.parametrize(
    ("family", "mode", "is_late"),
    [
        ("sdar", {}, False),
        ("sdar", {"max_batch_tokens": 90}, True),
        ("llama", {"threshold": 0.3, "max_batch_tokens": 90}, False),
        ("llama", {"causal": True}, True),
        ("nemotron", {"max_batch_tokens": 10**12}, True),
        ("nemotron", {"threshold": 0.3, "max_batch_tokens": 90}, False),
        ("llada2", {"threshold": 0.3, "editing_threshold": 0.2, "max_post_steps": 2}, False),
    ],
    ids=str,
)
def test_turns_that_stop_early_draw_what_they_draw_afresh(checkpoint, monkeypatch, family, mode, is_late):
    model = checkpoint(family).load()
    model.stop_ids = (model.eos_id, *range(30))
    config = SamplingConfig(10, 5, temperature=0.6, top_k=2, stop_early=True, **mode)

    def run():
        with poisoned_memory(), asynchronous() if is_late else nullcontext():
            batcher = Batcher(model, config, 6, 90)
            rows = {(key, member): row for _, key, member, row in play(batcher, PROMPTS[:2], 3, 4)}
        return {name: (row.tokens, row.logprobs) for name, row in rows.items()}, batcher.tokens_run

    reused, few = run()
    monkeypatch.setattr(PrefixCache, "is_on", False)
    afresh, many = run()
    # The C++ kernels give the same bits wherever keys lie, so a tool's timing cannot change a draw.
    torch.testing.assert_close(
        reused, afresh, atol=0 if backend_for(model.device) == "native" else 1e-4, rtol=0
    )
    assert few < 0.7 * many


@pytest.mark.parametrize(("family", "system", "first"), [("sdar", 20, 8), ("llama", 22, 6)])
def test_groups_seated_together_run_their_system_prompt_once(checkpoint, family, system, first):
    model, prompts = checkpoint(family).load(), [torch.cat([SYSTEM, torch.full((3,), i)]) for i in range(16)]
    with Batcher(model, SamplingConfig(length=3, steps=3, temperature=1.0), 32, 28) as batcher:
        for prompt in prompts:
            batcher.add(prompt, group_size=2)
        batcher.step()
        assert batcher.tokens_run == system + 16 * first


@pytest.mark.parametrize("family", ["sdar", "llama"])
def test_a_reply_is_kept_but_for_its_last_block_even_if_cancelled(checkpoint, family):
    model, kept = checkpoint(family).load(), 36  # of 27 + 13 tokens
    with Batcher(model, SamplingConfig(length=13, tokens_per_step=4), 1, 80) as batcher:
        [row] = batcher.add(PROMPTS[0])
        finish(batcher)
        assert batcher.cells_held == kept
        before, [second] = batcher.tokens_run, batcher.add(torch.cat([PROMPTS[0], row.tokens]))
        batcher.step()
        assert batcher.tokens_run - before == 44 - kept
        batcher.step()
        batcher.cancel(second)
        assert batcher.cells_held == 44


def test_long_episodes_keep_few_ranges_and_a_cache_near_their_distinct_tokens(checkpoint, monkeypatch):
    model, ranges = checkpoint("llama").load(), []
    model.stop_ids = (model.eos_id, *range(60))

    def denoise(model, state, plan, longest, run=runner.denoise):
        ranges.append(len(plan.key_bounds) // len(plan.cells_T) // 2)
        run(model, state, plan, longest)

    monkeypatch.setattr(runner, "denoise", denoise)
    monkeypatch.setattr(model, "max_length", 10_000)
    config = SamplingConfig(length=32, tokens_per_step=4, temperature=1.0, stop_early=True)
    with Batcher(model, config, 4, 10_000) as batcher:
        turns = play(batcher, PROMPTS[:2], 2, 32)
        distinct = len(
            {tuple(ids[: i + 1]) for ids in (t[0].tolist() for t in turns) for i in range(len(ids))}
        )
        assert 3 < max(ranges) <= 8 and distinct - 4 <= batcher.cells_held <= distinct + 4 * 32
        assert batcher._schedule.prefixes.pool.reached < 1.5 * distinct + 4 * 36
    context, key, member, row = turns[-1]
    alone = ca.sample(model, [context], config, keys=[key], group_size=2, rows=[member])
    torch.testing.assert_close(row.logprobs, alone.logprobs[0], atol=1e-4, rtol=0)


def test_spare_memory_keeps_histories_while_the_batch_stays_within_its_budget(checkpoint, monkeypatch):
    monkeypatch.setattr(runner, "_can_capture", lambda model: True)
    monkeypatch.setattr(runner.GraphRunner, "_capture", lambda self, step: step)
    monkeypatch.setitem(budget._MOST_TOKENS, "cpu", 100)
    model = checkpoint("sdar").load()

    def run(expects_turns, **settings):
        """The cells held at the end, the most rows in a step, and whether the graphs and cache are kept."""
        running = []
        with Batcher(model, SamplingConfig(length=8, tokens_per_step=4, **settings), 8, 64) as batcher:
            if expects_turns:
                batcher.expect_turns()
            with model.norm.register_forward_hook(lambda *_: running.append(len(batcher._running))):
                play(batcher, random_ids(*[24] * 8), 1, 2)
        return batcher.cells_held, max(running), model in runner._idle

    few, *rest = run(False)
    assert few <= 100 and rest == [100 // 32, True] and run(True, max_batch_tokens=100) == (few, *rest)
    assert run(True) == (run(False, max_batch_tokens=1000)[0], 100 // 32, False)


def test_a_later_batcher_reads_no_keys_of_older_weights(checkpoint, monkeypatch):
    monkeypatch.setattr(runner, "_can_capture", lambda model: True)
    monkeypatch.setattr(runner.GraphRunner, "_capture", lambda self, step: step)
    model = checkpoint("sdar").load()
    before = ca.sample(model, PROMPTS, length=4)
    model.embed_tokens.weight[SYSTEM] *= -1
    after, eager = (ca.sample(model, PROMPTS, length=4, cuda_graphs=on) for on in (True, False))
    torch.testing.assert_close(after.logprobs, eager.logprobs, atol=1e-4, rtol=0)
    assert not torch.allclose(after.logprobs, before.logprobs, atol=1e-2)


def names(text, unit):
    """For each token, all the text that its key depends on."""
    return [text[: i - i % unit + unit].tobytes() + bytes([i]) for i in range(len(text))]


@pytest.mark.parametrize("unit", [1, 4])
@pytest.mark.parametrize("cells", [64, 150, 20_000])
def test_rows_find_their_own_keys_and_none_is_computed_twice_while_there_is_room(unit, cells):
    """Rows come and go at random, some before their first step, over a memory that holds names for keys."""
    cache, rng, memory = PrefixCache(cells, unit), np.random.default_rng(unit), np.full(cells + 1, None)
    texts, rows, places, computed = [np.empty(0, np.int64)], {}, {}, set()
    for _ in range(400):
        new = []
        for slot in sorted(set(range(6)) - set(rows))[: rng.integers(4)]:
            old = texts[-rng.integers(1, min(len(texts), 8) + 1)]
            old = old[: min(48, len(old) if rng.random() < 0.7 else rng.integers(len(old) + 1))]
            text = np.append(old, rng.integers(3, size=rng.integers(1, 4) * 4))
            shared = (len(text) - rng.integers(1, 5)) // unit * unit
            if cache.seat(slot, text[:shared], len(text) - shared, slot) is None:
                assert rows
                break
            rows[slot] = text, shared
            new.append(slot)
        if new:
            sources, targets = cache.moves()
            memory[targets] = memory[sources]
            if rng.random() < 0.2:
                del rows[(slot := new.pop(0))]
                cache.leave(slot)
        places |= {slot: np.concatenate(ranges) for slot, ranges in cache.changed_ranges().items()}
        for slot, first in zip(new, cache.share_out(new), strict=True):
            text, shared = rows[slot]
            text = text[: len(text) // unit * unit]
            memory[places[slot][first:]] = None
            memory[places[slot][first : len(text)]] = np.array(keys := names(text, unit), object)[first:]
            assert cells < 20_000 or computed.isdisjoint(keys[first:shared])
            computed.update(keys[:shared])
        cache.mark_written()
        for slot, (text, _) in list(rows.items()):
            keys = names(text[: len(text) // unit * unit], unit)
            assert memory[places[slot][: len(keys)]].tolist() == keys
            if rng.random() < 0.4:
                cache.keep(slot, text)
                cache.leave(slot)
                computed.update(keys)
                texts.append(rows.pop(slot)[0])
    for slot in rows:
        cache.leave(slot)
    assert cells < 20_000 or cache.pool.held == len(computed)
    assert cache.seat(0, texts[-1][:unit], cells - unit, 0) and cache.pool.held == cells


def test_the_least_recently_used_text_goes_first_and_only_if_that_makes_room():
    cache = PrefixCache(40, 1)

    def reused(token):
        assert cache.seat(0, np.full(10, token), 1, 0)
        [first] = cache.share_out([0])
        cache.mark_written()
        cache.leave(0)
        return first

    assert [reused(token) for token in (1, 2, 3, 1, 4, 1, 3)] == [0, 0, 0, 10, 0, 10, 10]
    assert cache.seat(1, np.full(10, 4), 1, 1) and cache.seat(2, np.full(10, 5), 25, 2) is None
    assert [reused(token) for token in (1, 3, 2)] == [10, 10, 0]
