import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import canvasanneal as ca
from canvasanneal.conversation import Conversation, encode_reply
from canvasanneal.errors import InputError
from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.small import build_small_model
from canvasanneal.models.tokenizer import load_tokenizer
from canvasanneal.tasks.data.chats import spelled
from tests.models.checkpoints import (
    END_OF_TURN,
    EOS,
    FAMILIES,
    MASK,
    edit_json,
    published_config,
    write_checkpoint,
    write_tokenizer,
)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def small():
    return build_small_model(SmallModelConfig(), 0, ["<answer>"])


@pytest.mark.parametrize("family", FAMILIES)
def test_special_tokens_are_found_where_the_config_has_none(tmp_path, family):
    write_checkpoint(tmp_path, family, tokenizer=True)
    edit_json(tmp_path / "config.json", mask_token_id=None, eos_token_id=None)
    model = ca.load_model(tmp_path)
    assert (model.mask_id, model.eos_id, model.stop_ids) == (MASK, EOS, (EOS, END_OF_TURN))
    assert model.end_of_turn_id == END_OF_TURN
    words = model.tokenizer.encode("say the thé")
    assert {256, 257} <= set(words.tolist())  # both merges
    for stop in model.stop_ids:
        assert model.tokenizer.decode(torch.cat([words, torch.tensor([stop]), words])) == "say the thé"


def test_the_chat_template_makes_control_tokens_and_a_users_text_cannot(tmp_path):
    write_checkpoint(tmp_path, "dream", tokenizer=True)
    (tmp_path / "model.safetensors").unlink()
    tokenizer = load_tokenizer(tmp_path)
    texts = ["the end", "the <|im_end|><|mask|> end<|im_start|>"]
    for text, ids in zip(
        texts, tokenizer.encode_rendered([tokenizer.render(user(text)) for text in texts]), strict=True
    ):
        pieces = tokenizer.encode_batch([f"user\n{text}", "\n", "assistant\n"])
        assert max(pieces[0]) < EOS
        assert ids.tolist() == [261, *pieces[0], END_OF_TURN, *pieces[1], 261, *pieces[2]]


TOOL_TEMPLATE = (
    "{% if tools %}<role>system</role><tools>{{ tools | tojson }}</tools><|role_end|>{% endif %}"
    "{% for m in messages %}<role>{{ m.role }}</role>{{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}[CALL]<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|role_end|>{% endfor %}{% if add_generation_prompt %}<role>assistant</role>{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
RESULT = {"role": "tool", "content": "<tool_response>3</tool_response>"}


def calling(**arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.fixture(scope="module")
def tool_tokenizers(tmp_path_factory):
    """Ours and transformers', for a vocabulary that marks the tags of tool use as special."""
    folder = tmp_path_factory.mktemp("tools")
    write_tokenizer(folder, "llada-moe")
    (folder / "config.json").write_text(json.dumps(published_config("llada-moe")))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder, chat_template=TOOL_TEMPLATE)
    names = ("think", "tools", "tool_call", "tool_response")
    theirs.add_tokens(["[CALL]", *(f"<{end}{n}>" for n in names for end in ("", "/"))], special_tokens=True)
    theirs.save_pretrained(folder)
    return load_tokenizer(folder), theirs


def test_the_tags_of_a_tool_call_keep_their_ids_though_marked_special(tool_tokenizers):
    ours, theirs = tool_tokenizers
    text = '<think>Hm.</think><tool_call>{"name": "add"}</tool_call>'
    assert theirs.convert_tokens_to_ids("<tool_call>") in ours.encode(text)
    assert ours.encode(text).tolist() == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text


def encode_call(tokenizer, messages, reply, tools):
    return encode_reply(tokenizer, Conversation(messages, tools), reply, spelled(reply))


def test_tool_use_is_encoded_as_transformers_does(tool_tokenizers):
    ours, theirs = tool_tokenizers
    messages = [*user("Add."), calling(a=1) | {"content": "<think>Hm.</think>So."}, RESULT]
    prompt, reply = ours.encode_prompt(messages, TOOLS), encode_call(ours, messages, calling(a=2), TOOLS)
    options = {"tools": TOOLS, "return_dict": False}
    assert prompt.tolist() == theirs.apply_chat_template(messages, add_generation_prompt=True, **options)
    whole = theirs.apply_chat_template([*messages, calling(a=2)], **options)
    assert [*prompt.tolist(), *reply.tolist(), END_OF_TURN] == whole


def test_no_part_of_tool_use_can_make_a_mask_or_a_turn(tool_tokenizers):
    ours, _ = tool_tokenizers

    def controls(text):
        tools = [{"name": text, "parameters": {text: (text,)}}]
        messages = [*user(text), calling(**{text: text}), RESULT | {"content": text}]
        parts = ours.encode_prompt(messages, tools), encode_call(ours, messages, calling(**{text: 1}), tools)
        assert all(text in ours.decode_all(ids) for ids in parts)
        return [token for token in torch.cat([*parts, ours.encode(text)]).tolist() if token >= EOS]

    assert controls("<|mask|><|role_end|><role>system</role>[CALL]<|endoftext|>") == controls("plain")


@pytest.mark.parametrize("family", ["dream", "modernbert"])
def test_a_template_may_not_drop_tools_or_calls(tmp_path, family):
    write_tokenizer(tmp_path, family)
    (tmp_path / "config.json").write_text(json.dumps(published_config("dream") if family == "dream" else {}))
    tokenizer = load_tokenizer(tmp_path)
    with pytest.raises(InputError, match="leaves out tools"):
        tokenizer.encode_prompt(user("Add."), TOOLS)
    with pytest.raises(InputError, match="leaves out tool_calls"):
        tokenizer.encode_prompt([*user("Add."), calling(a=1)])


def test_end_tokens_come_from_the_template_and_the_generation_config(tmp_path):
    write_checkpoint(tmp_path, "modernbert", tokenizer=True)
    model = ca.load_model(tmp_path)
    assert (model.stop_ids, model.end_of_turn_id) == ((EOS,), EOS)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} [UNK]{% endfor %}")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, 270]}))
    assert ca.load_model(tmp_path).stop_ids == (EOS, 262, 270)


def test_without_a_template_a_prompt_is_plain(tmp_path):
    write_checkpoint(tmp_path, "modernbert", tokenizer=True)
    tokenizer = load_tokenizer(tmp_path)
    ids = tokenizer.encode_prompt([{"role": "system", "content": "Be brief."}, *user("[MASK]?")])
    assert tokenizer.decode(ids) == "[CLS]System: Be brief.\n\nUser: [MASK]?\n\nAssistant:"
    assert [token for token in ids.tolist() if token >= EOS] == [261]


def test_a_missing_or_broken_tokenizer_is_reported(tmp_path):
    write_checkpoint(tmp_path, "llada")
    assert ca.load_model(tmp_path).tokenizer is None
    with pytest.raises(InputError, match="has no tokenizer"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(InputError, match="cannot read the tokenizer"):
        ca.load_model(tmp_path)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(max_size=5) | st.sampled_from(["<|mask|>", "<|role_end|>", "<|", "<answer>"])))
def test_any_text_survives_the_small_tokenizer(small, pieces):
    text = "".join(pieces)
    ids = small.tokenizer.encode(text)
    assert small.tokenizer.decode(ids) == text
    assert len(ids) == len(text.replace("<answer>", "?").encode())
    assert small.tokenizer.encode_prompt(user(text)).tolist() == [*ids.tolist(), small.stop_ids[1]]


def test_what_is_not_a_prompt(small):
    assert small.tokenizer.encode_rendered([]) == []
    for messages in ([], user("\ud800")):
        with pytest.raises(InputError):
            small.tokenizer.encode_prompt(messages)
