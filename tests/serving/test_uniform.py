"""Serving a model with uniform noise, whose open canvas is only a draft."""

import openai
import pytest

from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.small import build_small_model
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.sampler import sample
from tests.serving.servers import client_of, say


def test_a_stream_has_only_finished_canvases_and_truncation_is_refused():
    model = build_small_model(
        SmallModelConfig(hidden=16, heads=1, family="diffusion-gemma", canvas=4), seed=0
    )
    sampling = SamplingConfig(length=12, steps=9)
    [tokens] = sample(
        model, [model.tokenizer.encode_prompt(say("Hello"))], sampling, seed=0, temperature=2.0
    ).tokens
    with client_of(model, sampling) as client:
        request = {"model": "small", "messages": say("Hello"), "seed": 0, "temperature": 2.0}
        chunks = client.chat.completions.create(**request, stream=True, top_p=1, extra_body={"top_k": -1})
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        with pytest.raises(openai.BadRequestError, match="top_p cannot be used with this model"):
            client.chat.completions.create(**request, top_p=0.5)
    assert text == model.tokenizer.decode(tokens) and len(text) > 8
