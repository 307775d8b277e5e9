import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from canvasanneal.tasks.answers.tool_calls import TAGS, ToolCall, parse_reply, render_calls
from tests.tasks.fuzzing import seeded

ADD = '{"name": "add", "arguments": {"a": 1}}'
text = st.lists(st.sampled_from([*TAGS, "é", '"', "\\", "\n", "{", "]", " "])).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=6,
)


@seeded(60)
@given(st.lists(st.builds(ToolCall, text, st.dictionaries(text, values, max_size=3)), max_size=3))
def test_rendered_calls_parse_back_even_with_tags_in_their_arguments(calls):
    reply = parse_reply("<think>why</think>\n" + render_calls(calls))
    assert (reply.thought, reply.text, reply.calls) == ("why", "", calls)


@seeded(60)
@given(
    st.lists(st.sampled_from([*TAGS, ADD, f"<tool_call>{ADD}</tool_call>", "[", "]", ",", "x"])).map("".join)
)
def test_any_text_parses_and_invents_no_call(completion):
    calls = parse_reply(completion).calls
    assert len(calls) <= completion.count(ADD)
    assert all(call == ToolCall("add", {"a": 1}) for call in calls)


def test_a_block_may_hold_a_list_and_text_may_surround_it():
    reply = parse_reply(f"One moment. <tool_call>[{ADD}, {ADD}]</tool_call><tool_call>{ADD}</tool_call>Done.")
    assert (len(reply.calls), reply.text, reply.malformed) == (3, "One moment. Done.", False)


def test_a_call_drafted_in_a_thought_is_no_call_unless_the_thought_never_closes():
    block = f"<tool_call>{ADD}</tool_call>"
    assert parse_reply(f"<think>maybe {block}</think>No.").calls == []
    assert parse_reply(f"<think>so {block}").calls == [ToolCall(**json.loads(ADD))]


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        ADD[:-1],
        ADD + ADD,
        f"[{ADD}, 3]",
        "{'name': 'add', 'arguments': {}}",
        '{"name": "add"}',
        '{"name": 3, "arguments": {}}',
        '{"name": "add", "arguments": "{}"}',
        ADD.replace("1", "NaN"),
        ADD.replace("1", "1e999"),
        pytest.param(ADD.replace("1", "9" * 5000), id="digits"),
        pytest.param("[" * 100_000, id="depth"),
    ],
)
def test_a_broken_block_stays_text(body):
    block = f"<tool_call>\n{body}\n</tool_call>"
    reply = parse_reply(block)
    assert (reply.calls, reply.text, reply.malformed) == ([], block, True)
