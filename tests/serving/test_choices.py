import json
import random

import pytest

from canvasanneal.serving.choices import Choice
from canvasanneal.serving.protocol import ChatRequest
from canvasanneal.tasks.answers.tool_calls import TAGS

EOS = 256
TOOLS = [{"type": "function", "function": {"name": "add"}}]
OTHERS = [{"type": "function", "function": {"name": "other"}}]
ADD = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def allowed(mode, tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def run(text, block=1000, limit=1000, **fields):
    """Feed a text's bytes a block at a time. Returns the choice and its deltas."""
    request = ChatRequest.parse(
        json.dumps({"messages": [{"role": "user", "content": "?"}], **fields}).encode()
    )
    choice = Choice(request, lambda ids: request.opening + bytes(ids).decode(errors="replace"), [EOS], limit)
    tokens, deltas = [*text.encode(), EOS, *b"junk"], []
    while not choice.finish_reason:
        deltas.append(choice.advance(tokens[: block * (len(deltas) + 1)]))
    return choice, deltas


def outcome(choice):
    calls = [call["function"] for call in choice.message.get("tool_calls", [])]
    return choice.message | {"tool_calls": calls}, choice.finish_reason, choice.token_count


def test_deltas_add_up_to_the_whole_reply_wherever_blocks_end():
    rng = random.Random(0)
    pieces = [*TAGS, ADD, ADD, "<think>", "é", "😀", " ", "\n", "ab", "cd", "<", "<thi", "nope"]
    for _ in range(1500):
        text = "".join(rng.choices(pieces, k=rng.randrange(8)))
        fields = {
            "tools": TOOLS,
            "stop": rng.sample(["abcd", "bc", "nope", "é\n", "\n", "<", "k>"], 2),
            "limit": rng.randrange(1, 200),
        }
        whole, _ = run(text, **fields)
        choice, deltas = run(text, block=rng.randrange(1, 9), **fields)
        assert outcome(choice) == outcome(whole)
        for field in ("content", "reasoning_content"):
            assert "".join(delta.get(field, "") for delta in deltas) == (whole.message.get(field) or "")


def test_text_is_sent_as_soon_as_its_block_is_finished():
    _, deltas = run("<think>abcde</think>fghi", block=4)
    assert deltas == [
        {},
        {"reasoning_content": "a"},
        {"reasoning_content": "bcde"},
        {},
        {},
        {"content": "fghi"},
        {},
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("one two", "stop", 8)),
        ({"stop": " t"}, ("one", "stop", 5)),
        ({"stop": ["two", "n"]}, ("o", "stop", 2)),
        ({"limit": 5}, ("one t", "length", 5)),
    ],
)
def test_what_ends_a_reply(fields, expected):
    choice, _ = run("one two", **fields)
    assert (choice.message["content"], choice.finish_reason, choice.token_count) == expected


@pytest.mark.parametrize("block", [1, 1000])
@pytest.mark.parametrize("stop", ["\n", "<", "k"])
def test_a_stop_string_does_not_fire_inside_a_thought(stop, block):
    kept = f"\n<think>a{stop}b</think>\nYes{stop}"
    choice, _ = run(f"{kept}no", block, stop=stop)
    assert choice.message == {"role": "assistant", "reasoning_content": f"a{stop}b", "content": "Yes"}
    assert (choice.finish_reason, choice.token_count) == ("stop", len(kept))


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (ADD.replace("}}", "}"), {}),
        (ADD.replace("add", "subtract"), {}),
        (ADD + ADD[:-5], {}),
        (ADD, {"tool_choice": "none"}),
        (ADD, {"tools": TOOLS + OTHERS, "tool_choice": allowed("auto", OTHERS)}),
    ],
)
def test_a_call_that_cannot_be_run_comes_back_as_text(text, fields):
    choice, _ = run(text, **{"tools": TOOLS} | fields)
    assert (choice.message, choice.finish_reason) == ({"role": "assistant", "content": text}, "stop")


@pytest.mark.parametrize(
    ("text", "fields", "count"),
    [
        (ADD * 2, {}, 2),
        (ADD * 2, {"parallel_tool_calls": False}, 1),
        (ADD.removeprefix("<tool_call>"), {"tool_choice": "required"}, 1),
        (ADD.removeprefix("<tool_call>"), {"tool_choice": allowed("required", TOOLS)}, 1),
        (ADD, {"tool_choice": allowed("auto", TOOLS)}, 1),
        (' {"a": 1}}</tool_call>', {"tool_choice": TOOLS[0]}, 1),
    ],
)
def test_calls(text, fields, count):
    message, reason, _ = outcome(run(text, tools=TOOLS, **fields)[0])
    assert (message["content"], reason) == (None, "tool_calls")
    assert message["tool_calls"] == [{"name": "add", "arguments": '{"a": 1}'}] * count
