"""The server against the offline sampler, and under more clients than it has room for."""

import asyncio
from collections import Counter
from contextlib import contextmanager

import openai
import pytest
import torch

from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.small import build_small_model
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.sampler import sample
from canvasanneal.serving.app import create_app
from canvasanneal.serving.chat import Chat
from canvasanneal.serving.config import ServeConfig
from canvasanneal.serving.server import in_background

CLIENTS, CROWD = 16, 200


@pytest.fixture(scope="module")
def model(device, effort):
    # The smaller the model, the more the server's own work weighs.
    shape = SmallModelConfig(hidden=256, layers=4, experts=8, expert_width=256)
    model = build_small_model(SmallModelConfig() if effort == "smoke" else shape, seed=0)
    model.stop_ids = ()  # or the server would win by stopping at an end token
    return model.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


def conversations(count):
    return [
        [{"role": "user", "content": f"Question {i}. " + "Why? " * (8 + 2 * (i % 16))}] for i in range(count)
    ]


@contextmanager
def clients(model, sampling):
    """Yields a function that sends requests all at once, and gives each one's text or 429."""

    async def ask(messages, stream):
        try:
            reply = await client.chat.completions.create(model="small", messages=messages, stream=stream)
        except openai.RateLimitError as error:
            assert error.code == "rate_limit_exceeded"
            return 429
        if stream:
            return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
        assert reply.usage.completion_tokens == sampling.length
        return reply.choices[0].message.content

    async def ask_all(requests, stream):
        return await asyncio.gather(*(ask(messages, stream) for messages in requests))

    with (
        Chat(model, "small", sampling, ServeConfig.max_queue, ServeConfig.max_context) as chat,
        in_background(create_app(chat, ServeConfig.max_request_bytes)) as url,
        asyncio.Runner() as loop,
    ):
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=300)
        yield lambda requests, stream=False: loop.run(ask_all(requests, stream))
        loop.run(client.close())


def test_concurrent_clients_keep_most_of_the_offline_throughput(model, effort, race, report):
    sampling = SamplingConfig(length=64, steps=4 if effort == "smoke" else 32)
    requests = conversations(CLIENTS)
    prompts = list(map(model.tokenizer.encode_prompt, requests))
    with clients(model, sampling) as send:
        contenders = {
            "sample(), offline": lambda: sample(model, prompts, sampling),
            "server": lambda: send(requests),
            "server, streamed": lambda: send(requests, stream=True),
        }
        seconds = race(contenders, rounds=5 if effort == "full" else 2)
    shares = {name: seconds["sample(), offline"] / taken for name, taken in seconds.items()}
    for name, share in shares.items():
        rate = CLIENTS * sampling.length / seconds[name]
        report(
            f"Serving {CLIENTS} clients",
            {"Path": name, "Tokens/s": f"{rate:,.0f}", "Of offline": f"{share:.0%}"},
        )
    if effort == "full" and model.device.type == "cpu":  # a GPU runs this model faster than HTTP carries it
        assert min(shares.values()) >= 0.8


def test_a_crowd_gets_answers_or_a_clean_refusal(model, effort, race, report):
    replies = []
    with clients(model, SamplingConfig(length=32, steps=2 if effort == "smoke" else 8)) as send:
        race({"crowd": lambda: replies.extend(send(conversations(CROWD)))}, rounds=1, warmup=0)
        afterwards = send(conversations(ServeConfig.max_queue))
    kinds = Counter(map(type, replies))
    report(
        f"Serving {CROWD} clients at once",
        {"Queue": ServeConfig.max_queue, "Answered": kinds[str], "429": kinds[int]},
    )
    assert kinds[str] + kinds[int] == CROWD
    assert kinds[str] >= ServeConfig.max_queue
    assert 429 not in afterwards
