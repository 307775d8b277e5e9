"""Whether a domain's policy and tools fit the model, found before its weights are read."""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastapi import Request

from canvasanneal.errors import require
from canvasanneal.evaluation.subject import Subject
from canvasanneal.serving.app import empty_app
from canvasanneal.serving.chat import plain_completion
from canvasanneal.serving.config import Tau2Config
from canvasanneal.serving.prompting import Prompting
from canvasanneal.serving.protocol import ChatRequest
from canvasanneal.serving.server import in_background
from canvasanneal.serving.tau2.harness import Play
from canvasanneal.serving.tau2.roles import SILENCE, Party


def check_first_turn(config: Tau2Config, domain: str, subject: Subject, folder: Path) -> None:
    context, canvas = min(config.max_context, subject.skeleton.max_length), config.sampling.length
    for request in _first_requests(config, domain, folder / f"{domain}-first-turn.log")[:1]:
        tokens = len(Prompting.of(subject, prefers_list=True).prompt(request, subject.tokenizer).ids)
        room = context - tokens - canvas
        needs = f"{domain}'s first turn takes {tokens:,} tokens and a reply {canvas:,}"
        limit = "max_context" if context == config.max_context else "the model's context"
        require(
            room >= 0,
            f"{needs}, but {limit} is {context:,}; leave {domain} out of domains, or use a longer context",
        )
        print(f"{needs}, which leaves {room:,} of {context:,} for the conversation", file=sys.stderr)


def _first_requests(config: Tau2Config, domain: str, log: Path) -> list[ChatRequest]:
    """The agent's first requests, which only the harness knows. It plays two steps with no model at all."""
    app, requests = empty_app(), []
    app.post("/customer/chat/completions")(lambda: plain_completion("customer", "Hi."))

    @app.post("/agent/chat/completions")
    async def agent(request: Request) -> dict[str, Any]:
        requests.append(ChatRequest.parse(await request.body()))
        return plain_completion("agent", SILENCE)

    short = replace(config, limit=1, trials=1, max_steps=2)
    with TemporaryDirectory() as scratch, in_background(app) as url:
        customer = Party("user_url", f"{url}/customer", "customer")
        play = Play(short, domain, Path(scratch, "first-turn"), log, f"{url}/agent", customer, url)
        status = play.run()
        if not requests:
            play.grades(status)  # raises with the harness's reason
    log.unlink()
    return requests
