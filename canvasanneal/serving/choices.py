"""One choice of a chat completion, as it grows by finished blocks."""

import json
import uuid
from bisect import bisect_left
from collections.abc import Callable, Collection
from typing import Any

from canvasanneal.serving.protocol import ChatRequest
from canvasanneal.tasks.answers.tool_calls import CALL, END_THINK, TAGS, THINK, parse_reply, split_thought

_FIELDS = ("reasoning_content", "content")


class Choice:
    """Turns tokens into deltas that no later token can contradict; `message` is their sum.

    Streamed and whole replies both come from here, so they cannot differ.
    """

    def __init__(
        self,
        request: ChatRequest,
        decode: Callable[[list[int]], str],
        stop_ids: Collection[int],
        max_tokens: int,
    ) -> None:
        """`decode` gives the whole reply, with any start that its prompt holds."""
        self._request, self._decode, self._opening = request, decode, decode([])
        # The client has its own words already.
        self._known = tuple(map(str.strip, split_thought(self._opening))) if request.prefill else ("", "")
        self._stop_ids, self._max_tokens = stop_ids, max_tokens
        self.message: dict[str, Any] = {"role": "assistant", "content": ""}
        self.finish_reason: str | None = None
        self.token_count = 0

    def advance(self, tokens: list[int]) -> dict[str, Any]:
        """Takes all the tokens finished so far, and returns what they add to the message."""
        text = self._read(tokens[: self._max_tokens])
        calls = []
        if self.finish_reason is None:
            thought, content = split_thought(_settled(text, [*TAGS, *self._request.stop]))
            content = content.partition(CALL)[0]  # only the end shows whether this is a call or text
        else:
            thought, content = split_thought(text)
            reply = parse_reply(text)
            offered = {function.name for function in self._request.offered}
            # All or none: a client should not run half of what the model meant to do.
            if not reply.malformed and all(call.name in offered for call in reply.calls):
                content = reply.text
                calls = reply.calls if self._request.parallel_tool_calls else reply.calls[:1]

        delta: dict[str, Any] = {}
        for field, part, known in zip(_FIELDS, (thought, content), self._known, strict=True):
            whole = part.strip().removeprefix(known)
            if added := whole[len(self.message.get(field, "")) :]:
                delta[field], self.message[field] = added, whole
        if calls:
            self.message["content"] = self.message["content"] or None
            self.message["tool_calls"] = [
                {
                    "id": f"call_{uuid.uuid4().hex}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
                }
                for call in calls
            ]
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(self.message["tool_calls"])]
            if self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
        return delta

    def _read(self, tokens: list[int]) -> str:
        """The text up to whatever ends it first: a stop token, a stop string or the limit."""
        end = next((i for i, token in enumerate(tokens) if token in self._stop_ids), len(tokens))
        self.token_count = min(end + 1, len(tokens))
        text = self._decode(tokens[:end])
        is_whole = end < len(tokens) or end == self._max_tokens
        start = max(len(self._opening), self._answer_start(text, is_whole))
        answer = text[start:]
        if stops := [stop for stop in self._request.stop if stop in answer]:
            stop = min(stops, key=lambda stop: (answer.index(stop) + len(stop), -len(stop)))
            self.token_count = bisect_left(
                range(end), True, key=lambda n: stop in self._decode(tokens[:n])[start:]
            )
            text, self.finish_reason = text[: text.index(stop, start)], "stop"
        elif end < len(tokens):
            self.finish_reason = "stop"
        elif end == self._max_tokens:
            self.finish_reason = "length"
        return text

    def _answer_start(self, text: str, is_whole: bool) -> int:
        """The index from which stop strings count: after a leading thought, which is not content."""
        opened = text.lstrip()
        if not opened.startswith(THINK):
            return len(text) if THINK.startswith(opened) and not is_whole else 0
        answer = split_thought(text)[1] if is_whole or END_THINK in text else ""
        return len(text) - len(answer.lstrip())


def _settled(text: str, markers: list[str]) -> str:
    """The text without a tail that may become a marker, or is half of a character's bytes."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    while True:
        sizes = ((marker, n) for marker in markers for n in range(1, min(len(marker), len(text) + 1)))
        if not (tail := max((n for marker, n in sizes if text.endswith(marker[:n])), default=0)):
            return text
        text = text[:-tail]
