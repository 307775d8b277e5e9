"""Chat messages and tools: read from a row into transformers' form, and spelled out for plain templates."""

from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]


def with_instructions(messages: Sequence[Message], instructions: str) -> list[Message]:
    """They go before the user's last words."""
    last = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=None)
    return [
        {**message, "content": f"{instructions}\n\n{message['content']}".lstrip()}
        if place == last
        else message
        for place, message in enumerate(messages)
    ]


def with_system_prompt(messages: Sequence[Message], text: str) -> list[Message]:
    """It joins a system message that is already there, since many templates allow only one."""
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": text}, first, *rest]
