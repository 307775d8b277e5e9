"""xLAM (Liu et al., 2024): a request, some tools, and the calls that answer it."""

import json
from typing import Any, ClassVar

from canvasanneal.tasks.answers.checkers import same_json
from canvasanneal.tasks.answers.matching import in_any_order
from canvasanneal.tasks.answers.replies import before_end, stated_calls, tag_reward
from canvasanneal.tasks.answers.tool_calls import (
    CALL,
    END_CALL,
    END_THINK,
    INSTRUCTIONS,
    TAGS,
    THINK,
    ToolCall,
    as_calls,
    calls_as_json,
    parse_reply,
    render_calls,
    tool_prompt,
)
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.data.row import DataRow


class Xlam(Task):
    name = "xlam"
    words = TAGS
    instructions = INSTRUCTIONS
    lists_tools = True
    teacher_instructions = (
        "Say which tools the request needs, how many calls, and where each argument comes from. "
        "Write prose, not the calls."
    )
    hub: ClassVar = {  # the data set has no test split
        "train": "Salesforce/xlam-function-calling-60k::train[:-500]",
        "eval": "Salesforce/xlam-function-calling-60k::train[-500:]",
    }

    def parse(self, row: DataRow) -> Example:
        tools = _decoded(row, "tools")
        if not (isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)):
            raise row.error("tools", "a JSON list of objects, one a tool")
        if not (calls := as_calls(_decoded(row, "answers"))):
            raise row.error("answers", 'a JSON list of calls such as {"name": "add", "arguments": {"a": 1}}')
        trace, prompt = self.own_trace(row, "trace", "think"), tool_prompt(tools, row.text("query"))
        return Example(prompt, [vars(call) for call in calls], trace, row.source)

    def reward(self, text: str, example: Example) -> dict[str, float]:
        is_right, text = self.is_correct(text, example), before_end(text).strip()
        reply = parse_reply(text)
        thinks_once = text.startswith(THINK) and text.count(THINK) == text.count(END_THINK) == 1
        return {
            "correct": 2.0 * is_right,
            "strict_format": 0.5 * (thinks_once and bool(reply.calls) and not reply.text),
            "xml_count": _tag_reward(text),
        }

    def is_correct(self, text: str, example: Example) -> bool:
        return in_any_order(example.answer, list(map(vars, stated_calls(text))), same_json)

    def gold(self, example: Example) -> str:
        return calls_as_json(ToolCall(**call) for call in example.answer)

    def extract(self, text: str, example: Example) -> str | None:
        return calls_as_json(calls) if (calls := stated_calls(text)) else None

    def leaks(self, trace: str, example: Example) -> bool:
        # Reasoning has to name the tools and their values; only a written-out call is the answer.
        return CALL in trace or any(json.dumps(call, ensure_ascii=False) in trace for call in example.answer)

    def solution(self, example: Example) -> str:
        calls = render_calls(ToolCall(**call) for call in example.answer)
        return f"{example.trace or self.as_trace('')}\n{calls}"


def _decoded(row: DataRow, name: str) -> Any:
    """A field's JSON value, which the hub's copy keeps in a string and a user's file may hold plainly."""
    if not isinstance(value := row.structure(name), str):
        return value
    text = row.text(name)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise row.error(name, f"valid JSON ({error})") from None


def _tag_reward(text: str) -> float:
    """xml_count, with a run of blocks read as one, so that more calls earn neither more nor less."""
    thought, closed, rest = text.rpartition(END_THINK)
    if CALL in rest and rest.count(CALL) == rest.count(END_CALL):
        rest = CALL + END_CALL + rest.rpartition(END_CALL)[2]
    return tag_reward(thought.replace(CALL, "").replace(END_CALL, "") + closed + rest, TAGS)
