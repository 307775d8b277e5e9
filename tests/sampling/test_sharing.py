"""Rows in the same state share a pass, and draw what each would have drawn alone."""

from unittest.mock import patch

import pytest
import torch

import canvasanneal as ca
from canvasanneal.ops.sampling import head_draw
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from tests.kernels.sanitizer import poisoned_memory
from tests.models.checkpoints import random_ids

PROMPTS, GROUP = random_ids(9, 3, 6), 6
CASES = [
    ("llada", {}),
    ("dream", {"cache": "prefix"}),
    ("llada-moe", {"cache": "dual"}),
    ("llada", {"cache": "dual", "threshold": 0.3}),
    ("modernbert", {}),
    ("sdar", {"stop_early": True}),
    ("llada2", {"threshold": 0.3}),
    ("llama", {}),
    ("llama", {"threshold": 0.2, "max_batch_tokens": 70}),
    ("llama", {"remasking": "random"}),
    ("llama", {"causal": True}),
]
# Draws among the two best tokens agree for some steps, and then part.
SETTINGS = {"length": 16, "block_length": 8, "tokens_per_step": 1, "temperature": 0.6, "top_k": 2}


@pytest.mark.parametrize(("family", "mode"), CASES, ids=str)
def test_a_row_draws_the_same_in_its_group_as_alone(checkpoint, family, mode):
    model, settings = checkpoint(family).load(), SETTINGS | mode | {"group_size": GROUP}
    with poisoned_memory():
        together = ca.sample(model, PROMPTS, **settings)
    for member in range(GROUP):
        rows = range(member, len(PROMPTS) * GROUP, GROUP)
        alone = ca.sample(model, PROMPTS, rows=rows, **settings)
        assert torch.equal(alone.tokens, together.tokens[rows])
        assert torch.equal(alone.commit_step, together.commit_step[rows])
        torch.testing.assert_close(alone.logprobs, together.logprobs[rows], atol=1e-4, rtol=0)
    assert len(together.tokens.unique(dim=0)) > len(PROMPTS)


@pytest.mark.parametrize(("family", "mode", "each"), [("llada", {}, 25), ("llama", {"causal": True}, 1)])
def test_each_distinct_state_runs_once(checkpoint, family, mode, each):
    model, ran, distinct = checkpoint(family).load(), [], []
    model.embed_tokens.register_forward_hook(lambda _, inputs, output: ran.append(len(output)))
    with Batcher(model, SamplingConfig(**SETTINGS, **mode), GROUP, 25) as batcher:
        rows = batcher.add(PROMPTS[0], group_size=GROUP)
        while batcher:
            batcher.step()
            distinct.append(len({tuple(batcher.read(row).tolist()) for row in rows}))
    assert ran[1:] == [each * count for count in distinct[:-1]]
    assert distinct[1] < GROUP and distinct[-1] > 1


@pytest.mark.parametrize(("family", "mode"), [("llada", {"cache": "dual"}), ("sdar", {}), ("llama", {})])
@pytest.mark.parametrize("steps", [1, 3, 5, 8])
def test_followers_outlive_a_leader_that_is_cancelled(checkpoint, family, mode, steps):
    model, settings = checkpoint(family).load(), SETTINGS | mode | {"temperature": 0.0}
    [expected] = ca.sample(model, PROMPTS[:1], **settings).tokens
    with poisoned_memory(), Batcher(model, SamplingConfig(**settings), 3, 25) as batcher:
        leader, *others = batcher.add(PROMPTS[0], group_size=3)
        for _ in range(steps):
            batcher.step()
        batcher.cancel(leader)
        batcher.add(PROMPTS[1])  # takes the leader's slot and cells
        while batcher:
            batcher.step()
    assert all(torch.equal(row.tokens, expected) for row in others)


@pytest.mark.parametrize("chunk_rows", [1, 3, 100])
def test_draws_that_share_a_product_equal_those_that_do_not(chunk_rows):
    random = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(7, 16, generator=random), torch.randn(50, 16, generator=random)
    pick, keys = torch.randint(7, (80,), generator=random), torch.arange(80)
    options = {"mask_id": 3, "temperature": torch.rand(80, generator=random), "chunk_bytes": 200 * chunk_rows}
    shared = head_draw(hidden, weight, keys, pick_N=pick, **options)
    torch.testing.assert_close(shared, head_draw(hidden[pick], weight, keys, **options))


def test_a_group_whose_first_step_failed_can_be_cancelled(checkpoint):
    model = checkpoint("sdar").load()
    with Batcher(model, SamplingConfig(**SETTINGS), 3, 25) as batcher:
        rows = batcher.add(PROMPTS[0], group_size=3)
        with patch.object(batcher._runner, "run", side_effect=MemoryError), pytest.raises(MemoryError):
            batcher.step()
        for row in rows:
            batcher.cancel(row)
        assert not batcher
