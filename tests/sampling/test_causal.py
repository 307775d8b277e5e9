"""Causal sampling of a converted model, against transformers running the checkpoint that it came from."""

import pytest
import torch

import canvasanneal as ca
from canvasanneal.errors import InputError
from canvasanneal.models.joints import stored_views
from tests.models.checkpoints import AUTOREGRESSIVE, random_ids

PROMPTS = random_ids(1, 4, 5, 6, 7)


@torch.no_grad()
def next_logits(source, model, ids):
    """The converted model has rows for the mask, which transformers' is given here."""
    hidden = source.reference.model(ids[None]).last_hidden_state[0]
    return hidden @ model.lm_head.weight.T


@pytest.mark.parametrize("family", AUTOREGRESSIVE)
def test_greedy_tokens_and_logprobs_are_those_of_transformers(checkpoint, family):
    source = checkpoint(family)
    model = source.load()
    out = ca.sample(model, PROMPTS, length=9, causal=True)
    assert model.block_size == 4 and out.commit_step.tolist() == [list(range(9))] * len(PROMPTS)
    for prompt, tokens, logprobs in zip(PROMPTS, out.tokens, out.logprobs, strict=True):
        table = next_logits(source, model, torch.cat([prompt, tokens]))[len(prompt) - 1 : -1].log_softmax(1)
        torch.testing.assert_close(logprobs, table[torch.arange(9), tokens], atol=1e-4, rtol=0)
        table[:, model.mask_id] = -torch.inf
        assert torch.equal(tokens, table.argmax(1))


@pytest.mark.parametrize("length", [0, 1, 4, 5, 6, 7])
def test_the_learner_scores_what_the_sampler_drew_around_a_teachers_tokens(checkpoint, length):
    model, [prompt] = checkpoint("llama").load(), random_ids(length)
    canvas = torch.full((10,), model.mask_id)
    canvas[[1, 2, 6]] = 9
    out = ca.sample(model, [prompt], length=10, temperature=0.7, canvases=[canvas], group_size=5, causal=True)
    found = ca.trajectory_logprobs(model, prompt, out.tokens, out.commit_step, temperature=0.7, causal=True)
    torch.testing.assert_close(found, out.logprobs, atol=1e-4, rtol=0)
    assert (out.tokens[:, [1, 2, 6]] == 9).all() and (found[:, [0, 3, 9]] < 0).all()


def test_gradients_are_those_of_transformers_and_shared_beginnings_run_once(checkpoint):
    source, ran = checkpoint("llama"), []
    model = source.load().requires_grad_()
    tokens = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 1, 2], [5, 3, 7, 8, 9], [5, 6, 7, 8, 9]])
    weights = torch.arange(20.0).view(4, 5)
    model.embed_tokens.register_forward_hook(lambda _, inputs, output: ran.append(len(output)))
    found = ca.trajectory_logprobs(model, PROMPTS[3], tokens, torch.arange(5).expand(4, 5), causal=True)
    assert ran == [6 + 4 + 1 + 3]

    reference = source.reference.model
    hidden = reference(torch.cat([PROMPTS[3].expand(4, -1), tokens], 1)).last_hidden_state[:, 5:-1]
    expected = (hidden @ model.lm_head.weight.detach().T).log_softmax(2).gather(2, tokens[..., None])[..., 0]
    (found * weights).sum().backward()
    gradients = stored_views(model, {name: weight.grad for name, weight in model.named_parameters()})
    ours = gradients["layers.0.self_attn.k_proj.weight"]
    [theirs] = torch.autograd.grad((expected * weights).sum(), reference.layers[0].self_attn.k_proj.weight)
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize("family", ["llada", "dream", "sdar"])
def test_a_model_whose_text_looks_both_ways_is_refused(checkpoint, family):
    model = checkpoint(family).load()
    with pytest.raises(InputError, match="finished text is causal"):
        ca.sample(model, PROMPTS, length=32, steps=32, causal=True)
    with pytest.raises(InputError, match="finished text is causal"):
        ca.trajectory_logprobs(model, PROMPTS[1], torch.ones(1, 4).long(), torch.arange(4)[None], causal=True)
