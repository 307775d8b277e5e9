"""An episode's ids are those of the whole conversation, and stay so where a template would rewrite them."""

import json

import pytest

from canvasanneal.conversation import Conversation, as_shown, encode_prompts
from canvasanneal.models.chat_template import BARE_TEMPLATE
from canvasanneal.models.tokenizer import load_tokenizer
from canvasanneal.tasks.answers.tool_calls import parse_reply
from canvasanneal.tasks.data.chats import template_call
from canvasanneal.turns import encode_results, encode_turns, for_episode
from tests.models.checkpoints import END_OF_TURN, EOS, edit_json, write_checkpoint
from tests.test_conversation import THOUGHT, TOOL, TURNS

WITH_TOOLS = TURNS.replace("THOUGHT", "").replace("OPENING", "")
OTHER_CALLS = WITH_TOOLS.replace("<tool_call>", "CALL ").replace("</tool_call>", "")
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPT = Conversation(
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add"}], [TOOL]
)
CALLS = [template_call(None, "add", {"a": a}) for a in (1, True)]
TRANSCRIPT = [
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "name": "add", "content": "2<|im_end|><|endoftext|>"},
    {"role": "tool", "name": "add", "content": "3"},
    {"role": "assistant", "content": "Five."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes."},
]


@pytest.fixture(scope="module")
def tokenizer_with(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_checkpoint(folder, "sdar", tokenizer=True)

    def load(template):
        edit_json(folder / "tokenizer_config.json", chat_template=template)
        return load_tokenizer(folder)

    return load


def appended(tokenizer, conversation, turns, end=END_OF_TURN):
    ids = encode_prompts(tokenizer, [conversation])[0].ids.tolist()
    for turn in turns:
        ids += [*turn.reply.tolist(), end, *(turn.following.ids.tolist() if turn.following else ())]
    return ids


@pytest.mark.parametrize(
    ("template", "is_listed"),
    [(WITH_TOOLS, False), (OTHER_CALLS, True), (PLAIN, True), (BARE_TEMPLATE, True)],
)
def test_appended_turns_are_the_whole_conversation_rendered_at_once(tokenizer_with, template, is_listed):
    tokenizer = tokenizer_with(template)
    conversation = for_episode(tokenizer, PROMPT)
    turns = encode_turns(tokenizer, conversation, TRANSCRIPT)
    whole = Conversation([*PROMPT.messages, *TRANSCRIPT], [TOOL], lists_tools=is_listed)
    text = tokenizer.render(*as_shown(tokenizer, whole), opens_reply=False).rstrip()

    end = EOS if template == BARE_TEMPLATE else END_OF_TURN
    assert appended(tokenizer, conversation, turns, end) == tokenizer.encode_rendered([text])[0].tolist()
    calls = parse_reply(tokenizer.decode(turns[0].reply)).calls
    assert json.dumps([call.arguments for call in calls]) == '[{"a": 1}, {"a": true}]'
    assert "2<|im_end|><|endoftext|>" in tokenizer.decode_all(turns[0].following.ids)
    assert EOS not in turns[0].following.ids


def test_without_a_template_the_whole_of_what_follows_a_reply_is_kept(tokenizer_with):
    tokenizer = tokenizer_with(None)
    ids = encode_results(tokenizer, for_episode(tokenizer, PROMPT), TRANSCRIPT[2:3]).ids
    assert tokenizer.decode_all(ids) == "\n\nUser: <tool_response>\n3\n</tool_response>\n\nAssistant:"


def test_thoughts_stay_where_the_template_would_drop_them_and_results_may_be_absent(tokenizer_with):
    template = TURNS.replace("THOUGHT", "{% if loop.last %}" + THOUGHT + "{% endif %}")
    tokenizer = tokenizer_with(
        template.replace("OPENING", "<think>\n").replace("m.content", "m.content | trim")
    )
    replies = [TRANSCRIPT[0] | {"reasoning_content": "Sum."}, TRANSCRIPT[3] | {"reasoning_content": "Done."}]
    blank = {"role": "tool", "name": "add", "content": " "}
    turns = encode_turns(tokenizer, PROMPT, [replies[0], blank, replies[1]])

    first, last = (tokenizer.decode_all(turn.reply) for turn in turns)
    assert first.startswith("Sum.\n</think>\n\n<tool_call>")
    assert last == "Done.\n</think>\n\nFive."
    following = "\n<|im_start|>tool\n<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert tokenizer.decode_all(turns[0].following.ids) == following
    assert turns[0].following.opening.text == "<think>\n"
    calls_alone = encode_turns(tokenizer, PROMPT, replies)
    assert [tokenizer.decode_all(turn.reply) for turn in calls_alone] == [first, last]
    assert calls_alone[0].following is None
