"""Training, evaluation and the server make one prompt of a conversation, and read a reply in one way."""

import json
from datetime import datetime
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import canvasanneal as ca
from canvasanneal import cli, serve
from canvasanneal.conversation import Conversation, Opening, encode_prompts, read_reply
from canvasanneal.errors import InputError
from canvasanneal.evaluation.subject import Subject
from canvasanneal.prompts import encode_problems, encode_solutions
from canvasanneal.runs.export import trained_model
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.serving.config import ServeConfig
from canvasanneal.serving.prompting import Prompting
from canvasanneal.serving.protocol import ChatRequest
from canvasanneal.tasks.config import PromptConfig, SourceConfig, TaskConfig
from canvasanneal.tasks.data.row import DataRow
from canvasanneal.tasks.loading import build_task, load_examples
from canvasanneal.tasks.rewards.grading import Grader
from tests.models.checkpoints import END_OF_TURN, EOS, edit_json, write_checkpoint
from tests.serving.servers import client_of, say, script

TURNS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\nTHOUGHT{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
TOOL = {"type": "function", "function": {"parameters": {"type": "object"}, "strict": True, "name": "add"}}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
BRIEF = {"steps": 1, "batch_size": 2, "evaluate": False, "sampling": {"length": 8}, "lora": {"rank": 2}}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_with(thought="", opening="", first=""):
    write_checkpoint(Path("base"), "sdar", tokenizer=True)
    template = first + TURNS.replace("THOUGHT", thought).replace("OPENING", opening)
    edit_json(Path("base/tokenizer_config.json"), chat_template=template)
    return ca.load_model("base")


def encoded(model, row, name="custom", **settings):
    """A row's task and problem, and its prompt and SFT target as text."""
    task = build_task(TaskConfig(name, **settings))
    [problem] = encode_problems([task.parse(DataRow(row, "here"))], task, model, 8, PromptConfig())
    [target] = encode_solutions([problem], task, model.tokenizer)
    return task, problem, *map(model.tokenizer.decode_all, (problem.prompt, target))


def grade(model, task, problem, written, ends=True):
    tokens = model.tokenizer.encode(written).tolist() + [EOS] * ends
    with Grader(task) as grader:
        reply = read_reply(model.tokenizer, problem.opening.text, tokens)
        return grader.submit([reply], [problem.example]).result()[0]


def served(flags, **request):
    configs = []
    cli.command("serve", serve.__doc__, ServeConfig, configs.append)(flags.split())
    [config] = configs
    subject = Subject.find(trained_model(config.run, config.model), config.sampling)
    prompting = Prompting.of(subject, config.task and build_task(config.task))
    return prompting.prompt(ChatRequest.parse(json.dumps(request)), subject.tokenizer).ids


@pytest.mark.parametrize("has_replies", [True, False])
def test_a_model_trained_with_tools_is_served_the_prompt_that_it_was_trained_on(has_replies):
    model, result = model_with(), {"role": "tool", "tool_call_id": "1", "content": "2"}
    chats = [[*say(f"Add {n}"), CALLING, result] for n in range(20)]
    ending = {"messages": [CALLING]} if has_replies else {"messages": [], "answer": "2"}
    rows = [ending | {"messages": chat + ending["messages"], "tools": [TOOL]} for chat in chats]
    Path("a.json").write_text(json.dumps(rows))
    own = {"name": "custom", "train_data": "a.json", "system_prompt": "Be brief."}
    ca.run("sft", model={"path": "base"}, task=own, output="run", **BRIEF | {"sampling": {"length": 4}})

    example = load_examples(config := TaskConfig(**own), "train")[0]
    [trained] = encode_prompts(model.tokenizer, [Conversation.of(build_task(config), example)])
    chat = chats[int(example.prompt[0]["content"][4:])]
    assert torch.equal(served("--run run", messages=chat, tools=[TOOL]), trained.ids)
    assert json.dumps([TOOL]) in model.tokenizer.decode_all(trained.ids)


def test_xlam_is_served_its_own_list_of_tools_whatever_the_template():
    model = model_with()
    row = {
        "query": "Add",
        "tools": [{"parameters": {"type": "object"}, "name": "add"}],
        "answers": [{"name": "add", "arguments": {}}],
    }
    prompt = served("--model.path base --task.name xlam", messages=say("Add"), tools=[TOOL])
    assert torch.equal(prompt, encoded(model, row, "xlam")[1].prompt)
    assert "<tools>" not in model.tokenizer.decode_all(
        served("--model.path base", messages=say("?"), tools=[TOOL])
    )


def test_one_source_of_a_mixture_is_chosen_by_its_label():
    model, sources = model_with(), {}
    for label in "ab":
        Path(f"{label}.json").write_text(
            json.dumps([{"prompt": f"{label}{n}", "answer": n} for n in range(30)])
        )
        sources[label] = {"train_data": f"{label}.json", "instructions": f"Do {label}."}
    ca.run("sft", model={"path": "base"}, task={"name": "a+b", "sources": sources}, output="run", **BRIEF)
    with pytest.raises(InputError, match=r"choose one with --task\.name"):
        served("--run run", messages=say("?"))
    assert "Do b.\n\n?" in model.tokenizer.decode_all(served("--run run --task.name b", messages=say("?")))
    ca.run("evaluate", run="run", task={"name": "b"})
    asked = [
        json.loads(line)["question"] for line in Path("run/eval-b/generations.jsonl").read_text().splitlines()
    ]
    assert asked == [each.prompt for each in load_examples(TaskConfig("custom", "b.json"), "eval")]


def test_a_template_that_opens_the_thought(monkeypatch):
    model, row = model_with(opening="<think>\n"), {"prompt": "?", "answer": "4", "trace": "Hmm"}
    task, problem, prompt, target = encoded(model, row, trace_tag="think", answer_tag=None)
    assert (prompt + target).endswith("assistant\n<think>\nHmm\n</think>\n4")
    assert grade(model, task, problem, "Hmm</think>4").parts == {"correct": 1.0, "format": 0.1}
    assert not any(grade(model, task, problem, "4", ends).correct for ends in (True, False))

    calls = {"query": "?", "tools": [{}], "answers": [{"name": "add", "arguments": {}}], "think": "Hmm"}
    for name, own, top in (("xlam", calls, 3.0), ("gsm8k", row, 4.0)):
        task, problem, prompt, target = encoded(model, own, name)
        assert "<think>" not in target and target.count("</think>") == 1
        assert grade(model, task, problem, target).total == top

    script(monkeypatch, model, "Hmm</think>4")
    with client_of(model, SamplingConfig(32, 8, 32)) as client:
        message = client.chat.completions.create(model="", messages=say("?")).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm", "4")


@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.parametrize("thought", ["", THOUGHT], ids=["no place", "a place"])
@pytest.mark.parametrize("reply", [{"role": "assistant", "content": "4"}, CALLING], ids=["words", "call"])
def test_reasoning_beside_the_content_is_target_and_trace(thought, opening, reply):
    row = {"messages": [*say("?"), reply | {"reasoning_content": "Two twos"}]}
    _, problem, prompt, target = encoded(model_with(thought, opening), row)
    assert problem.example.trace == "<think>\nTwo twos\n</think>"
    thought, _, said = (prompt + target).rpartition("assistant\n")[2].partition("</think>")
    assert thought == "<think>\nTwo twos\n"
    assert said.strip() == (
        reply["content"] or '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    )


def test_a_reply_that_the_prompt_has_begun_is_continued(monkeypatch):
    model, chat = model_with(), [*say("2x = 8"), {"role": "assistant", "content": "x="}]
    task, problem, prompt, target = encoded(model, {"prompt": chat, "answer": "4"}, instructions="")
    assert (prompt[-12:], target) == ("assistant\nx=", "4")
    assert grade(model, task, problem, "4").correct and not grade(model, task, problem, "5").correct

    prompts = script(monkeypatch, model, " 4")
    with client_of(model, SamplingConfig(32, 8, 32)) as client:
        assert client.chat.completions.create(model="", messages=chat).choices[0].message.content == " 4"
    assert torch.equal(prompts[0], problem.prompt)

    whole = [*say("2x = 8"), {"role": "assistant", "content": "It is 4."}]
    assert encoded(model, {"prompt": whole, "answer": "4"})[3] == "It is 4."


@pytest.mark.parametrize(
    ("opening", "reply", "rest"),
    [
        (Opening("<think>\n", "Let me"), "<think>\nLet me see</think>4", " see</think>4"),
        (Opening("", "<think>Well,"), "<think> two</think>", " two</think>"),
        (Opening("<think>\n", "</think>\n\nx="), "x=4", "4"),
        (Opening("<think>\n"), "", ""),
    ],
)
def test_the_rest_of_a_reply(opening, reply, rest):
    assert opening.rest(reply) == rest


def test_a_reply_with_no_trace_is_taught_no_empty_reasoning():
    assert encoded(model_with(), {"prompt": "?", "answer": "4"})[3] == "<answer>\n4\n</answer>"


def test_a_prompt_is_the_same_on_every_day():
    prompt = encoded(model_with(first="{{ strftime_now('%d %b %Y') }}"), {"prompt": "?", "answer": "4"})[2]
    assert prompt.startswith("26 Jul 2024") and f"{datetime.now():%Y}" not in prompt


def test_a_prompt_that_already_has_the_template_is_refused():
    row = {"prompt": "<|im_start|>user\nWho lies?<|im_end|>\n<|im_start|>assistant\n<think>", "answer": "Al"}
    with pytest.raises(InputError, match=r"here: .*already written in the model's chat template"):
        encoded(model_with(), row)


def test_a_source_whose_prompts_are_all_too_long_is_named():
    sources = {}
    for label, size in (("short", 1), ("long", 300)):
        Path(f"{label}.json").write_text(
            json.dumps([{"prompt": f"{n}" * size, "answer": 1} for n in range(4)])
        )
        sources[label] = SourceConfig(train_data=f"{label}.json", instructions="")
    config, model = TaskConfig("short+long", sources=sources), model_with()
    with pytest.raises(InputError, match="nothing is left of long"):
        encode_problems(
            load_examples(config, "train"), build_task(config), model, 8, PromptConfig(99, "drop")
        )


def test_an_adapter_teaches_an_end_token_that_the_head_can_tell_apart():
    write_checkpoint(Path("base"), "llama", tokenizer=True)
    turn_start, weights = END_OF_TURN + 1, load_file("base/model.safetensors")
    weights["lm_head.weight"][END_OF_TURN] = weights["lm_head.weight"][turn_start]
    save_file(weights, "base/model.safetensors")
    rows = [{"prompt": f"Sky {n}?", "completion": "b"} for n in range(20)]
    settings = BRIEF | {
        "model": {"path": "base"},
        "task": {"name": "custom", "train_data": rows},
        "steps": 40,
    }
    settings |= {"batch_size": 8, "lora": {"rank": 8, "alpha": 16}, "optimizer": {"learning_rate": 0.02}}
    ca.run("sft", output="run", **settings)
    model = ca.load_model("base", adapter="run/adapter")
    tokens = ca.sample(model, [model.tokenizer.encode_prompt(say("Sky 1?"))], length=8).tokens[0]
    assert model.tokenizer.live_ids(tokens) == [*model.tokenizer.encode("b").tolist(), EOS]

    weights["lm_head.weight"][EOS] = weights["lm_head.weight"][turn_start]
    save_file(weights, "base/model.safetensors")
    with pytest.raises(InputError, match="set finetune full"):
        ca.run("sft", output="other", **settings)
