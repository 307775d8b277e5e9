"""LLaDA's bound is the chain rule averaged over every order of the tokens, here from transformers."""

import functools
import itertools
import statistics

import pytest
import torch

from canvasanneal.evaluation.likelihood import log_likelihoods
from canvasanneal.models.loading import load_model
from tests.models.checkpoints import BLOCK, MASK, open_logits, random_ids, reference_logits, write_checkpoint


@pytest.fixture(scope="module", params=["llada-moe", "dream", "sdar"])
def models(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    reference = write_checkpoint(folder, request.param)
    return load_model(folder, "cpu"), functools.partial(reference_logits, reference, request.param)


@torch.no_grad()
def over_every_order(models, context, continuation):
    """A block model's orders are those that finish each block before the next."""
    model, logits = models
    text = torch.cat([context, continuation])
    places = range(len(context), len(text))
    size = len(text) + (-len(text) % BLOCK if model.block_size else 0)

    @functools.cache
    def logprobs(shown):
        state, visible = torch.full((size,), MASK), [*range(len(context)), *shown]
        state[visible] = text[visible]
        return logits(state).log_softmax(-1)

    return statistics.mean(
        sum(logprobs(frozenset(order[:i]))[place, text[place]].item() for i, place in enumerate(order))
        for order in itertools.permutations(places)
        if not model.block_size or list(order) == sorted(order, key=lambda place: place // BLOCK)
    )


def test_short_continuations_are_exact(models):
    context, other, *continuations = random_ids(6, 3, 1, 1, 3, 3, 0)
    pairs = [*((context, rest) for rest in continuations), (other, continuations[2])]
    pairs.append((context, torch.cat([continuations[3][:2], continuations[2][2:]])))  # the same last block
    expected = [over_every_order(models, *pair) for pair in pairs]
    assert log_likelihoods(models[0], pairs) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("lengths", [(1, 2), (2, 1)])
def test_options_of_other_lengths_in_one_block_are_scored_whole(models, lengths):
    context, *options = random_ids(5, *lengths)
    pairs = [(context, option) for option in options]
    expected = [over_every_order(models, *pair) for pair in pairs]
    assert log_likelihoods(models[0], pairs) == pytest.approx(expected, abs=1e-3)


@torch.no_grad()
def test_a_first_token_that_is_drawn_causally_comes_first_in_every_order(tmp_path):
    reference, (context, text) = write_checkpoint(tmp_path, "nemotron"), random_ids(6, 6)
    options = [text[:1], text[1:2], text[:3], torch.cat([text[5:], text[1:3]]), text]

    def chain_rule(finished, block, order):
        ids, first = torch.cat([finished, torch.full((BLOCK,), MASK)]), len(finished)
        for place in 0, *order:
            yield (
                open_logits(reference, ids, first)[first + (place or -1)].log_softmax(0)[block[place]].item()
            )
            ids[first + place] = block[place]

    def bound(option):
        return sum(
            statistics.mean(
                sum(chain_rule(torch.cat([context, option[: index * BLOCK]]), block, order))
                for order in itertools.permutations(range(1, len(block)))
            )
            for index, block in enumerate(option.split(BLOCK))
        )

    found = log_likelihoods(load_model(tmp_path), [(context, option) for option in options])
    assert found == pytest.approx(list(map(bound, options)), abs=1e-3)


def test_the_estimate_is_unbiased(models):
    pair = random_ids(4, 4, seed=1)  # 15 maskings
    estimates = [log_likelihoods(models[0], [pair], samples=14, seed=seed)[0] for seed in range(200)]
    error = statistics.stdev(estimates) / len(estimates) ** 0.5
    assert 0 < error < 0.3
    assert statistics.mean(estimates) == pytest.approx(over_every_order(models, *pair), abs=4 * error)


def test_batching_and_neighbours_change_no_draw(models):
    pairs = [random_ids(5, length, seed=length) for length in (7, 9, 2)]
    together = log_likelihoods(models[0], pairs, samples=4)
    apart = [log_likelihoods(models[0], [pair], samples=4, max_batch_tokens=1)[0] for pair in pairs]
    assert together == pytest.approx(apart, abs=1e-3)


def test_options_of_one_token_share_one_sequence(models, monkeypatch):
    model, context = models[0], random_ids(6)[0]
    sizes, forward = [], model.forward
    monkeypatch.setattr(
        model,
        "forward",
        lambda rows, *rest, **named: sizes.append(len(rows)) or forward(rows, *rest, **named),
    )
    assert len(set(log_likelihoods(model, [(context, torch.tensor([i])) for i in range(4)]))) == 4
    assert sizes == [1]
