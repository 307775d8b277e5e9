"""A teacher behind an OpenAI-compatible endpoint."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import openai

from canvasanneal.endpoints import connect, hide_key, read_key
from canvasanneal.errors import InputError, one_line, require
from canvasanneal.tasks.base import Example, Task
from canvasanneal.teacher.config import TeacherConfig
from canvasanneal.teacher.replies import NO_REPLY, TraceOutcome, read_reply, request_messages, vetted

_AT_FAULT = {
    401: "the key in ${}",
    402: "the credit of the key in ${}",
    403: "the key in ${}",
    404: "teacher.url and teacher.model",
}
_HARMLESS = [{"role": "user", "content": "Say OK."}]
_QUOTA_PAUSE = 10.0  # seconds


class Said(NamedTuple):
    """A reply's message, its texts without the key, and its finish reason."""

    message: Any
    content: str
    thought: str
    refusal: str
    ending: str | None


class _NoCompletion(Exception):
    """The endpoint answered with something other than a chat completion."""


class Endpoint:
    def __init__(self, task: Task, config: TeacherConfig) -> None:
        require(
            config.url and config.model,
            "name a teacher with --teacher.url and --teacher.model, or use --teacher.source data or solver",
        )
        self._task, self._config = task, config
        is_named = config.key_variable != TeacherConfig.key_variable
        self._key = read_key("teacher.key_variable", config.key_variable, required=is_named)
        self._limited_since: float | None = None

    def write(self, examples: Sequence[Example], receive: Callable[[TraceOutcome], None]) -> None:
        """Hand each outcome to `receive` as it arrives. An error, in either, cancels the open requests."""
        loop = asyncio.new_event_loop()
        work = loop.create_task(self._write(examples, receive))

        def finish() -> None:
            with asyncio.Runner(loop_factory=lambda: loop):
                loop.run_until_complete(work)

        with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread already runs a loop
            try:
                thread.submit(finish).result()
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            except KeyboardInterrupt:
                loop.call_soon_threadsafe(work.cancel)
                raise

    async def _write(self, examples: Sequence[Example], receive: Callable[[TraceOutcome], None]) -> None:
        config, queue = self._config, iter(examples)

        async def drain(client: openai.AsyncOpenAI) -> None:
            for example in queue:
                receive(await self._attempt(client, example))

        patience = {"timeout": config.timeout, "max_retries": config.retries}
        client = connect(openai.AsyncOpenAI, "teacher.url", config.url, self._key, **patience)
        async with client, asyncio.TaskGroup() as group:
            for _ in range(config.concurrency):
                group.create_task(drain(client))

    async def _attempt(self, client: openai.AsyncOpenAI, example: Example) -> TraceOutcome:
        spent, limit = Counter[str](), self._config.max_tokens
        for _ in range(self._config.attempts):
            try:
                outcome = await self._try(client, example, limit, spent)
            except (openai.APIError, _NoCompletion) as error:
                outcome = await self._failure(client, example, error)
                break  # the client has already retried whatever a retry can cure
            if outcome.trace:
                break
            if limit and outcome.problem == "cut off":  # hidden thinking would use the same limit up again
                limit *= 2
        detail = one_line(outcome.detail)[:300]
        return replace(
            outcome, detail=detail, prompt_tokens=spent["prompt"], completion_tokens=spent["completion"]
        )

    async def _try(
        self, client: openai.AsyncOpenAI, example: Example, limit: int | None, spent: Counter[str]
    ) -> TraceOutcome:
        messages = request_messages(self._task, example, self._config.words)
        said = self._said(await self._ask(client, messages, limit, spent))
        if said.refusal:
            return TraceOutcome(example, problem="refused", detail=said.refusal)
        outcome = read_reply(self._task, example, said.content, said.ending, said.thought)
        return vetted(self._task, outcome, self._config)

    async def _ask(
        self,
        client: openai.AsyncOpenAI,
        messages: Any,
        limit: int | None,
        spent: Counter[str],
        tools: Any = None,
    ) -> Any:
        """A reply, whose tokens are added to `spent`."""
        try:
            reply = await self._within_quota(client, messages, limit, tools)
        except ValueError as error:
            raise _NoCompletion(error) from None
        read, written, total = (
            getattr(reply.usage, f"{kind}_tokens", None) or 0 for kind in ("prompt", "completion", "total")
        )
        # Some count hidden thinking in the total alone.
        spent.update(prompt=read, completion=max(written, total - read))
        return reply

    async def _within_quota(
        self, client: openai.AsyncOpenAI, messages: Any, limit: int | None, tools: Any = None
    ) -> Any:
        """A reply, after waiting out any rate limit: a quota outlasts the client's own retries."""
        patience = self._config.quota_wait
        while True:
            try:
                reply = await self._request(client, messages, limit, tools)
            except openai.RateLimitError as error:
                self._limited_since = self._limited_since or time.monotonic()
                if _is_unpaid(error) or time.monotonic() - self._limited_since >= patience:
                    raise
                await asyncio.sleep(min(_QUOTA_PAUSE, patience / 10))
            else:
                self._limited_since = None
                return reply

    async def _request(self, client: openai.AsyncOpenAI, messages: Any, limit: int | None, tools: Any) -> Any:
        config = self._config
        # OpenAI's reasoning models take the newer name only, and refuse a request that has the older one.
        max_tokens = None if "max_completion_tokens" in config.request else limit
        reply = await client.chat.completions.create(
            model=str(config.model),
            messages=messages,
            tools=tools or openai.omit,
            max_tokens=max_tokens or openai.omit,
            extra_body=config.request,
        )
        if not isinstance(getattr(reply, "choices", None), list):  # the client passes on any body, unchecked
            raise ValueError(f"not a chat completion: {reply}")
        return reply

    def _said(self, reply: Any) -> Said:
        choice = reply.choices[0] if reply.choices else None
        message = getattr(choice, "message", None)
        refusal = getattr(message, "refusal", None) or ""
        content = getattr(message, "content", None) or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        thought = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or ""
        # A gateway whose provider fails midway still answers with status 200.
        has_failed = getattr(choice, "error", None) or getattr(reply, "error", None)
        ending = "error" if has_failed else getattr(choice, "finish_reason", None)
        content, thought, refusal = (hide_key(str(text), self._key) for text in (content, thought, refusal))
        return Said(message, content, thought, refusal, ending)

    async def _failure(self, client: openai.AsyncOpenAI, example: Example, error: Exception) -> TraceOutcome:
        status, detail = None, str(error)
        if isinstance(error, openai.APIStatusError):  # its text omits a reason given in another layout
            status = 402 if _is_unpaid(error) else error.status_code
            detail = f"status {error.status_code}: {error.body}"
        detail = hide_key(detail, self._key)
        if status in (400, 413, 422) or (status == 403 and not await self._is_barred(client)):
            return TraceOutcome(example, problem="rejected", detail=detail)
        if status in _AT_FAULT:
            check = _AT_FAULT[status].format(self._config.key_variable)
            raise InputError(f"{self._config.url} answered with {detail[:300]}; check {check}") from None
        return TraceOutcome(example, problem=NO_REPLY, detail=detail)

    async def _is_barred(self, client: openai.AsyncOpenAI) -> bool:
        """Whether a 403 is for the key and not for a flagged prompt, which a harmless prompt shows."""
        try:
            await self._within_quota(client, _HARMLESS, self._config.max_tokens)
        except (openai.APIError, ValueError) as error:
            return isinstance(error, openai.PermissionDeniedError)
        return False


def _is_unpaid(error: openai.APIError) -> bool:
    """Whether the account has no credit, which OpenAI reports with the status of a rate limit."""
    return error.code == "insufficient_quota"
