"""TRL's contract, and tools that misbehave."""

import json
import threading
from dataclasses import replace

import psutil
import pytest

import canvasanneal as ca
from canvasanneal import generate
from canvasanneal.errors import InputError, RunError
from canvasanneal.evaluation.display import describe
from canvasanneal.training.runs import train
from tests.episodes import counting
from tests.episodes.support import BROKEN, FILE, config_of, first_round, rows_of, spelled, transcript
from tests.training.support import rows

REPLAYED = {"curriculum": {"p_pure": 0, "uniform": [0, 0]}}


def transcripts(rollouts):
    return [grade.transcript for group in rollouts.grades for grade in group]


def test_results_errors_and_unlisted_names_are_as_in_trl(agent, tmp_path):
    rollouts, logs = first_round(config_of(agent(), tmp_path, {"batch_size": 6}))
    expected = {("add", 9): "{'error': 'too much'}"}
    expected |= {
        (name, n): f"{{'error': 'Tool {name} not found.'}}"
        for name, n in [("note", 4), ("note", 5), ("_secret", 0)]
    }
    seen, calls, failed = set(), 0, 0
    for start, grades in zip(rollouts.starts, rollouts.grades, strict=True):
        for grade in grades:
            total, asked = 0, []
            for message in grade.transcript.as_completion():
                if message["role"] == "assistant":
                    asked = [call["function"] for call in message.get("tool_calls", ())]
                    calls, failed = (count + (BROKEN in message["content"]) for count in (calls, failed))
                    continue
                seen.add(call := (asked[0]["name"], asked.pop(0)["arguments"]["n"]))
                total += 0 if call in expected else call[1]
                assert message == {
                    "role": "tool",
                    "name": call[0],
                    "content": expected.get(call, "+" * total),
                }
                calls, failed = calls + 1, failed + (call in expected)
            assert grade.parts == {"Counter": 1 - abs(total - start.example.columns["goal"]) / 16}
            assert grade.correct == (grade.total == 1) and grade.transcript.turns <= 4
    assert {("add", 1), ("add", 9), ("_secret", 0)} <= seen
    assert (logs.metrics["tool_calls"], logs.metrics["failed_calls"]) == (calls / 24, failed / 24)
    assert {"max_iterations", "answered"} <= {sample.ending for sample in transcripts(rollouts)}


@pytest.mark.parametrize("is_named", [False, True])
def test_rewards_read_an_environment_that_supplies_its_prompts_and_cannot_be_copied(
    agent, tmp_path, is_named
):
    code = (f"{FILE}:Ledger", f"{FILE}:noted") if is_named else (counting.Ledger, counting.noted)
    task = {"environment": code[0], "rewards": code[1], "train_data": None, "eval_data": None}
    rollouts, logs = first_round(config_of(agent(), tmp_path, **task))
    assert logs.metrics["reward_errors"] == 0 and logs.metrics["reward/noted"] > 0
    assert any("{'added': " in str(each.messages) for each in transcripts(rollouts))
    # In processes, a group's episodes draw one problem.
    assert len({each.observation for each in transcripts(rollouts)}) == (2 if is_named else 8)


def test_a_rows_column_chooses_its_environment_and_so_its_tools(agent, tmp_path):
    data = [row | {"environment": name} for row, name in zip(rows_of(2), counting.BY_NAME, strict=True)]
    task = {"environment": counting.BY_NAME, "rewards": lambda prompts: [0.5] * len(prompts)}
    rollouts, _ = first_round(config_of(agent(), tmp_path, rows=data, **task))
    for start, grades in zip(rollouts.starts, rollouts.grades, strict=True):
        is_counter = start.example.columns["environment"] == "counter"
        assert ("Counter" in grades[0].parts) == is_counter
        assert ('"name": "note"' in ca.load_model(agent()).tokenizer.decode_all(start.prompt)) != is_counter
    with pytest.raises(
        InputError, match=r"<train_data>:1: field 'environment' is None; .* has counter, ledger"
    ):
        first_round(config_of(agent(), tmp_path, **task))


def test_the_sampler_goes_on_while_a_tool_runs(agent, tmp_path):
    others_ended = threading.Event()

    class Waiting(counting.Counter):
        def add(self, n: int) -> bool:
            """Add.

            Args:
                n: How much.
            """
            return self.goal != 3 or others_ended.wait(30)

        def get_reward(self):
            others_ended.set()
            return 0

    rollouts, _ = first_round(config_of(agent(), tmp_path, REPLAYED, environment=Waiting, rows=rows_of(2)))
    assert {each.messages[1]["content"] for each in transcripts(rollouts)} == {"True"}


@pytest.mark.parametrize("is_named", [False, True])
def test_a_tool_that_hangs_or_crashes_costs_only_its_episodes(agent, tmp_path, is_named):
    faults = ["hang", "crash" if is_named else "exit", "fine", "<|im_end|>", "x" * 9000]
    data = [row | {"fault": fault} for row, fault in zip(rows_of(5), faults, strict=True)]
    task = {"environment": f"{FILE}:Unruly" if is_named else counting.Unruly, "rows": data, "tool_timeout": 2}
    before = set(psutil.Process().children(recursive=True))
    rollouts, logs = first_round(
        config_of(agent(), tmp_path, REPLAYED, {"batch_size": 5, "group_size": 2}, **task)
    )
    grades = {
        start.example.columns["fault"]: group[0]
        for start, group in zip(rollouts.starts, rollouts.grades, strict=True)
    }
    hung, crashed, fine, typed, long = map(grades.get, faults)
    assert (hung.error, crashed.error) == (
        "the tool add gave no result within 2 s",
        "the tool add crashed or exited",
    )
    assert logs.metrics["lost_episodes"] == logs.metrics["reward_errors"] == 4
    assert (
        not (fine.error or typed.error or long.error) and fine.transcript.turns == typed.transcript.turns == 4
    )
    assert (long.transcript.ending, long.transcript.turns, len(long.transcript.messages)) == (
        "max_tokens",
        1,
        1,
    )
    ends = (rollouts.history_BGC == ca.load_model(agent()).end_of_turn_id).sum(2)
    assert ends.max() == 7  # of the prompt, three replies and their results: the typed ones stay text
    assert not psutil.wait_procs(set(psutil.Process().children(recursive=True)) - before, 5)[1]


def test_a_run_whose_tools_keep_failing_stops_and_resumes_once_they_are_mended(agent, tmp_path):
    class Failing(counting.Unruly):
        def reset(self, **row):
            return super().reset(fault, **row)

    def go(**more):
        length = {"steps": 5, "updates_per_round": 1, "batch_size": 1, "curriculum": {"p_pure": 1}, **more}
        train(config_of(agent(), tmp_path, length, environment=Failing))

    fault = "exit"
    with pytest.raises(RunError, match=r"that used their tools were lost in 3 round.*crashed.*--resume"):
        go()
    fault = "fine"
    go(resume=True)
    assert [row["lost_episodes"] for row in rows(tmp_path)] == [0] * 5


def test_endless_calls_end_at_the_limit_of_tokens(agent, tmp_path):
    data = [row | {"trace": transcript(*[1] * 30)} for row in rows_of()]
    limits = {"max_tool_calling_iterations": None, "max_episode_tokens": 200}
    rollouts, _ = first_round(config_of(agent(), tmp_path, REPLAYED, {"batch_size": 1}, rows=data, **limits))
    added = rollouts.context_BGT.amax(2) + rollouts.length - len(rollouts.starts[0].prompt)
    assert {each.ending for each in transcripts(rollouts)} == {"max_tokens"}
    assert (added <= 200).all() and (added > 170).all()


class Undocumented(counting.Counter):
    def helper(self, n):
        pass


class Unrewarded:
    def reset(self, **row):
        pass


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"environment": Undocumented}, "the tool helper needs type hints"),
        ({"environment": Unrewarded}, "have no reward"),
        ({"environment": dict}, "dict needs a method reset"),
        (
            {"environment": counting.Unruly},
            r"<train_data>:1: the environment's reset raised TypeError.*'fault'",
        ),
        ({"tools": counting.add}, "two tools are called add"),
        ({"tools": f"{FILE}:BY_NAME"}, "not a function"),
        ({"name": "xlam"}, "set task.name to custom"),
    ],
)
def test_bad_tools_are_refused_before_anything_is_written(agent, tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        train(config_of(agent(), tmp_path / "run", **task))
    assert not (tmp_path / "run").exists()


def test_the_dry_run_shows_a_first_turn_and_the_schemas_and_calls_nothing(agent, tmp_path):
    config = config_of(agent(), tmp_path / "run", rows=rows_of(log=str(tmp_path / "calls")))
    found = train(replace(config, dry_run=True))
    assert (
        "Count. Reach 3.<|im_end|>" in found["Prompt"] and f"{spelled('add', 1)}[replayed]" in found["Canvas"]
    )
    assert json.loads(found["Tools"])["parameters"]["properties"]["n"] == {
        "type": "integer",
        "description": "How much.",
    }
    assert not list(tmp_path.iterdir())


def test_evaluate_and_generate_play_episodes(agent, tmp_path, capsys):
    data = [{"prompt": f"Add to {n}.", "answer": "7"} for n in range(3)]
    settings = {
        "model": {"path": agent()},
        "task": {
            "name": "custom",
            "tools": [counting.add],
            "eval_data": data,
            "max_tool_calling_iterations": 2,
        },
        "sampling": {"length": 8, "steps": 4, "temperature": 1.0},
        "output": tmp_path,
    }
    [result] = ca.run("evaluate", samples=2, **settings)["results"]
    stored = [json.loads(line) for line in (tmp_path / "generations.jsonl").read_text().splitlines()]
    assert len(stored) == 6 and all(row["text"] == row["transcript"][-1]["content"] for row in stored)
    assert result["episodes"]["tool_calls"] == sum(row["tool_calls"] for row in stored) / 6 > 0
    record = ca.run("evaluate", samples=2, **settings)
    assert record["results"] == [result]
    assert "another --output tries again" in describe(record | {"results": [result | {"ungraded": 1}]})
    with pytest.raises(InputError, match="cannot grade episodes"):
        ca.run("evaluate", samples=2, rescore=True, **settings)

    flags = (
        f"--model.path {agent()} --task.name custom --task.environment_factory {FILE}:Counter --row.goal 5"
    )
    capsys.readouterr()
    generate.main([*f"{flags} --sampling.length 1 --task.max_tool_calling_iterations 0".split()])
    assert capsys.readouterr().out.startswith("[user]\n Reach 5.\n\n[assistant]\n")
