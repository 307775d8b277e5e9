import asyncio
import json
import logging
import signal
import subprocess
import sys
import threading

import pytest

from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.loading import load_examples
from canvasanneal.teacher.store import open_store
from canvasanneal.traces import main
from tests.teacher.mock_endpoint import MockEndpoint, completion

KEY = "made-up-key-for-tests"
PROBLEMS = [f"Twice {n}?" for n in range(20)]


@pytest.fixture
def server():
    with MockEndpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "traces.jsonl"


@pytest.fixture
def local(tmp_path, output):
    rows = [{"question": text, "answer": f"Double it.\n#### {100 + n}"} for n, text in enumerate(PROBLEMS)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows + rows[-1:]))
    return ["--task.train_data", str(tmp_path / "data.jsonl"), "--output", str(output)]


@pytest.fixture
def remote(local, server, monkeypatch):
    monkeypatch.setenv("TEACHER_API_KEY", KEY)
    return [*local, "--teacher.url", server.url, "--teacher.model", "mock"]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def failure(argv, capsys):
    with pytest.raises(SystemExit) as caught:
        main(argv)
    message = capsys.readouterr().err
    assert caught.value.code in (1, 2) and message.count("\n") == 1 and KEY not in message
    return message


def test_passing_faults_are_retried(server, remote, local, output, capsys):
    faults = [
        [429, 429],
        [500, 503],
        ["stall"],
        ["drop"],
        [completion("<reasoning>So", "length")],
        [completion(None)],
    ]
    server.script = dict(zip(PROBLEMS, faults, strict=False))
    main([*remote, "--teacher.timeout", "4", "--teacher.request", '{"temperature": 0.5}'])
    assert [server.asked[problem] for problem in PROBLEMS] == [3, 3, 2, 2, 2, 2] + [1] * 14
    assert server.keys == {f"Bearer {KEY}"} and server.requests[0]["temperature"] == 0.5
    summary = capsys.readouterr().out
    assert "20 of 20 examples (20 new)" in summary and "220 prompt and 110 completion" in summary
    for example in load_examples(TaskConfig(train_data=local[1], traces=str(output)), "train"):
        assert example.trace == f"<reasoning>\nThink: {example.prompt}\n</reasoning>"


def test_lasting_faults_are_listed_without_the_key_and_tried_again(server, remote, output, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    faults = [
        ("refused", [completion(None, refusal=f"No, {KEY}")] * 3),
        ("cut off", [completion("So", "length")] * 3),
        ("empty", [{"choices": []}] * 3),
        ("leaks the answer", [completion("It is 103.")] * 3),
        ("rejected", [400]),
        ("no reply", [500] * 6),
        ("no reply", [b"<html>"]),
        ("no reply", [{"error": "busy"}]),
    ]
    server.script = {problem: script for problem, (_, script) in zip(PROBLEMS, faults, strict=False)}
    main([*remote, "--teacher.reject_leaks"])
    listed = sorted(records(output.with_suffix(".failed.jsonl")), key=lambda entry: entry["source"])
    assert [entry["problem"] for entry in listed] == [problem for problem, _ in faults]
    written = "".join(path.read_text() for path in output.parent.iterdir())
    printed = "".join(capsys.readouterr())
    assert "3 no reply" in printed and "Bearer [key]" in written
    assert KEY not in written + printed + caplog.text
    server.asked.clear()
    main(remote)
    assert server.asked == dict.fromkeys(PROBLEMS[:8], 1)
    assert len(records(output)) == 20 and list(output.parent.iterdir()) == [output]


def test_a_killed_job_pays_for_nothing_twice(server, remote, output):
    server.script = {problem: ["stall"] for problem in PROBLEMS[9:12]}
    with subprocess.Popen(
        [sys.executable, "-m", "canvasanneal.traces", *remote, "--teacher.concurrency", "3"]
    ) as job:
        try:
            assert all(server.stalled.acquire(timeout=120) for _ in range(3))
            assert not server.stalled.acquire(timeout=0.2)
        finally:
            job.kill()
    assert len(records(output)) == 9 and len(server.asked) == 12  # three requests open, and no fourth
    with output.open("ab") as file:
        file.write(b'{"version": 1, "task": "gs')
    main(remote)
    assert [server.asked[problem] for problem in PROBLEMS] == [1] * 9 + [2] * 3 + [1] * 8
    assert len({record["key"] for record in records(output)}) == len(records(output)) == 20


@pytest.mark.parametrize(
    ("step", "message", "asked"),
    [
        (401, "check the key in $TEACHER_API_KEY", 1),
        (402, "check the credit", 1),
        (404, "check teacher.url and teacher.model", 1),
        (500, "16 examples in a row", 16),
        (completion("So", "length"), "raise teacher.max_tokens", 16),
    ],
)
def test_a_teacher_that_cannot_work_stops_the_job(server, remote, capsys, step, message, asked):
    server.script = {problem: [step] * 3 for problem in PROBLEMS}
    assert message in failure([*remote, "--teacher.concurrency", "1", "--teacher.retries", "0"], capsys)
    assert len(server.asked) == asked


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_a_thought_beside_no_content_is_the_trace(server, remote, output, field):
    server.script = {PROBLEMS[0]: [completion(None, **{field: f"Double it, {KEY}."})]}
    main([*remote, "--task.name", "custom", "--task.trace_tag", "think", "--task.train_limit", "1"])
    assert [record["trace"] for record in records(output)] == ["<think>\nDouble it, [key].\n</think>"]
    assert server.asked.total() == 1


def test_a_reply_that_broke_off_is_bought_again(server, remote, output):
    broken = "<reasoning>First, 48 / 2 = 2"
    failed = completion(broken) | {"error": {"code": 502, "message": "The provider failed."}}
    server.script = {PROBLEMS[0]: [completion(broken, "abort"), failed]}
    main([*remote, "--task.train_limit", "1"])
    assert [record["trace"] for record in records(output)] == ["<reasoning>\nThink: Twice 0?\n</reasoning>"]


def test_a_quota_that_outlasts_the_clients_retries_is_waited_out(server, remote, output, monkeypatch):
    monkeypatch.setattr("canvasanneal.teacher.endpoint._QUOTA_PAUSE", 0.001)
    quota = 429, [{"error": {"code": 429, "status": "RESOURCE_EXHAUSTED"}}]
    server.refuse = lambda: 2 < len(server.requests) < 60 and quota
    main([*remote, "--teacher.retries", "1"])
    assert len(records(output)) == 20


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (429, "rate_limit_exceeded", "16 examples in a row"),
        (429, "insufficient_quota", "check the credit"),
        (403, "forbidden", "check the key"),
    ],
)
def test_a_refusal_that_never_lifts_stops_the_job(server, remote, output, capsys, status, code, message):
    server.refuse = lambda: len(server.requests) > 1 and (status, {"error": {"code": code}})
    flags = ["--teacher.retries", "0", "--teacher.concurrency", "1", "--teacher.quota_wait", "0.05"]
    assert message in failure(remote + flags, capsys)
    assert len(records(output)) == 1


def test_flagged_prompts_stop_neither_a_job_nor_its_rerun(server, remote, output):
    server.script = {problem: [403, 403] for problem in PROBLEMS[1:18]}
    for _ in range(2):
        main([*remote, "--teacher.concurrency", "1"])
        assert len(records(output)) == 3
        assert [entry["problem"] for entry in records(output.with_suffix(".failed.jsonl"))] == [
            "rejected"
        ] * 17


def test_thinking_that_only_the_total_counts_is_spent_too(server, remote, capsys):
    usage = {"prompt_tokens": 100, "completion_tokens": 250, "total_tokens": 3350}
    server.script = {problem: [completion("So.") | {"usage": usage}] for problem in PROBLEMS}
    main([*remote, "--task.train_limit", "4"])
    assert "400 prompt and 13,000 completion" in capsys.readouterr().out


def test_another_services_key_is_never_sent(server, remote, monkeypatch):
    monkeypatch.delenv("TEACHER_API_KEY")
    for variable in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{variable}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}")
    account = {"openai-organization", "openai-project"}
    main([*remote, "--task.train_limit", "1"])
    assert server.keys == {"Bearer none"} and not account & server.headers
    main([*remote, "--task.train_limit", "2", "--teacher.key_variable", "OPENAI_API_KEY"])
    assert f"Bearer {KEY}" in server.keys and account <= server.headers


def test_a_notebooks_event_loop_is_no_obstacle(remote, output):
    async def cell():
        main([*remote, "--task.train_limit", "2"])

    asyncio.run(cell())
    assert len(records(output)) == 2


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_does_not_wait_for_open_requests(server, remote, output):
    def interrupt():
        server.stalled.acquire()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    server.script = {PROBLEMS[2]: ["stall"]}
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(SystemExit, match="130"):
        main([*remote, "--teacher.concurrency", "1", "--teacher.timeout", "30"])
    assert len(records(output)) == 2 and server.asked.total() == 3


def test_a_limit_under_its_newer_name_replaces_max_tokens(server, remote):
    main([*remote, "--task.train_limit", "1"])
    main([*remote, "--task.train_limit", "2", "--teacher.request", '{"max_completion_tokens": 9}'])
    limits = [
        {name: value for name, value in request.items() if "tokens" in name} for request in server.requests
    ]
    assert limits == [{"max_tokens": 4096}, {"max_completion_tokens": 9}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--teacher.url"),
        (["--teacher.source", "solver"], "no solver"),
        (["--teacher.source", "data", "--teacher.model", "m"], "do not apply"),
        (["--teacher.url", f"http://me:{KEY}@127.0.0.1/v1"], "no password"),
        (["--teacher.key_variable", KEY], "not the key"),
        (["--teacher.concurrency", "0"], "teacher.concurrency is 0"),
    ],
)
def test_bad_settings_write_nothing(local, output, capsys, flags, message):
    assert message in failure(local + flags, capsys)
    assert not output.exists()


@pytest.mark.parametrize("content", ['{"question": "?"}\n', "notes without a line end"])
def test_another_file_is_left_untouched(local, output, capsys, content):
    output.parent.mkdir()
    output.write_text(content)
    assert "traces.jsonl:1" in failure([*local, "--teacher.source", "data"], capsys)
    assert output.read_text() == content


def test_traces_saved_again_as_an_array_are_not_added_to(local, output, capsys):
    output.parent.mkdir()
    output.write_text(content := json.dumps([{"version": 1, "task": "gsm8k", "key": "a", "trace": "b"}]))
    assert "is a JSON array" in failure([*local, "--teacher.source", "data"], capsys)
    assert output.read_text() == content


def test_two_jobs_cannot_write_one_file(local, output, capsys):
    with open_store(output, "gsm8k"):
        assert "another job" in failure([*local, "--teacher.source", "data"], capsys)


def test_a_whole_last_record_without_a_line_end_is_kept(local, output):
    main([*local, "--teacher.source", "data", "--task.train_limit", "2"])
    output.write_text(output.read_text().rstrip().replace("Double", "Edited"))
    main([*local, "--teacher.source", "data"])
    assert ["Edited" in record["trace"] for record in records(output)] == [True] * 2 + [False] * 18


def test_the_solver_as_teacher(output):
    main(
        [
            "--task.name",
            "sudoku",
            "--task.train_limit",
            "5",
            "--teacher.source",
            "solver",
            "--output",
            str(output),
        ]
    )
    assert [record["trace"].count("Row") for record in records(output)] == [7] * 5


def test_the_summary_counts_the_students_tokens(server, remote, tmp_path, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "end": 1, "mask": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    student = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", mask_token="mask")
    student.save_pretrained(tmp_path / "student")
    (tmp_path / "student/config.json").write_text('{"model_type": "bert"}')
    server.script = {PROBLEMS[0]: [completion("a " * 8)], PROBLEMS[1]: [completion("101")]}
    main([*remote, "--student", str(tmp_path / "student"), "--length", "10"])
    summary = capsys.readouterr().out
    assert "Student tokens   shortest 3, median 5, 95th percentile 10, longest 10" in summary
    assert "Fill the canvas  5.0%" in summary and "Leak the answer  5.0%" in summary
