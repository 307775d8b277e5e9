"""Chat messages and tools: read from a row into transformers' form, and spelled out for plain templates."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from canvasanneal.tasks.answers.tool_calls import INSTRUCTIONS, ToolCall, render_calls, tool_prompt
from canvasanneal.tasks.data.row import MAX_FIELD_CHARS, DataRow, texts_in

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from)["']\s*:""")
_LIKE_TOOLS = re.compile(r"""\s*\[\s*\{""")
_MESSAGES = 'text, or a JSON list of messages such as [{"role": "user", "content": "Hello"}]'
_CALLS = 'tool_calls such as [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]'
_TOOLS = 'a JSON list of tools such as [{"type": "function", "function": {"name": "add", "parameters": {}}}]'


def read_messages(row: DataRow, name: str) -> list[Message] | None:
    """A field's chat messages, or None if it holds plain text."""
    value = _listed(row, name, _LIKE_MESSAGES, _MESSAGES)
    if not isinstance(value, list | dict):
        return None
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise row.error(name, _MESSAGES)
    messages = [_message(item, row, name) for item in value]
    _check(row, name, messages)
    return messages


def read_tools(row: DataRow) -> list[dict[str, Any]] | None:
    """The row's tools, if it has any. A `tools` column that holds no objects is an ordinary one."""
    value = _listed(row, "tools", _LIKE_TOOLS, _TOOLS) if row.has("tools") else None
    if not (isinstance(value, list) and any(isinstance(tool, dict) for tool in value)):
        return None
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in value]
    if not all(isinstance(function, dict) for function in functions):
        raise row.error("tools", _TOOLS)
    _check(row, "tools", value)
    return [{"type": "function", "function": function} for function in functions]


def spelled(message: Message) -> str:
    """A message's words, with its calls or its result in the layout of the tool-use tasks."""
    if message["role"] == "tool":
        return f"<tool_response>\n{message['content']}\n</tool_response>"
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = render_calls(ToolCall(function["name"], function["arguments"]) for function in functions)
    return "\n".join(filter(None, (message["content"], calls)))


def template_call(identity: str | None, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A tool call in the form that chat templates expect."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": identity, **call} if identity else call


def thought_of(message: Message) -> str:
    """The reasoning that a message keeps beside its content."""
    thoughts = (message.get(name) for name in _THOUGHTS)
    return next((thought.strip() for thought in thoughts if isinstance(thought, str)), "")


def as_plain_turns(messages: Sequence[Message], tools: Sequence[dict[str, Any]] | None) -> list[Message]:
    """System, user and assistant turns alone, which any template can show. Neighbours of a role merge."""
    speakers = groupby(messages, lambda message: "user" if message["role"] == "tool" else message["role"])
    turns = [{"role": role, "content": "\n".join(map(spelled, run))} for role, run in speakers]
    if tools:
        first = int(turns[0]["role"] == "system")
        if first == len(turns) or turns[first]["role"] != "user":  # an agent may speak first
            turns.insert(first, {"role": "user", "content": ""})
        listing = tool_prompt([tool["function"] for tool in tools], turns[first]["content"])
        turns[first]["content"] = f"{INSTRUCTIONS}\n\n{listing}"
    return turns


def instructed(instructions: str, words: str) -> str:
    return f"{instructions.lstrip()}\n\n{words}" if instructions.strip() else words


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


def with_instructions(messages: Sequence[Message], instructions: str) -> list[Message]:
    """The messages, with the instructions before the user's last words."""
    last = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=None)
    return [
        {**message, "content": instructed(instructions, message["content"])} if place == last else message
        for place, message in enumerate(messages)
    ]


def with_system_prompt(messages: Sequence[Message], text: str) -> list[Message]:
    """The messages after a system prompt, which joins any other, since many templates allow only one."""
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": text}, first, *rest]


def _listed(row: DataRow, name: str, opening: re.Pattern[str], expected: str) -> Any:
    """The field's value, where a cell may hold a list as JSON or, saved by pandas, as Python prints it."""
    value = row.get(name)
    if not (isinstance(value, str) and opening.match(value)):
        return _without_nulls(value) if row.is_padded(name) else value
    text = row.text(name)
    try:
        if row.delimiter and re.match(r"\[\s*\{\s*'", text):
            text = json.dumps(ast.literal_eval(text))
        return DataRow({name: json.loads(text)}, row.source).get(name)  # which limits its depth
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise row.error(name, expected) from None


def _message(given: dict[str, Any], row: DataRow, name: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message, row, name)
    if isinstance(message.get("content"), list):
        message = _without_other_parts(message, row, name)
    if not isinstance(message.get("role"), str):
        raise row.error(name, _MESSAGES)
    if not (role := _ROLES.get(message["role"].strip().lower())):
        raise row.error(name, f"a role among {', '.join(_ROLES)}, not {message['role'][:40]!r}")
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list) or (calls and role != "assistant"):
        raise row.error(name, f"the assistant's {_CALLS}")
    content = message.get("content", "" if calls else None)
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif role == "tool" and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str):
        raise row.error(name, f"{_MESSAGES}, whose content is text")
    message |= {"role": role, "content": content}
    return message | {"tool_calls": [_call(call, row, name) for call in calls]} if calls else message


def _from_sharegpt(turn: Message, row: DataRow, name: str) -> Message:
    speaker = turn["from"].strip().lower()
    message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
    if speaker == "function_call":
        message |= {"content": "", "tool_calls": _calls_in(turn.get("value"), row, name)}
    return message


def _without_other_parts(message: Message, row: DataRow, name: str) -> Message:
    """The message, with LlamaFactory's thoughts and calls moved from its parts to their own fields."""
    parts, found = [], dict(message)
    for part in message["content"]:
        kind = part.get("type") if isinstance(part, dict) and "value" in part else None
        if kind == "reasoning":
            found[_THOUGHTS[0]] = part["value"]
        elif kind == "tool_call":
            found["tool_calls"] = [*found.get("tool_calls", ()), *_calls_in(part["value"], row, name)]
        else:
            parts.append({"type": "text", "text": part["value"]} if kind == "text" else part)
    return found | {"content": parts or ("" if message["content"] else [])}


def _calls_in(value: Any, row: DataRow, name: str) -> list[Any]:
    try:
        calls = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise row.error(name, _CALLS) from None
    return calls if isinstance(calls, list) else [calls]


def _call(call: Any, row: DataRow, name: str) -> dict[str, Any]:
    """A tool call whose arguments are an object, as templates expect. OpenAI keeps them as JSON text."""
    with suppress(AttributeError, KeyError, ValueError, RecursionError):
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(function["name"], str) and isinstance(arguments, dict):
            DataRow({name: arguments}, row.source)  # which limits their depth
            return template_call(call.get("id"), function["name"], arguments)
    raise row.error(name, _CALLS)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _check(row: DataRow, name: str, value: Any) -> None:
    if sum(map(len, texts_in(value))) > MAX_FIELD_CHARS:
        raise row.error(name, f"at most {MAX_FIELD_CHARS:,} characters")
    row.check_text(name, value)
    try:
        json.dumps(value)
    except TypeError as error:
        raise row.error(name, f"only JSON values ({error})") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
