"""The host keeps ahead of a GPU: it seldom waits, captures few graphs, and adds little to a step."""

from collections import Counter
from dataclasses import asdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import canvasanneal as ca
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from tests.kernels.sanitizer import poisoned_memory
from tests.models.checkpoints import random_ids
from tests.sampling.census import count_steps
from tests.sampling.queued import Queue, asynchronous

PROMPTS = random_ids(9, 3, 6)
SETTINGS = {"length": 16, "block_length": 8, "tokens_per_step": 1, "temperature": 0.8, "stop_early": True}


@pytest.fixture
def stopping(checkpoint):
    """stopping(family) loads a model with so many end tokens that its rows end at different steps."""

    def load(family):
        model = checkpoint(family).load()
        model.stop_ids = (model.eos_id, *range(25))
        return model

    return load


def test_forty_curriculum_rounds_in_blocks_of_32_capture_few_graphs():
    with asynchronous():
        steps, captures = count_steps(rounds=40, rows=96, block_size=32)
    tokens, filler, replayed = map(sum, zip(*steps, strict=True))
    assert captures <= 120 and replayed > 0.95 * len(steps) > 4000 and filler < 0.05 * tokens


def test_large_steps_get_no_graph_and_no_filler():
    steps, _ = count_steps(rounds=1, rows=96)
    large = [step for step in steps if step.tokens > 8192]
    assert len(large) > 100 and not any(step.filler or step.is_replayed for step in large)


@pytest.mark.parametrize(
    ("family", "mode", "keeps_ahead"),
    [
        ("sdar", {}, True),
        ("llada2", {"tokens_per_step": 4}, True),  # rows part as they finish a block
        ("llama", {"top_k": 2}, True),
        ("llama", {"causal": True}, True),
        ("nemotron", {}, True),
        ("llada", {"cache": "dual", "stop_early": False, "group_size": 1}, True),
        ("llada", {"cache": "dual"}, False),
        ("sdar", {"threshold": 0.3}, False),
        ("sdar", {"editing_threshold": 0.2, "max_post_steps": 1}, False),
    ],
    ids=str,
)
def test_reading_a_step_late_changes_no_result(stopping, family, mode, keeps_ahead):
    model, settings = stopping(family), SETTINGS | {"group_size": 3} | mode
    expected = ca.sample(model, PROMPTS, **settings)
    with poisoned_memory(), Queue().watching() as queue:
        late = ca.sample(model, PROMPTS, **settings)
    torch.testing.assert_close(asdict(late), asdict(expected), atol=1e-4, rtol=0)
    if settings["stop_early"]:
        assert len(expected.commit_step.amax(1).unique()) > 2
    # Only for the last step is there nothing left to queue.
    assert queue.waits and (queue.waits[:-1] == [1] * (len(queue.waits) - 1)) == keeps_ahead


@pytest.mark.parametrize("family", ["sdar", "llama"])
def test_a_slot_that_is_taken_again_gets_nothing_of_its_last_rows_unread_step(stopping, family):
    model = stopping(family)
    expected = ca.sample(model, PROMPTS, group_size=4, keys=range(3), **SETTINGS)
    with poisoned_memory(), Queue().watching(), Batcher(model, SamplingConfig(**SETTINGS), 3, 25) as batcher:
        [cancelled] = batcher.add(PROMPTS[0], key=9)
        rows = [row for key in range(3) for row in batcher.add(PROMPTS[key], group_size=4, key=key)]
        ended = batcher.step()
        batcher.cancel(cancelled)
        while batcher:
            ended += batcher.step()
            for row, tokens in zip(rows, expected.tokens, strict=True):
                finished = batcher.finished_length(row)
                assert torch.equal(batcher.read(row)[:finished], tokens[:finished])
    assert Counter(ended) == Counter(rows) and cancelled.tokens is None
    assert torch.equal(torch.stack([row.commit_step for row in rows]), expected.commit_step)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["sdar", "llada2", "llama"])
def test_real_graphs_that_are_read_late_sample_as_a_cpu_does(stopping, family):
    model = stopping(family)
    expected = ca.sample(model, PROMPTS, group_size=3, **SETTINGS)
    late = ca.sample(model.cuda(), PROMPTS, group_size=3, **SETTINGS)
    torch.testing.assert_close(asdict(late), asdict(expected), atol=1e-3, rtol=0)


def test_logits_that_fail_only_after_a_rows_end_do_not_fail_it(checkpoint):
    model, settings = checkpoint("llama").load(), SETTINGS | {"causal": True, "temperature": 0.0}
    [[first, *_]] = ca.sample(model, PROMPTS[:1], **settings).tokens.tolist()
    model.stop_ids = (model.eos_id, first)
    model.embed_tokens.register_forward_hook(
        lambda _, inputs, output: output.masked_fill((inputs[1] == first)[:, None], torch.nan)
    )
    with Queue().watching() as queue:
        assert ca.sample(model, PROMPTS[:1], **settings).tokens[0, :2].tolist() == [first, model.eos_id]
    assert queue.steps == 2


def test_a_cpu_runs_no_row_past_its_end(checkpoint):
    model, ran = checkpoint("llama").load(), []
    tokens = ca.sample(model, PROMPTS, causal=True, **SETTINGS).tokens
    model.stop_ids = (model.eos_id, int(tokens[0, 2]), int(tokens[1, 7]))
    model.embed_tokens.register_forward_hook(lambda _, inputs, output: ran.append(len(output)))
    steps_B = ca.sample(model, PROMPTS, causal=True, **SETTINGS).commit_step.amax(1) + 1
    assert steps_B.min() <= 3
    assert ran[1:] == [int((steps_B > step).sum()) for step in range(1, steps_B.max())]


@pytest.mark.parametrize(("family", "mode"), [("llada", {"cache": "dual"}), ("sdar", {})])
def test_the_sampler_adds_few_torch_calls_to_the_models(checkpoint, monkeypatch, family, mode):
    """In a small step on a CPU, each costs more than its arithmetic."""
    model, calls = checkpoint(family).load(), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append(op)
            return op(*args, **kwargs or {})

    def draw(*arguments, own=model.draw, **options):
        before, results = len(calls), own(*arguments, **options)
        del calls[before:]
        return results

    monkeypatch.setattr(model, "draw", draw)
    with Batcher(model, SamplingConfig(**SETTINGS, **mode), 1, 25) as batcher:
        batcher.add(PROMPTS[0])
        batcher.step()
        with Counting():
            batcher.step()
    assert len(calls) <= 44, Counter(map(str, calls))
