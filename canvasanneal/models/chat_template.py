"""A conversation as the text that a model's chat template makes of it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from canvasanneal.errors import InputError, first_line, require

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
_MEDIA = re.compile("image|audio|video")  # in the type of a part of a message

# What a template is told of the clock, so that a prompt is the same on every day. Llama 3 falls back on it.
# transformers passes no function to a template, so a macro stands in for its `strftime_now`.
_TODAY = datetime(2024, 7, 26)
_FORMS = ("%-d", "%-m", *(f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"))
_CLOCK = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f" | replace({form!r}, {_TODAY.strftime(form)!r})" for form in _FORMS)
    + " }}{% endmacro %}\n"
)

# A text's first token is an attention sink, so it is the start token and not a part of the problem.
BARE_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)


def render(
    backend: Any,
    messages: Messages,
    tools: Tools = None,
    *,
    opens_reply: bool = True,
    is_checked: bool = True,
) -> str:
    """The templated text. Templates skip what they do not know, so a conversation that loses a part fails."""
    require(messages, "a prompt needs at least one message")
    # A template would write a placeholder, which no encoder here fills.
    require(not any(map(_has_media, messages)), "a prompt holds an image, audio or video: only text is read")
    text = _apply(backend, messages, tools, opens_reply)
    for part, other_messages, other_tools in _changes(messages, tools) if is_checked else ():
        try:
            is_shown = _apply(backend, other_messages, other_tools, opens_reply) != text
        except InputError:  # the template insists on that part
            continue
        require(is_shown, f"the model's chat template leaves out {part}; use a model whose template has them")
    return text


def _has_media(message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    parts = content if isinstance(content, list) else ()
    return any(isinstance(part, Mapping) and _MEDIA.search(str(part.get("type"))) for part in parts)


def _changes(messages: Messages, tools: Tools) -> Iterator[tuple[str, Messages, Tools]]:
    """Each part of tool use that a conversation has, and the conversation without it."""
    if tools:
        yield "tools", messages, None
    if any(m.get("tool_calls") for m in messages):
        yield "tool_calls", [{**m, "tool_calls": []} if m.get("tool_calls") else m for m in messages], tools
    if any(m["role"] == "tool" and m.get("content") for m in messages):
        yield "tool results", [{**m, "content": ""} if m["role"] == "tool" else m for m in messages], tools


def _apply(backend: Any, messages: Messages, tools: Tools, opens_reply: bool) -> str:
    from jinja2 import TemplateError

    if not backend.chat_template:
        turns = "".join(f"{m['role'].title()}: {m.get('content') or ''}\n\n" for m in messages)
        return f"{backend.bos_token or backend.cls_token or ''}{turns}{'Assistant:' * opens_reply}"
    template = backend.get_chat_template(tools=tools or None)
    try:
        return backend.apply_chat_template(
            list(messages),
            tools=tools or None,
            tokenize=False,
            add_generation_prompt=opens_reply,
            chat_template=_CLOCK + template if "strftime_now" in template else template,
        )
    except (TemplateError, TypeError) as error:  # the latter where it adds a null to a text
        raise InputError(f"the model's chat template fails: {first_line(error)}") from error
