"""A teacher plays real environments, and a student is then shown what the teacher saw."""

import json

import pytest
import torch

from canvasanneal import load_model
from canvasanneal.episodes import Job, play
from canvasanneal.errors import InputError
from canvasanneal.prompts import encode_problems
from canvasanneal.sampling.config import SamplingConfig
from canvasanneal.tasks.config import PromptConfig, TaskConfig
from canvasanneal.tasks.loading import build_task, load_examples
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.traces import main
from canvasanneal.training.grpo.teacher import teacher_help, turn_canvases
from canvasanneal.training.sft import demonstrations
from tests.episodes.support import FILE, LENGTH, transcript
from tests.teacher.mock_endpoint import completion
from tests.teacher.test_traces import records, server  # noqa: F401 (a fixture)

DRAWING = f"""
import random, runpy

class Drawing(runpy.run_path({str(FILE)!r})["Counter"]):
    def reset(self, **row):
        return f"{{random.random()}}\\n{{super().reset(**row)}}"
"""


@pytest.fixture(scope="module")
def model(agent):
    return load_model(agent())


def calling(*arguments, **message):
    calls = [{"id": f"id{n}", "function": {"name": "add", "arguments": x}} for n, x in enumerate(arguments)]
    return completion(None, "tool_calls", tool_calls=calls, **message)


def task_of(folder, rows, **settings):
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "eval.jsonl").write_text('{"prompt": "Other.", "goal": 0}')
    data = {f"{split}_data": str(folder / f"{split}.jsonl") for split in ("train", "eval")}
    return {"name": "custom", "environment_factory": f"{FILE}:Counter", **data, **settings}


def record(endpoint, task, output, *more):
    flags = [word for name, value in task.items() for word in (f"--task.{name}", str(value))]
    main([*flags, "--output", str(output), "--teacher.url", endpoint.url, "--teacher.model", "mock", *more])


def problems_of(model, settings):
    task = build_task(config := TaskConfig(**settings))
    return task, encode_problems(load_examples(config, "train"), task, model, LENGTH, PromptConfig())


def replayed(model, task, problem):
    """The context that an episode has once it has replayed the teacher's calls."""
    given = teacher_help(problem, task, model, LENGTH, 1)
    canvases = turn_canvases(given.trace, given.turn_ends, LENGTH, model)
    with Grader(task) as grader:
        job, sampling = Job(problem, 0, [0], canvases), SamplingConfig(length=LENGTH)
        [episode] = play(model, sampling, grader.environments, [job], seed=5)
    return episode.history[: episode.turns[len(given.turn_ends)].context]


def test_only_episodes_that_succeed_are_stored_and_a_rerun_completes_them(server, tmp_path, capsys):  # noqa: F811
    rows = [{"prompt": "Count.\n", "goal": goal} for goal in range(1, 8)]
    task = task_of(tmp_path, rows, max_tool_calling_iterations=2, max_episode_tokens=200)
    one, done, output = '{"n": 1}', completion("Done."), tmp_path / "traces.jsonl"
    in_text = completion(f'<think>One.</think><tool_call>{{"name": "add", "arguments": {one}}}</tool_call>')
    scripts = [
        [in_text, done],
        [calling('{"n": 9}', one, reasoning_content="Try."), calling(one), done],
        [calling(one), done],
        [calling(one)] * 3,
        [calling('{"n": ')],
        [calling('{"n": 1000}')],
        [calling(one), completion("So", "length")],
    ]
    server.script = {f"Count. Reach {goal}.": script for goal, script in enumerate(scripts, 1)}
    record(server, task, output, "--teacher.attempts", "1")

    stored = [each["trace"] for each in sorted(records(output), key=lambda each: each["source"])]
    assert [each["version"] for each in records(output)] == [2, 2]
    assert stored[0][1] == transcript(1)[0] | {"reasoning_content": "One."}
    contents = [" Reach 2.", "", "{'error': 'too much'}", "+", "", "++", "Done."]
    assert [message["content"] for message in stored[1]] == contents
    failures = sorted(records(output.with_suffix(".failed.jsonl")), key=lambda each: each["source"])
    problems = ["did not succeed", "over the limits", "malformed call", "over the limits", "cut off"]
    assert [each["problem"] for each in failures] == problems
    summary = capsys.readouterr().out
    assert "2 of 7 examples" in summary and "1 did not succeed" in summary

    *_, last = (each for each in server.requests if each["messages"][0]["content"].endswith("2."))
    assert [tool["function"]["name"] for tool in last["tools"]] == ["add"]
    assert last["messages"][1]["reasoning_content"] == "Try."
    assert last["messages"][1]["tool_calls"][1]["function"]["arguments"] == one
    assert last["messages"][3] == {"role": "tool", "tool_call_id": "id1", "content": "+"}

    server.script = {"Count. Reach 3.": [done, calling('{"n": 3}'), done]}
    record(server, task, output, "--teacher.attempts", "2")
    assert server.asked["Count. Reach 2."] == 3 and "3 of 7 examples (1 new)" in capsys.readouterr().out


def test_sft_and_a_replay_have_the_same_ids_on_the_draw_that_was_recorded(server, model, tmp_path):  # noqa: F811
    (tmp_path / "drawing.py").write_text(DRAWING)
    settings = task_of(tmp_path, [{"goal": 3}], environment_factory=f"{tmp_path}/drawing.py:Drawing")
    server.script = {" Reach 3.": [calling('{"n": 1}'), calling('{"n": 2}'), completion("Done.")]}
    record(server, settings, output := tmp_path / "traces.jsonl")

    task, [problem] = problems_of(model, settings | {"traces": str(output)})
    [shown] = demonstrations([problem], task, model, LENGTH)
    assert server.requests[0]["messages"][0]["content"] in model.tokenizer.decode_all(shown.context)
    assert torch.equal(shown.context, replayed(model, task, problem))


def test_each_layout_of_a_transcript_gives_the_episodes_ids(model, tmp_path):
    turns = [each | {"content": "+"} if each["role"] == "tool" else each for each in transcript(1)]
    asked, whole = ({"role": "user", "content": text} for text in ("Count.", "Count. Reach 1."))
    rows = [
        {"prompt": [asked], "trace": turns},
        {"prompt": [asked], "trace": [whole, *turns]},
        {"prompt": [asked], "completion": turns},
        {"messages": [asked, *turns]},
        {"messages": [whole, *turns]},
        {"prompt": [asked], "trace": turns[::2]},
    ]
    task, problems = problems_of(model, task_of(tmp_path, [row | {"goal": 1} for row in rows]))
    expected = replayed(model, task, problems[4])
    assert model.tokenizer.decode_all(expected).count("Count. Reach 1.<|im_end|>") == 1
    for shown in demonstrations(problems[:-1], task, model, LENGTH):
        assert torch.equal(shown.context, expected)
    with pytest.raises(InputError, match=r"train\.jsonl:6: its transcript has calls without their results"):
        demonstrations(problems[-1:], task, model, LENGTH)
