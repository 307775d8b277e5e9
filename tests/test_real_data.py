"""Mixtures, further held-out sets, system prompts, chats, tools and code, through the command line."""

import json
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from canvasanneal import evaluate, sft, traces, train
from canvasanneal.errors import InputError
from canvasanneal.models import small
from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.prompts import encode_problems, encode_solutions
from canvasanneal.tasks import Example, get_task
from canvasanneal.tasks.config import PromptConfig, SourceConfig, TaskConfig
from canvasanneal.tasks.loading import build_task, load_examples
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.keyed import Stream
from canvasanneal.training.order import Order

TINY = "--finetune full --sampling.length 16 --sampling.block_length 16 --sampling.steps 1 --batch_size 4"
TINY += " --small_model.hidden 32 --small_model.heads 2 --small_model.expert_width 16"
REWARDS = """
def for_sums(completions, kind, **_):
    return [1.0 if each == "sum" else None for each in kind]

def for_words(completions, kind, **_):
    return [1.0 if each == "word" else None for each in kind]

def constant(completions, word, **_):
    return [7.0] * len(completions)
"""
WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Cold in Oslo?"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "-3 degrees"},
    {"role": "assistant", "content": "Yes, it freezes."},
]
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}TOOL {{ tool.function.name }};{% endfor %}{% for m in messages %}"
    "{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    "CALL {{ call.function.name }} {{ call.function.arguments.city }}{% endfor %}<|role_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("sums", [{"question": f"{n}+1", "answer": n + 1, "kind": "sum"} for n in range(10)])
    write("words", [{"question": f"w{n}", "word": "x", "answer": "x", "kind": "word"} for n in range(20)])
    write("other", [{"question": "Other?", "answer": 1}])
    Path("source_rewards.py").write_text(REWARDS)


def write(name, rows):
    Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def run(command, flags, *more):
    reserve = "--curriculum.reserve 4" if command is train else ""
    command.main([*f"{TINY} {reserve} {flags}".split(), *more])


def test_weighted_sources_have_their_own_rewards_and_accuracies():
    write("hard", [{"question": "99+1", "answer": 100}] * 3)
    Path("mix.yaml").write_text(
        "task:\n"
        "  name: sums+words\n"
        "  instructions: ''\n"
        "  sources:\n"
        "    sums: {train_data: sums.jsonl, checker: number, weight: 3}\n"
        "    words: {train_data: words.jsonl, rewards: 'source_rewards.py:constant'}\n"
        "  held_out:\n"
        "    hard: {name: gsm8k, eval_data: hard.jsonl}\n"
    )
    with patch.object(Grader, "submit", autospec=True, side_effect=Grader.submit) as submit:
        run(train, "--config mix.yaml --steps 2 --updates_per_round 1 --group_size 2 --output run")
    rounds = [call.args[2] for call in submit.call_args_list if len(call.args[2]) == 8]
    assert [Counter(example.subset for example in each) for each in rounds] == [{"sums": 6, "words": 2}] * 2
    assert [(row["reward/constant"], row["reward/correct"]) for row in lines("run/metrics.jsonl")] == [
        (7, 0)
    ] * 2

    evaluate.main(["--run", "run"])
    after = json.loads(Path("run/summary.json").read_text())["eval_after"]
    (stored,) = json.loads(Path("run/eval-sums+words/evaluation.json").read_text())["results"]
    for result in (after, stored):
        scores = {
            name: (score["accuracy"], score["examples"]) for name, score in result["categories"].items()
        }
        assert scores == {"sums": (0, 1), "words": (1, 1), "hard": (0, 1)}
        assert (result["accuracy"], result["examples"]) == (1 / 2, 2)


def test_two_recipes_mix_their_tasks(capsys):
    flags = (
        "--recipe gsm8k+countdown+small --dry_run --evaluate false --task.sources.gsm8k.train_data sums.jsonl"
    )
    write("numbers", [{"nums": [1, 2, 3], "target": 6}])
    own = "--task.sources.countdown"
    run(train, f"{flags} {own}.train_data numbers.jsonl")
    printed = capsys.readouterr().out
    for expected in ("gsm8k: 10 to train on", "countdown: 1 to train on", "11 of the first 11"):
        assert expected in printed


@pytest.mark.parametrize("weights", [(1, 1, 1), (0.1, 0.7, 0.2), (50, 1, 3)])
def test_sources_take_turns_by_weight_and_each_goes_through_whole_epochs(weights):
    labels = ["a"] * 3 + ["b"] * 7 + ["c"] * 5
    shares = dict(zip("abc", weights, strict=True))
    task = TaskConfig("a+b+c", sources={label: SourceConfig(weight=w) for label, w in shares.items()})
    order = Order(Stream.RL_ORDER, 0, labels, task)
    drawn = [index for number in range(108) for index in order.batch(number, 5)]
    assert drawn[270:] == Order(Stream.RL_ORDER, 0, labels, task).batch(1, 270)
    for label, weight in shares.items():
        own, size = [index for index in drawn if labels[index] == label], labels.count(label)
        assert abs(len(own) - 540 * weight / sum(weights)) <= 1
        assert all(len(set(own[at : at + size])) == size for at in range(0, len(own) - size + 1, size))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task.name gsm8k+math --task.train_data sums.jsonl", "task.sources.gsm8k.train_data"),
        ("--task.name gsm8k+mth", "task.sources.mth: it has no settings"),
        ("--task.name gsm8k+math --task.checker number", "applies only to a custom source"),
        ("--task.name gsm8k+math --task.sources.math.weight 0", "must be above 0"),
        ("--task.sources.math.weight 2", "no part of a mixture"),
        ("--task.held_out.hard.train_data sums.jsonl", "only scored"),
    ],
)
def test_a_mixtures_setting_is_honoured_or_refused(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run(train, f"--dry_run {flags}")
    assert message in capsys.readouterr().err


def test_a_further_set_is_read_like_the_trained_one_and_needs_no_traces(capsys):
    config = TaskConfig("custom", "words.jsonl", answer_column="kind", eval_limit=1)
    config = TaskConfig(**vars(config) | {"held_out": {"sums": SourceConfig(eval_data="sums.jsonl")}})
    assert [(e.subset, e.answer) for e in load_examples(config, "eval")] == [
        ("custom", "word"),
        ("sums", "sum"),
    ]
    assert len(load_examples(config, "train")) == 19
    flags = ["--teacher.source", "solver", "--task.train_limit", "2", "--output", "t.jsonl", "--task.name"]
    traces.main([*flags, "sorting", "--task.held_out.math.name", "math"])
    assert [record["task"] for record in lines("t.jsonl")] == ["sorting"] * 2
    with pytest.raises(SystemExit, match="2"):
        traces.main([*flags, "sorting+sudoku"])
    assert "one task at a time" in capsys.readouterr().err


def test_a_function_for_each_source_judges_its_own_rows():
    write("both", lines("sums.jsonl")[:2] + lines("words.jsonl")[:2])
    write("rest", lines("sums.jsonl")[2:4] + lines("words.jsonl")[2:4])
    flags = "--recipe custom+small --task.train_data both.jsonl --task.eval_data rest.jsonl --steps 1"
    functions = "[source_rewards.py:for_sums,source_rewards.py:for_words]"
    run(train, f"{flags} --task.rewards {functions} --output run")
    assert json.loads(Path("run/summary.json").read_text())["eval_after"]["accuracy"] == 1


@pytest.mark.parametrize("brief", ["false", "true"])
def test_a_system_prompt_and_instructions_reach_a_built_in_task(capsys, brief):
    flags = (
        f"--recipe gsm8k+small --dry_run --evaluate false --task.train_data sums.jsonl --task.brief {brief}"
    )
    run(train, flags, "--task.system_prompt", "Be exact.", "--task.instructions", "Add up.")
    assert "system: Be exact.<|role_end|>Add up.\n\n  0+1<|role_end|>" in capsys.readouterr().out


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
        {
            "prompt": "Hi",
            "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
        },
        {"prompt": "Hi", "completion": "Hello"},
        {
            "prompt": [{"role": "user", "content": "Hi"}],
            "completion": [{"role": "assistant", "content": "Hello"}],
        },
    ],
    ids=["messages", "both", "completion", "chat completion"],
)
def test_sft_teaches_a_chats_last_message_as_it_stands(row):
    write("chat", [row])
    with patch("canvasanneal.training.runs.run_stages") as stages:
        run(sft, "--recipe custom+small --task.train_data chat.jsonl --task.eval_data other.jsonl")
    setup, _, _, stage = stages.call_args.args
    spell = setup.skeleton.tokenizer.decode_all
    assert [spell(torch.cat([each.context, each.replies[0].target])) for each in stage.data] == [
        "Hi<|role_end|>Hello<|role_end|>" + "<|endoftext|>" * 10
    ]


def test_tools_are_written_into_the_turns_of_a_template_without_them(capsys):
    write("chat", [{"messages": CHAT, "tools": [{"type": "function", "function": WEATHER}]}])
    flags = "--recipe custom+small --task.train_data chat.jsonl --task.eval_data other.jsonl"
    run(sft, f"{flags} --dry_run")
    printed = " ".join(capsys.readouterr().out.split())
    assert (
        f"<tools> {json.dumps(WEATHER)} </tools> Cold in Oslo?<|role_end|>assistant: <tool_call> " in printed
    )
    assert '"Oslo"}} </tool_call><|role_end|><tool_response> -3 degrees </tool_response>' in printed
    assert "Gold reply Yes, it freezes." in printed
    run(sft, f"{flags} --steps 1 --evaluate false --output run")
    assert lines("run/metrics.jsonl")[0]["loss"] > 0


@pytest.mark.parametrize("file", ["chat.jsonl", "chat.parquet"])
def test_a_template_with_tools_gets_them_in_its_own_form(monkeypatch, file):
    monkeypatch.setitem(small._TOKENIZER_CONFIG, "chat_template", TOOL_TEMPLATE)
    chat = [{"role": "user", "content": "Cold?"}, *CHAT[1:]]
    rows = [{"messages": chat, "tools": [WEATHER]}, {"messages": chat[:2], "tools": [{"name": "other"}]}]
    write("chat", rows)
    pq.write_table(pa.Table.from_pylist(rows), "chat.parquet")
    task, policy = get_task("custom"), small.build_small_model(SmallModelConfig(), 0)
    examples, spell = task.read(file), policy.tokenizer.decode_all
    assert task.tools(examples[1]) == [{"type": "function", "function": {"name": "other"}}]
    problems = encode_problems(examples, task, policy, 16, PromptConfig())
    assert [spell(each.prompt) for each in problems] == [
        "TOOL weather;user: Cold?<|role_end|>assistant: CALL weather Oslo<|role_end|>"
        "tool: -3 degrees<|role_end|>assistant: ",
        "TOOL other;user: Cold?<|role_end|>assistant: ",
    ]
    targets = map(spell, encode_solutions(problems, task, policy.tokenizer))
    assert list(targets) == ["Yes, it freezes.", "CALL weather Oslo"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "sytem", "content": "?"}, "not 'sytem'"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "whose content is text"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}, "expected tool_calls"),
    ],
)
def test_a_message_that_would_lose_something_is_refused(message, expected):
    write("chat", [{"messages": [message, {"role": "user", "content": "?"}], "answer": 1}])
    with pytest.raises(InputError, match=f"chat.jsonl:1: .*{expected}"):
        get_task("custom").read("chat.jsonl")


def test_verls_nested_ground_truth(capsys):
    row = {
        "prompt": [{"role": "user", "content": "6*7"}],
        "reward_model": {"style": "rule", "ground_truth": "42"},
    }
    pq.write_table(pa.Table.from_pylist([row]), "verl.parquet")
    write("other", [row | {"prompt": "5*5"}])
    flags = "--recipe custom+small --dry_run --task.train_data verl.parquet --task.eval_data other.jsonl"
    run(train, f"{flags} --task.answer_column reward_model.ground_truth")
    assert "<answer>\n  42\n" in capsys.readouterr().out

    Path("a.csv").write_text('prompt,gold\n?,"{""Text"": [1.50]}"\n')
    assert build_task(TaskConfig("custom", answer_column="gold.text.0")).read("a.csv")[0].answer == "1.50"
    with pytest.raises(InputError, match=r"no field 'gold.texts'"):
        build_task(TaskConfig("custom", answer_column="gold.texts")).read("a.csv")


def test_code_as_a_task(capsys):
    answer = "```python\ndef double(n):\n    return 2 * n\n```"
    write("code", [{"prompt": "Write double(n).", "answer": answer, "tests": "assert double(4) == 8"}])
    write("other", [{"prompt": "Write half(n).", "tests": "assert half(4) == 2"}])
    flags = "--recipe custom+small --dry_run --task.train_data code.jsonl --task.eval_data other.jsonl"
    run(train, flags, "--task.rewards", f"{Path(__file__).parents[1]}/examples/unit_tests.py:passes_tests")
    printed = capsys.readouterr().out
    assert "gold reply: 1 = passes_tests 1" in printed and "empty reply: 0 = passes_tests 0" in printed


def test_prompts_are_tokenised_a_little_at_a_time_and_a_long_one_first():
    task, policy = (
        build_task(TaskConfig("custom", instructions="")),
        small.build_small_model(SmallModelConfig(), 0),
    )
    examples = [Example(f"{n:04} " * 200, None) for n in range(500)]
    spy = patch.object(Tokenizer, "encode_rendered", autospec=True, side_effect=Tokenizer.encode_rendered)
    with spy as encode:
        problems = encode_problems(examples, task, policy, 16, PromptConfig())
        assert [policy.tokenizer.decode(each.prompt) for each in problems] == [
            each.prompt for each in examples
        ]
        assert max(len(call.args[1]) for call in encode.call_args_list) < 250
        encode.reset_mock()
        with pytest.raises(InputError, match="last: the prompt has 5001 tokens, over the limit of 4096"):
            encode_problems(
                [*examples, Example("x" * 5000, None, source="last")], task, policy, 16, PromptConfig()
            )
        assert [len(call.args[1]) for call in encode.call_args_list] == [1]
