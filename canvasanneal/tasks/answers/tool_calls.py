"""The tool-call format, shared by training, evaluation and serving.

A reply is an optional leading <think> block, then text and <tool_call> blocks. A block holds one JSON object
with `name` and `arguments`, or a list of them.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

THINK, END_THINK, CALL, END_CALL = TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")

INSTRUCTIONS = f"""\
You can call the tools below. Reason first, inside {THINK} {END_THINK}. Then write one block for each call:
{CALL}
{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}
{END_CALL}
If no tool is needed, answer in plain text."""

_MAX_BROKEN_BLOCKS = 100  # then the rest is text: each failure costs the decoder a pass over the reply
_OPENING = re.compile(rf"{CALL}\s*")
_CLOSING = re.compile(rf"\s*{END_CALL}")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """A completion taken apart. Broken blocks stay in `text`, with their tags."""

    thought: str
    text: str
    calls: list[ToolCall]

    @property
    def malformed(self) -> bool:
        return CALL in self.text or END_CALL in self.text


def tool_prompt(tools: Iterable[Mapping[str, Any]], request: str) -> str:
    """What follows INSTRUCTIONS in the first user turn; not every chat template has a place for tools."""
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return f"<tools>\n{listing}\n</tools>\n\n{request}"


def render_calls(calls: Iterable[ToolCall]) -> str:
    return "\n".join(f"{CALL}\n{json.dumps(vars(call), ensure_ascii=False)}\n{END_CALL}" for call in calls)


def calls_as_json(calls: Iterable[ToolCall]) -> str:
    """One spelling for the same calls, whatever their order and that of their arguments."""
    spelled = sorted(json.dumps(vars(call), ensure_ascii=False, sort_keys=True) for call in calls)
    return f"[{', '.join(spelled)}]"


def split_thought(completion: str) -> tuple[str, str]:
    """The leading thought and what follows it. A thought that never closes ends at the first call."""
    opened = completion.lstrip()
    if not opened.startswith(THINK):
        return "", completion
    opened = opened.removeprefix(THINK)
    thought, closed, rest = opened.partition(END_THINK)
    if closed:
        return thought, rest
    thought, tag, rest = opened.partition(CALL)
    return thought, tag + rest


def parse_reply(completion: str) -> Reply:
    """Any completion's thought, text and calls. Calls that are only drafted in the thought do not count."""
    thought, rest = split_thought(completion)
    text, calls, position, broken = [], [], 0, 0
    while broken < _MAX_BROKEN_BLOCKS and (opening := _OPENING.search(rest, position)):
        found, end = _read_block(rest, opening.end())
        broken += not found
        text.append(rest[position : opening.start() if found else end])
        calls += found
        position = end
    return Reply(thought.strip(), ("".join(text) + rest[position:]).strip(), calls)


def as_calls(value: Any) -> list[ToolCall]:
    """The calls in a decoded JSON value; none unless every item is one."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        match item:
            case {"name": str(name), "arguments": dict(arguments)}:
                calls.append(ToolCall(name, arguments))
            case _:
                return []
    return calls


def _finite(literal: str) -> float:
    # Python reads NaN and 1e999, then writes them back as text that no JSON parser accepts.
    if not math.isfinite(number := float(literal)):
        raise ValueError(literal)
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _read_block(text: str, start: int) -> tuple[list[ToolCall], int]:
    # The decoder finds the end, not a search for the closing tag, which an argument may contain.
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return [], start
    closing = _CLOSING.match(text, end)
    return (as_calls(value), closing.end()) if closing else ([], start)
