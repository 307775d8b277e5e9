"""One forward over a block model's states, against a forward of transformers for each block of each row."""

import copy

import numpy as np
import pytest
import torch

import canvasanneal as ca
from canvasanneal.methods.loading import OBJECTIVES
from canvasanneal.models.layout import places
from canvasanneal.rl.contexts import Contexts
from canvasanneal.rl.likelihood import IGNORED, View, view_logprobs
from tests.models.checkpoints import (
    AUTOREGRESSIVE,
    BLOCK,
    BLOCK_FAMILIES,
    published_tensors,
    random_ids,
    reference_logits,
)
from tests.models.conftest import checkpoint
from tests.rl.groups import MASK, config_of, group_of, viewer
from tests.rl.naive import block_by_block

__all__ = ["checkpoint"]


def views_of(mask_id):
    """Ragged prompts that begin alike, and rows that share a prefix, a state, or nothing."""
    rng, views = np.random.default_rng(0), []
    [start] = random_ids(14)
    for length in (14, 9, 3):
        tokens, masked = rng.integers(0, 200, (4, 11)), rng.random((4, 11)) < 0.6
        tokens[:3, :6], masked[:2] = tokens[0, :6], True
        targets = np.where(masked & (rng.random((4, 11)) < 0.9), tokens, IGNORED)
        targets[2, 5:] = IGNORED
        views.append(
            View(
                Contexts.shared(start[:length].numpy(), len(tokens)),
                np.where(masked, mask_id, tokens),
                targets,
                tokens,
            )
        )
    return views


@pytest.mark.parametrize("family", [*BLOCK_FAMILIES, AUTOREGRESSIVE[0]])
def test_one_forward_gives_the_scores_and_gradients_of_a_forward_for_each_block(checkpoint, family):
    model, reference = checkpoint(family).load().requires_grad_(), copy.deepcopy(checkpoint(family).reference)
    views = views_of(model.mask_id)
    if family in AUTOREGRESSIVE:  # it has gained a mask
        reference.resize_token_embeddings(model.vocab_size, mean_resizing=False)
        reference.load_state_dict({name: place.weight for name, place in places(model).items()})
    expected = torch.stack(
        [
            block_by_block(lambda ids: reference_logits(reference, family, ids), view, BLOCK, model.mask_id)
            for view in views
        ]
    )
    found = view_logprobs(model, views)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
    (weights * found).sum().backward(), (weights * expected).sum().backward()
    ours = places(model, {name: weight.grad for name, weight in model.named_parameters()})
    theirs = published_tensors(family, [(name, weight.grad) for name, weight in reference.named_parameters()])
    for name, gradient in theirs.items():
        assert (ours[name].weight - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6, name


@pytest.mark.parametrize("family", ["sdar", "qwen3"])
def test_the_one_step_likelihood_is_that_of_blocks_drawn_in_one_step(checkpoint, family):
    model, [prompt] = checkpoint(family).load(), random_ids(6)
    tokens = ca.sample(model, [prompt], length=9, temperature=1.0, group_size=3, tokens_per_step=BLOCK).tokens
    view = View(
        Contexts.shared(prompt.numpy(), 3), np.full((3, 9), model.mask_id), tokens.numpy(), tokens.numpy()
    )
    expected = block_by_block(model.logits, view, BLOCK, model.mask_id)
    torch.testing.assert_close(ca.one_step_logprobs(model, prompt, tokens), expected, atol=1e-4, rtol=1e-4)


def test_a_prompt_and_a_shared_prefix_run_once(checkpoint):
    model, ran, [prompt, ids] = checkpoint("sdar").load(), [], random_ids(40, 6 * 16)
    model.embed_tokens.register_forward_hook(lambda _, inputs, output: ran.append(len(output)))
    tokens = ids.view(6, 16)
    tokens[:, :8] = tokens[0, :8]
    ca.one_step_logprobs(model, prompt, tokens)
    assert ran == [(40 + 8 + 6 * 4) + (3 * 4 + 6 * 4)]  # clean, then masked


@pytest.mark.parametrize("name", sorted(set(OBJECTIVES) - {"trajectory"}))  # which shows what was shown
def test_what_follows_an_end_token_is_neither_shown_nor_scored(name):
    """The sampler never wrote it, and it would give the end away."""
    group = group_of(live=(1, 5, 8, 12))
    views, live = (
        viewer(config_of(name), BLOCK).views(group, 0, np.random.default_rng(0)),
        group.live_BGN[0].numpy(),
    )
    assert all((view.canvas_GN[~live] == MASK).all() for view in views)
    assert all((view.targets_GN[~live] == IGNORED).all() for view in views)
    assert np.any([view.targets_GN != IGNORED for view in views], axis=(0, 2)).all()
