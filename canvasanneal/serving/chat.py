"""Chat completions, whole or in chunks, from one model."""

import secrets
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from canvasanneal.conversation import read_reply
from canvasanneal.errors import InputError, require
from canvasanneal.evaluation.subject import Subject
from canvasanneal.models.policy import Policy
from canvasanneal.sampling.batcher import Batcher, digest, fit_settings
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.serving.choices import Choice
from canvasanneal.serving.prompting import Prompting
from canvasanneal.serving.protocol import ApiError, ChatRequest
from canvasanneal.serving.sampler_thread import SamplerThread

Json = dict[str, Any]


class Chat:
    """Answers chat requests by continuous batching. Use it as a context manager, from one event loop."""

    def __init__(
        self,
        model: Policy,
        name: str,
        sampling: SamplingConfig,
        max_queue: int,
        max_context: int,
        prompting: Prompting = Prompting(),  # noqa: B008
    ) -> None:
        assert model.tokenizer is not None
        self.name, self.created = name, int(time.time())
        self._tokenizer, self._stop_ids = model.tokenizer, model.stop_ids
        self._vocabulary, self._prompting = model.vocab_size, prompting
        self._sampling = fit_settings(model, sampling)
        self._fit = partial(fit_settings, model)
        self._max_queue, self._queued = max_queue, 0
        self._context = min(max_context, model.max_length)
        self._sampler = SamplerThread(Batcher(model, sampling, max_queue, self._context))

    @classmethod
    def load(
        cls, subject: Subject, sampling: SamplingConfig, max_queue: int, context: int, prompting: Prompting
    ) -> Self:
        context = min(context, subject.skeleton.max_length)
        require(
            sampling.length < context,
            f"sampling.length {sampling.length} leaves no room for a prompt in a context of {context} tokens",
        )
        name = subject.adapter or subject.path
        return cls(subject.load(), name, sampling, max_queue, context, prompting)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._sampler.close()

    async def complete(self, request: ChatRequest) -> Json:
        prompt, choices = self._prepare(request)
        async for _ in self._generate(request, prompt, choices):
            pass
        results = [_result(i, choice.message, choice.finish_reason) for i, choice in enumerate(choices)]
        return _header(self.name, "chat.completion") | {"choices": results, "usage": _usage(prompt, choices)}

    async def stream(self, request: ChatRequest) -> AsyncGenerator[Json, None]:
        """The chunks of a completion. A request that is refused raises before the first."""
        prompt, choices = self._prepare(request)
        header = _header(self.name, "chat.completion.chunk")
        if request.stream_options.include_usage:
            header["usage"] = None
        async with aclosing(self._generate(request, prompt, choices)) as updates:
            async for index, delta, reason in updates:
                yield header | {"choices": [{"index": index, "delta": delta, "finish_reason": reason}]}
        if request.stream_options.include_usage:
            yield header | {"choices": [], "usage": _usage(prompt, choices)}

    def _prepare(self, request: ChatRequest) -> tuple[Tensor, list[Choice]]:
        if request.n > self._max_queue:
            raise ApiError(400, f"n is {request.n}; this server allows {self._max_queue}", param="n")
        if self._queued + request.n > self._max_queue:
            raise ApiError(429, "the queue is full; try again shortly", "rate_limit_exceeded")
        try:
            prompt, opening = self._prompting.prompt(request, self._tokenizer)
        except InputError as error:
            raise ApiError(400, str(error), param="messages") from None
        drawing = {
            name: each for name, each in request.draw_settings(self._vocabulary).items() if each is not None
        }
        try:
            self._fit(replace(self._sampling, **drawing))
        except InputError as error:
            raise ApiError(400, str(error)) from None
        length = self._canvas_length(request)
        if len(prompt) + length > self._context:
            message = (  # LiteLLM knows an overflow by OpenAI's opening words
                f"This model's maximum context length is {self._context} tokens, but the prompt has "
                f"{len(prompt)} and the reply {length}; shorten the messages or lower max_tokens"
            )
            raise ApiError(400, message, "context_length_exceeded", "messages")
        limit = min(request.limit or length, length)
        read = partial(read_reply, self._tokenizer, opening.text)
        return prompt, [Choice(request, read, self._stop_ids, limit) for _ in range(request.n)]

    def _canvas_length(self, request: ChatRequest) -> int:
        """The reply's length. Every step pays for the whole canvas, so max_tokens can only shorten it."""
        longest, block = self._sampling.length, self._sampling.block_tokens
        return min(longest, -(-(request.limit or longest) // block) * block)

    async def _generate(
        self, request: ChatRequest, prompt: Tensor, choices: list[Choice]
    ) -> AsyncGenerator[tuple[int, Json, str | None], None]:
        length = self._canvas_length(request)
        settings = {
            "group_size": request.n,
            "length": length,
            "steps": -(-length // self._sampling.block_tokens) * self._sampling.steps_per_block,
            **request.draw_settings(self._vocabulary),
            "seed": secrets.randbits(62) if request.seed is None else request.seed,
            "key": digest(prompt.numpy().tobytes()),  # as sample() does, so that a seed gives its tokens
        }
        self._queued += request.n
        try:
            with self._sampler.start(prompt, **settings) as submission:
                for index in range(request.n):
                    yield index, {"role": "assistant"}, None
                while not all(choice.finish_reason for choice in choices):
                    if isinstance(update := await submission.updates.get(), ApiError):
                        raise update
                    index, tokens = update
                    if (choice := choices[index]).finish_reason:
                        continue
                    delta = choice.advance(tokens)
                    if choice.finish_reason:
                        self._sampler.drop(submission, index)
                    if delta:
                        yield index, delta, None
                    if choice.finish_reason:
                        yield index, {}, choice.finish_reason
        finally:
            self._queued -= request.n


def plain_completion(model: str, text: str, **fields: Any) -> Json:
    """A completion that no sampler wrote."""
    choice = _result(0, {"role": "assistant", "content": text, **fields}, "stop")
    return _header(model, "chat.completion") | {"choices": [choice], "usage": _usage(torch.empty(0), [])}


def _header(model: str, kind: str) -> Json:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _result(index: int, message: Json, reason: str | None) -> Json:
    """One entry of `choices`. OpenAI's schema requires the two nulls."""
    message = message | {"refusal": None}
    return {"index": index, "message": message, "logprobs": None, "finish_reason": reason}


def _usage(prompt: Tensor, choices: list[Choice]) -> Json:
    written = sum(choice.token_count for choice in choices)
    return {"prompt_tokens": len(prompt), "completion_tokens": written, "total_tokens": len(prompt) + written}
