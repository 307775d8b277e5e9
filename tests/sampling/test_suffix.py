import warnings

import pytest
import torch

import canvasanneal as ca
from tests.models.checkpoints import EOS, MASK, random_ids

SETTINGS = {"length": 6, "block_length": 6, "tokens_per_step": 1}


def first_logprob_and_warnings(model, prompt, canvas, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = ca.sample(model, [prompt], canvases=[torch.tensor(canvas)], **SETTINGS, **settings)
    return result.logprobs[0, 0].item(), sum("cannot see" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("family", "causal"), [("llada", False), ("sdar", False), ("qwen2", False), ("qwen2", True)]
)
def test_the_warning_comes_exactly_when_the_last_token_cannot_change_the_gap(checkpoint, family, causal):
    model = checkpoint(family).load()
    for prompt in random_ids(4, 5, 7):
        for place in (1, 3):
            canvases = (
                [model.mask_id, *[EOS] * (place - 1), token, *[EOS] * (5 - place)] for token in (7, 8)
            )
            (one, warned), (other, _) = (
                first_logprob_and_warnings(model, prompt, canvas, causal=causal) for canvas in canvases
            )
            assert warned == (one == other)


def test_hints_and_end_tokens_draw_no_warning(checkpoint):
    model, [prompt] = checkpoint("sdar").load(), random_ids(4)
    assert not first_logprob_and_warnings(model, prompt, [MASK] * 5 + [7], hints=True)[1]
    assert not first_logprob_and_warnings(model, prompt, [MASK] * 5 + [EOS])[1]
