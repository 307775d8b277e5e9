"""Finished text beside an open block, against transformers under the mask that describes them."""

import pytest
import torch
from torch.testing import assert_close

from canvasanneal.errors import InputError
from tests.models.checkpoints import BLOCK, MASK, VOCAB, open_logits, random_ids

[IDS] = random_ids(39)


@pytest.mark.parametrize("open_from", [0, 6, 32, 39])
@pytest.mark.parametrize("family", ["sdar", "llama", "nemotron"])
def test_logits_of_one_open_block_after_finished_text(checkpoint, family, open_from):
    source = checkpoint(family)
    expected = open_logits(source.reference, IDS, open_from, BLOCK if family == "sdar" else 1)
    shifted = {"sdar": 0, "llama": len(IDS), "nemotron": open_from}[family]
    expected[:shifted] = torch.cat([expected[:1], expected[:-1]])[:shifted]
    assert_close(source.load().logits(IDS, open_from)[:, :VOCAB], expected, atol=1e-4, rtol=0)


def test_a_bidirectional_model_sees_the_open_block_from_the_text_too(checkpoint):
    model = checkpoint("dream").load()
    assert torch.equal(model.logits(IDS, open_from=6), model.logits(IDS))
    with pytest.raises(InputError, match="open_from is 40"):
        model.logits(IDS, open_from=40)


@pytest.mark.parametrize("causal_first", [False, True])
def test_blocks_are_counted_from_each_reply_in_a_ragged_batch(checkpoint, causal_first):
    source = checkpoint("nemotron")
    model = source.load()
    model.blocks = model.blocks._replace(causal_first=causal_first)
    texts, starts = [IDS, IDS[:13], IDS[:8], *random_ids(9, seed=1)], [3, 5, 0, 1]
    states = [text.masked_fill(torch.arange(len(text)) % 3 != 1, MASK) for text in texts]
    expected = []
    for text, state, start in zip(texts, states, starts, strict=True):
        for first in range(start, len(text), BLOCK):
            drawn_first = int(causal_first and first > 0)
            ids = torch.cat([text[: first + drawn_first], state[first + drawn_first : first + BLOCK]])
            outputs = open_logits(source.reference, ids, first)
            expected += [outputs[first - drawn_first], *outputs[first + 1 :]]
    positions = [torch.arange(start, len(text)) for text, start in zip(texts, starts, strict=True)]
    logits = model.predict(model.pack(states, positions, texts, starts=starts))
    assert_close(logits, torch.stack(expected), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="give starts"):
        model.pack(states, positions, texts)
    with pytest.raises(InputError, match="lies in the prompt"):
        model.pack(states, positions, texts, starts=[4, 5, 0, 1])
