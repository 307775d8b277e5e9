import json
import os
import sys
from pathlib import Path

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from canvasanneal import tau2
from canvasanneal.evaluation.subject import Subject
from canvasanneal.serving.chat import plain_completion
from canvasanneal.serving.server import in_background
from tests.serving.servers import script

VENV = os.environ.get("CANVASANNEAL_TAU2_VENV")
STAND_IN = Path(__file__).with_name("harness.py").read_text()
RETAIL = ("--domains", "[retail]")


def verdict(met):
    results = [{"expectedOutcome": "?", "reasoning": "So.", "metExpectation": met}]
    return f"<think>{{Hm}}</think>```json\n{json.dumps({'results': results})}\n```"


JUDGEMENTS = {"customer": verdict(True), "strict": verdict(False), "mute": "{}"}


def program(folder, source):
    (folder / "harness").write_text(f"#!{sys.executable} -S\n{source}")
    (folder / "harness").chmod(0o755)
    return folder / "harness"


@pytest.fixture
def command(model, model_folder, tmp_path, monkeypatch):
    """Runs the command with a local endpoint that knows its models' names, and hangs up on the third turn."""
    app, seen = FastAPI(), []

    @app.post("/{kind}/chat/completions")
    async def endpoint(kind: str, request: Request):
        key, body = request.headers.get("authorization"), await request.json()
        is_judge = "expectedOutcomes" in body["messages"][-1]["content"]
        seen.append((kind, body["model"], key, is_judge))
        if kind == "refusing" or (kind == "toolless" and "tools" in body):
            return JSONResponse({"error": {"message": f"not {key}"}}, 400)
        if body["model"] not in JUDGEMENTS:
            return JSONResponse({"error": {"message": "no such model"}}, 404)
        said = "I need help." if len(body["messages"]) < 6 else "###STOP###"
        return plain_completion(body["model"], JUDGEMENTS[body["model"]] if is_judge else said)

    def run(*flags):
        flags = [str(flag).replace("URL", url) for flag in flags]
        settings = ["--model.path", model_folder, "--output", tmp_path / "run", "--user_url", f"{url}/v1"]
        settings += ["--user_model", "customer", "--user_key_variable", "CUSTOMER_KEY", "--max_context", 400]
        settings += [
            "--harness",
            program(tmp_path, STAND_IN),
            "--sampling.length",
            128,
            "--sampling.steps",
            4,
        ]
        tau2.main([*map(str, [*settings, *flags])])
        return json.loads((tmp_path / "run/tau2.json").read_text())

    run.seen, run.agent_says = seen, ["Fine."] * 9
    run.prompts = script(monkeypatch, model, replies=run.agent_says)
    monkeypatch.setenv("CUSTOMER_KEY", "customer-secret")
    with in_background(app) as url:
        yield run


def failure(command, capsys, *flags):
    with pytest.raises(SystemExit):
        command(*flags)
    return capsys.readouterr().err.splitlines()[-1]


def test_the_row_has_a_floor_and_counts_silences(command, model_folder, capsys):
    command.agent_says[0] = "<think>Hm.</think>"
    retail = command()["domains"]["retail"]
    assert retail == {
        "pass_rate": 0.75,
        "floor": 0.25,
        "conversations": 4,
        "empty_replies": 1,
        "overflows": 1,
    }
    printed = capsys.readouterr()
    assert printed.out.splitlines()[:5] == [
        "| Tau2 | Retail | Airline | Telecom | Avg |",
        "| --- | --- | --- | --- | --- |",
        f"| {model_folder} | 75.00 | 25.00 | 25.00 | 41.67 |",
        "| Doing nothing | 25.00 | 25.00 | 25.00 | 25.00 |",
        "retail: 1 empty replies were sent as '...'",
    ]
    assert "telecom's first turn takes 181 tokens and a reply 128, which leaves 91 of 400" in printed.err
    assert [call for call in command.seen if call[3]] == [
        ("v1", "customer", "Bearer customer-secret", True)
    ] * 2
    assert "already holds a run" in failure(command, capsys)


def test_the_judge_has_its_own_address_and_model_and_never_the_customers_key(command):
    result = command(*RETAIL, "--judge_url", "URL/judge", "--judge_model", "strict")
    assert (result["domains"]["retail"]["pass_rate"], result["settings"]["judge_model"]) == (0.5, "strict")
    assert {call[:3] for call in command.seen if call[3]} == {("judge", "strict", "Bearer none")}


def test_a_judge_without_a_verdict_passes_nothing(command, capsys):
    assert command(*RETAIL, "--judge_model", "mute")["domains"]["retail"]["pass_rate"] == 2 / 3
    assert "task 2: the judge mute gave no verdict" in capsys.readouterr().out


def test_failed_conversations_are_left_out_until_a_resume_plays_them(command, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("FAILING", "retail/1/0 retail/1/1 retail/3/0")
    flags = ["--domains", "[retail,airline]", "--trials", 2]
    result = command(*flags)
    assert result["domains"]["retail"]["pass_rate"] == 2 / 3  # over tasks: 4 of 5 conversations passed
    assert result["domains"]["airline"]["conversations"] == 8
    assert [each["task"] for each in result["ungraded"]["retail"]["model"]] == ["1", "1", "3"]
    assert "3 of the model's conversations got no grade" in (printed := capsys.readouterr().out)
    assert "rate limit for [key]" in printed

    monkeypatch.delenv("FAILING")
    assert "seed was 300 and is now 1" in failure(command, capsys, *flags, "--resume", "--seed", 1)
    command.seen.clear()
    tau2.main(["--output", str(tmp_path / "run"), "--resume"])
    result = json.loads((tmp_path / "run/tau2.json").read_text())
    retail = result["domains"]["retail"]
    assert (retail["pass_rate"], retail["conversations"], retail["overflows"]) == (0.75, 8, 2)
    assert not result["ungraded"] and len(command.seen) == 1 + 3  # the greeting, and those three


def test_a_run_that_crashed_in_its_first_domain_goes_on(command, monkeypatch, capsys):
    monkeypatch.setenv("CRASHING", "retail/model")
    assert "did not finish retail (exit status 3)" in failure(command, capsys, *RETAIL)
    monkeypatch.delenv("CRASHING")
    assert command(*RETAIL, "--resume")["domains"]["retail"]["overflows"] == 1
    assert len(command.prompts) == 1


def test_a_domain_that_cannot_fit_is_refused_before_weights_load(command, monkeypatch, capsys):
    monkeypatch.delattr(Subject, "load")
    message = failure(command, capsys, "--max_context", 300, "--domains", "[retail,telecom]")
    assert "telecom's first turn takes 181 tokens and a reply 128, but max_context is 300" in message
    assert len(command.seen) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--harness", "false"], "did not finish retail (exit status 1)"),
        (["--harness", "no-such-program"], "is no program"),
        (["--user_url", "null"], "set user_url"),
        (["--user_url", "URL/refusing"], "not Bearer [key]"),
        (["--user_url", "URL/toolless"], "with tools, which Telecom's customer calls"),
        (["--user_url", "URL/v1?key=customer-secret"], "no password or query"),
        (["--user_url", "http://127.0.0.1:port/v1"], "user_url cannot be used"),
        (["--judge_model", "absent"], "does not answer as absent, the judge"),
        (["--judge_url", "URL/judge"], "judge_url needs judge_model"),
        (["--domains", "[]"], "domains must name"),
        (["--trials", "0"], "trials is 0"),
    ],
)
def test_failures_are_named(command, capsys, flags, message):
    assert message in failure(command, capsys, *flags)


def test_the_customer_is_greeted_with_its_own_key_alone(command, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer another-secret")
    failure(command, capsys, "--model.path", "null")
    assert [call[2] for call in command.seen] == ["Bearer customer-secret"]


@pytest.mark.skipif(not VENV, reason="set CANVASANNEAL_TAU2_VENV to an environment with tau2-bench 1.0")
def test_sierras_harness_runs_a_call_asks_the_judge_and_resumes(command, model, monkeypatch, tmp_path):
    call = '<tool_call>{"name": "calculate", "arguments": {"expression": "6 * 7"}}</tool_call>'
    overflowing = call.replace("calculate", "list_all_product_types").replace('"expression": "6 * 7"', "")
    command.agent_says[:] = [call, "It is 42.", "", *[overflowing] * 2, *["Fine."] * 20]
    monkeypatch.setitem(JUDGEMENTS, "strict", "No idea.")
    flags = ["--harness", Path(VENV, "bin/tau2"), *RETAIL, "--limit", 3, "--concurrency", 1]
    flags += ["--judge_model", "strict", "--max_context", 22_000]
    result = command(*flags)
    assert [each["task"] for each in result["ungraded"]["retail"]["model"]] == ["2"]
    monkeypatch.setitem(JUDGEMENTS, "strict", verdict(False))
    result = command(*flags, "--resume")
    retail = result["domains"]["retail"]
    assert (retail["conversations"], retail["empty_replies"], retail["overflows"]) == (3, 1, 1)
    assert not result["ungraded"]

    played = json.loads((tmp_path / "run/retail/model/results.json").read_text())["simulations"]
    assert [each["termination_reason"] for each in played] == ["user_stop", "too_many_errors", "user_stop"]
    assert [check["met"] for check in played[2]["reward_info"]["nl_assertions"]] == [False]
    said = [message["content"] for message in played[0]["messages"] if message["role"] != "user"]
    assert said[1:] == [None, "42.0", "It is 42.", "..."]
    result_tokens = model.tokenizer.encode("<tool_response>\n42.0\n</tool_response>").tolist()
    assert command.prompts[1][-len(result_tokens) - 1 : -1].tolist() == result_tokens
    assert {call[2] for call in command.seen} == {"Bearer customer-secret"}
    assert not any("customer-secret" in path.read_text() for path in (tmp_path / "run").rglob("*.*"))
