import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
import torch
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from canvasanneal import load_model
from canvasanneal.sampling.batcher import Batcher
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.sampling.sampler import sample
from canvasanneal.tasks import get_task
from canvasanneal.tasks.answers.tool_calls import INSTRUCTIONS, tool_prompt
from tests.models.checkpoints import write_checkpoint
from tests.serving.servers import client_of, say, script, wait_until

SAMPLING = SamplingConfig(length=32, steps=8, block_length=8)
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": ADD}]


@pytest.fixture(scope="module")
def client(model):
    with client_of(model, SAMPLING, api_key="secret") as client:
        yield client


def ask(client, text="Hello", **fields):
    return client.chat.completions.create(**{"model": "small", "messages": say(text)} | fields)


class Brake:
    """While held, the sampler takes requests and cancellations but denoises nothing."""

    def __init__(self, monkeypatch):
        self.released, self.batcher, step = threading.Event(), (), Batcher.step

        def braked(batcher):
            self.batcher = batcher
            return step(batcher) if self.released.wait(0.002) else []

        monkeypatch.setattr(Batcher, "step", braked)


def offline(model, text, **settings):
    prompt = model.tokenizer.encode_prompt(say(text))
    return [
        model.tokenizer.decode(row).strip() for row in sample(model, [prompt], SAMPLING, **settings).tokens
    ]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_conversation_of_several_turns(model, monkeypatch, tmp_path, streamed):
    call = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
    prompts = script(monkeypatch, model, f"<think>Two.</think>{call % 1}{call % 2}", call % 3, "It is 60.")
    messages, seen = say("Add."), []
    with client_of(model, SamplingConfig(length=192, steps=6)) as client:
        while not seen or seen[-1][0] == "tool_calls":
            fields = {"model": "small", "messages": messages, "tools": TOOLS}
            if streamed:
                fields["tools"] = [{"type": "function", "function": ADD | {"strict": True}}]
                with client.chat.completions.stream(**fields) as stream:
                    [choice] = stream.get_final_completion().choices
            else:
                [choice] = client.chat.completions.create(**fields).choices
            calls = choice.message.tool_calls or []
            numbers = [json.loads(call.function.arguments)["a"] for call in calls]
            seen.append((choice.finish_reason, choice.message.content, numbers))
            messages.append(choice.message)
            for made, number in reversed(list(zip(calls, numbers, strict=True))):  # ids allow any order
                messages.append({"role": "tool", "tool_call_id": made.id, "content": str(10 * number)})
    assert seen == [("tool_calls", None, [1, 2]), ("tool_calls", None, [3]), ("stop", "It is 60.", [])]
    assert messages[1].reasoning_content == "Two."

    # The first turn is, token for token, what training shows the model.
    row = {"query": "Add.", "tools": [ADD], "answers": [{"name": "add", "arguments": {}}]}
    (tmp_path / "row.jsonl").write_text(json.dumps(row))
    xlam, result = get_task("xlam"), "<tool_response>\n%d\n</tool_response>"
    turns = xlam.messages(xlam.read(tmp_path / "row.jsonl")[0])
    assert torch.equal(prompts[0], model.tokenizer.encode_prompt(turns))
    turns += [
        {"role": "assistant", "content": f"{call % 1}\n{call % 2}"},
        *say(f"{result % 10}\n{result % 20}"),
    ]
    assert torch.equal(prompts[1], model.tokenizer.encode_prompt(turns))


def test_replies_fit_the_official_clients_schemas(model, monkeypatch):
    """The client itself accepts any body, so its types are applied here."""
    script(
        monkeypatch,
        model,
        *['<think>Hm.</think>So.<tool_call>{"name": "add", "arguments": {}}</tool_call>'] * 2,
    )
    with client_of(model, SamplingConfig(length=96, steps=3)) as client:
        raw, fields = client.with_raw_response, {"model": "small", "messages": say("Add."), "tools": TOOLS}
        whole = raw.chat.completions.create(**fields).content
        stream = raw.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
        *events, done = stream.http_response.read().decode().removesuffix("\n\n").split("\n\n")
        Model.model_validate(json.loads(raw.models.list().content)["data"][0], strict=True)
    assert ChatCompletion.model_validate_json(whole, strict=True).choices[0].finish_reason == "tool_calls"
    [choice] = json.loads(whole)["choices"]
    assert choice["logprobs"] is choice["message"]["refusal"] is None  # optional only in the client's types
    chunks = [
        ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True) for event in events
    ]
    assert done == "data: [DONE]" and len({chunk.id for chunk in chunks}) == 1
    assert [chunk.to_dict()["usage"] is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].choices) == ("tool_calls", [])


def test_a_named_tool_opens_the_reply_after_a_system_turn_and_a_greeting(model, monkeypatch, client):
    prompts = script(monkeypatch, model, " {}}</tool_call>")
    messages = [
        {"role": "developer", "content": "Be kind."},
        {"role": "assistant", "content": "Hi!"},
        *say("Go"),
    ]
    [choice] = ask(client, messages=messages, tools=TOOLS, tool_choice=TOOLS[0]).choices
    assert choice.message.tool_calls[0].function.to_dict() == {"name": "add", "arguments": "{}"}
    turns = [{"role": "system", "content": "Be kind."}, *say(f"{INSTRUCTIONS}\n\n{tool_prompt([ADD], '')}")]
    opening = model.tokenizer.encode('<tool_call>\n{"name": "add", "arguments":')
    assert torch.equal(prompts[0], torch.cat([model.tokenizer.encode_prompt(turns + messages[1:]), opening]))


def test_special_tokens_in_a_message_stay_text(model, monkeypatch, client):
    prompts = script(monkeypatch, model, "Ok")
    text = "<|mask|><|role_end|><|endoftext|>"
    usage = ask(client, messages=say([{"type": "text", "text": text}])).usage
    assert model.tokenizer.decode(prompts[0]) == text
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        len(text) + 1,
        3,
        len(text) + 4,
    )


def test_a_seed_gives_the_offline_samplers_texts_streamed_or_not(model, client):
    expected = offline(model, "Hello", temperature=1.0, seed=5, group_size=3)
    assert len(set(expected)) == 3
    fields = {"temperature": 1.0, "n": 3, "seed": 5}
    whole = ask(client, **fields)
    assert [choice.message.content for choice in whole.choices] == expected
    *chunks, last = ask(client, **fields, stream=True, stream_options={"include_usage": True})
    deltas = [[c.choices[0].delta.content or "" for c in chunks if c.choices[0].index == i] for i in range(3)]
    assert ["".join(parts) for parts in deltas] == expected
    assert max(sum(map(bool, parts)) for parts in deltas) > 1
    assert last.usage == whole.usage
    assert len({ask(client, temperature=1.0).choices[0].message.content for _ in range(4)}) > 1


def test_top_p_and_top_k_reach_the_sampler_for_each_request(model, client):
    def text(top_k=None, **fields):
        completion = ask(client, temperature=1.0, seed=5, extra_body={"top_k": top_k}, **fields)
        return completion.choices[0].message.content

    def expected(**settings):
        return offline(model, "Hello", temperature=1.0, seed=5, **settings)[0]

    texts = [text(top_k=-1), text(top_p=0.5), text(top_k=3), text(top_p=0)]
    assert texts == [expected(), expected(top_p=0.5), expected(top_k=3), expected(top_k=1)]
    assert len(set(texts)) == 4


@pytest.mark.parametrize(("asked", "length", "count"), [(11, 16, 11), (4096, 32, 32)])
def test_max_tokens_sizes_the_canvas_up_to_the_servers_length(model, client, asked, length, count):
    prompt = model.tokenizer.encode_prompt(say("Hello"))
    [tokens] = sample(model, [prompt], length=length, steps=length // 4, block_length=8).tokens
    completion = ask(client, max_tokens=asked)
    assert completion.choices[0].message.content == model.tokenizer.decode(tokens[:count]).strip()
    assert (completion.choices[0].finish_reason, completion.usage.completion_tokens) == ("length", count)


@pytest.mark.parametrize("cache", [None, "dual"])
def test_concurrent_requests_share_a_batch_and_a_full_queue_refuses(model, monkeypatch, cache):
    texts = [f"Question {'x' * index}" for index in range(4)]
    expected = [offline(model, text, temperature=1.0, cache=cache)[0] for text in texts]
    brake = Brake(monkeypatch)
    with (
        client_of(model, replace(SAMPLING, cache=cache), max_queue=4) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        answers = [pool.submit(ask, client, text, temperature=1.0, seed=0) for text in texts]
        wait_until(lambda: len(brake.batcher) == 4)
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                ask(client, stream=stream)
        brake.released.set()
        assert [answer.result().choices[0].message.content for answer in answers] == expected
        assert len(ask(client, n=4).choices) == 4


@pytest.mark.parametrize("streamed", [False, True])
def test_work_is_dropped_when_its_client_leaves(model, monkeypatch, streamed):
    brake = Brake(monkeypatch)
    with client_of(model, SAMPLING, max_queue=2) as client:
        if streamed:
            with ask(client, n=2, stream=True):
                wait_until(lambda: len(brake.batcher) == 2)
        else:
            with pytest.raises(openai.APITimeoutError):
                ask(client, n=2, timeout=0.5)
        wait_until(lambda: isinstance(brake.batcher, Batcher) and len(brake.batcher) == 0)
        brake.released.set()
        assert len(ask(client, n=2).choices) == 2


@pytest.mark.parametrize("streamed", [False, True])
def test_the_server_outlives_a_failed_step(client, monkeypatch, streamed):
    with monkeypatch.context() as patch:
        patch.setattr(Batcher, "step", lambda self: 1 / 0)
        with pytest.raises(openai.APIError, match="the sampler failed"):
            list(ask(client, stream=streamed))
    assert ask(client).choices[0].finish_reason == "length"


def test_logits_that_are_not_finite_give_an_error_and_no_text(model, client, monkeypatch):
    script(monkeypatch, model, "Ok")
    draw = model.draw

    def diverged(*args, **options):
        tokens, scores, *rest = draw(*args, **options)
        return tokens, scores * torch.nan, *rest

    monkeypatch.setattr(model, "draw", diverged)
    with pytest.raises(openai.InternalServerError, match="not finite"):
        ask(client)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "?"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": say([{"type": "image_url"}])}, "messages.0.content.0.type"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
                ]
            },
            "arguments",
        ),
        ({"messages": say("x" * 2040)}, "This model's maximum context length is 2048"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"n": 65}, "n is 65"),
        ({"n": 0, "stream": True}, "n:"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"stop": ""}, "stop"),
        ({"top_p": 1.5}, "top_p"),
        ({"presence_penalty": 0.5}, "presence_penalty is not supported"),
        ({"extra_body": {"min_p": 0.05}}, "min_p is not supported"),
        ({"extra_body": {"repetition_penalty": 1.1}}, "leave it out, or set it to 1"),
        ({"extra_body": {"guided_regex": "a+"}}, "guided_regex is not supported"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_a_bad_request_is_answered_in_openais_form(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        ask(client, **fields)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("chat/completions", b"{", 400),
        ("chat/completions", b"[]", 400),
        ("chat/completions", b"\xff", 400),
        ("chat/completions", b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        ("chat/completions", b" " * 10_001, 413),
        ("completions", b"{}", 404),
        ("models", b"{}", 405),
    ],
    ids=["cut", "list", "bytes", "surrogate", "large", "path", "method"],
)
def test_a_bad_body_or_path_is_answered_in_openais_form(client, path, body, status):
    with pytest.raises(openai.APIStatusError) as caught:
        client.post(path, content=body, cast_to=object)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")


def test_nulls_and_neutral_values_are_accepted(client):
    assert ask(client, tools=None, n=None, stop=None, top_p=1, logprobs=False, user="me").model == "small"


def test_nested_nulls_and_the_neutral_values_of_other_servers_are_accepted(client):
    options = {"stream_options": {"include_usage": None}, "extra_body": {"min_p": 0.0, "top_k": -1}}
    assert list(ask(client, stream=True, **options))[-1].choices[0].finish_reason == "length"


@pytest.mark.parametrize("arguments", ["", None])
def test_a_past_call_may_have_no_arguments(model, monkeypatch, client, arguments):
    prompts = script(monkeypatch, model, "Ok")
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": arguments}}
    ask(client, messages=[{"role": "assistant", "tool_calls": [call]}, *say("So?")])
    assert '{"name": "now", "arguments": {}}' in model.tokenizer.decode(prompts[0])


def test_a_model_is_retrieved_by_its_listed_name(model):
    with client_of(model, SAMPLING, name="/runs/a b/model") as client:
        [listed] = client.models.list()
        assert client.models.retrieve(listed.id) == listed
        with pytest.raises(openai.NotFoundError, match="only model is /runs/a b/model"):
            client.models.retrieve("another")


def test_the_key_guards_every_route(client):
    assert [model.id for model in client.models.list()] == ["small"]
    stranger = client.with_options(api_key="wrong")
    for request in (stranger.models.list, lambda: ask(stranger)):
        with pytest.raises(openai.AuthenticationError):
            request()


def test_a_block_model_reuses_text_after_going_idle_but_not_after_a_failure(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "sdar", tokenizer=True)
    model, sampling, ran = load_model(tmp_path), SamplingConfig(length=8, steps=2), []
    model.embed_tokens.register_forward_hook(lambda _, inputs, output: ran.append(len(output)))
    first = [{"role": "system", "content": "Be brief. " * 30}, *say("Why? " * 20)]
    second = [*first, {"role": "assistant", "content": "Because."}, *say("How?")]

    def reused(messages):
        """How many tokens fewer the server's first step runs than the offline sampler's."""
        [tokens] = sample(model, [model.tokenizer.encode_prompt(messages)], sampling).tokens
        afresh, steps = ran[0], len(ran)
        assert (
            ask(client, messages=messages).choices[0].message.content
            == model.tokenizer.decode(tokens).strip()
        )
        saved = afresh - ran[steps]
        ran.clear()
        return saved

    with client_of(model, sampling) as client:
        assert reused(first) == 0
        assert reused(second) >= len(model.tokenizer.encode_prompt(first)) // 4 * 4 > 400
        assert 300 < reused([first[0], *say("Who?")]) < 400
        with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="the sampler failed"):
            patch.setattr(Batcher, "step", lambda self: 1 / 0)
            ask(client)
        assert reused(second) == 0
