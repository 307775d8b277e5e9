import time
from contextlib import contextmanager

import openai
import torch

from canvasanneal.sampling.batcher import Batcher
from canvasanneal.serving.app import create_app
from canvasanneal.serving.chat import Chat
from canvasanneal.serving.server import in_background


@contextmanager
def client_of(model, sampling, max_queue=64, api_key=None, name="small"):
    """The official client, talking to a real server on loopback."""
    with (
        Chat(model, name, sampling, max_queue, max_context=2048) as chat,
        in_background(create_app(chat, 10_000, api_key)) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0, timeout=60) as client,
    ):
        yield client


def script(monkeypatch, model, *given, replies=None):
    """Have the sampler write these replies, by leaving it only masks after their end. Returns its prompts.

    A list given as `replies` may be changed later.
    """
    replies, prompts, add = replies or list(given), [], Batcher.add

    def scripted(self, prompt, **settings):
        prompts.append(prompt)
        canvas, reply = (
            torch.full((settings["length"],), model.mask_id),
            model.tokenizer.encode(replies.pop(0)),
        )
        canvas[: len(reply)], canvas[len(reply)] = reply, model.eos_id
        return add(self, prompt, canvas=canvas, **settings)

    monkeypatch.setattr(Batcher, "add", scripted)
    return prompts


def say(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
