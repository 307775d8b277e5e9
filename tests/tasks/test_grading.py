import os
import subprocess
import sys
import time

import psutil
import pytest

from canvasanneal.errors import RunError
from canvasanneal.tasks import Example, Task, get_task
from canvasanneal.tasks.rewards.grading import Grade, Grader
from canvasanneal.tasks.rewards.worker import Worker

EXAMPLE = Example("?", "4")


def unruly_task():
    class Unruly(Task):  # local, like a class in a script or notebook
        time_limit = 1.0

        def reward(self, text, example):
            faults = {
                "raise": lambda: 1 / 0,
                "exit": lambda: sys.exit(3),
                "crash": lambda: os._exit(9),
                "spin": lambda: sum(range(10**15)),  # in C, deaf to signals
                "none": lambda: None,
                "empty": dict,
                "none part": lambda: {"a": None},
                "nan": lambda: {"a": float("nan")},
            }
            if text in faults:
                return faults[text]()
            while example.extra and not os.access(example.extra, os.F_OK):
                time.sleep(0.01)
            return {"length": len(text), "base": 0.5}

        def is_correct(self, text, example):
            return text == example.answer

    return Unruly()


def test_a_faulty_reward_costs_only_its_own_completion():
    errors = {
        "raise": "ZeroDivisionError",
        "spin": "no result within 1 s",
        "exit": "SystemExit",
        "crash": "status 9",
        "none": "returned None",
        "empty": "returned {}",
        "none part": "{'a': None}",
        "nan": "nan",
        "x" * 1_000_001: "1,000,000 characters",
    }
    texts = [text for fault in errors for text in ("4", fault)] + ["wrong"]
    with Grader(unruly_task()) as grader:
        first, second = grader.submit(texts, [EXAMPLE] * len(texts)), grader.submit(["4"], [EXAMPLE])
        assert grader.submit([], []).result() == []
    scores = first.result()
    assert (
        scores[:-1:2]
        == second.result() * len(errors)
        == [Grade({"length": 1, "base": 0.5}, True)] * len(errors)
    )
    assert (scores[-1].total, scores[-1].correct) == (5.5, False)
    for score, message in zip(scores[1::2], errors.values(), strict=True):
        assert message in score.error and not score.parts and not score.correct


def test_submit_does_not_wait(tmp_path):
    task = unruly_task()
    task.time_limit = 60
    with Grader(task) as grader:
        future = grader.submit(["4"], [Example("?", "4", extra=str(tmp_path / "go"))])
        assert not future.done()
        (tmp_path / "go").touch()
        assert future.result()[0].correct


def test_an_error_in_the_run_ends_a_stuck_scorer_and_leaves_no_process():
    task, before = unruly_task(), set(psutil.Process().children())
    task.time_limit = 10_000
    with pytest.raises(KeyError), Grader(task) as grader:
        grader.submit(["4"], [EXAMPLE]).result()
        grader.submit(["spin"], [EXAMPLE])
        time.sleep(0.1)
        raise KeyError
    assert set(psutil.Process().children()) <= before


def test_the_limit_is_for_one_call_not_the_batch():
    assert Worker(time.sleep, time_limit=1.0).map([(0.1,)] * 15) == [None] * 15


def test_a_process_that_cannot_start_is_an_error_not_a_zero():
    with pytest.raises(RunError, match="cannot start the scoring process: ModuleNotFoundError"):
        Worker(abs, 1.0, prepare=lambda: __import__("no_such_module")).map([(1,)])


def test_math_is_graded_after_a_tower():
    with Grader(get_task("math")) as grader:
        scores = grader.submit([r"\boxed{7^{7^{7^{7}}}}", r"\boxed{2^2}"], [EXAMPLE] * 2).result()
    assert [(score.correct, score.error) for score in scores] == [(False, None), (True, None)]


def test_a_killed_job_leaves_no_process_and_loads_no_torch():
    script = (
        "import os, sys; from canvasanneal.tasks import get_task;"
        "from canvasanneal.tasks.rewards import grading, worker;"
        "[get_task(name) for name in ('gsm8k', 'math', 'countdown', 'sudoku')];"
        "w = worker.Worker(os.getpid, 60); print(w.map([()]), 'torch' in sys.modules, flush=True);"
        "os.kill(os.getpid(), 9)"
    )
    # The child shares the pipe, so the output ends only once it has gone too.
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (job.returncode, job.stdout.split()[1], job.stderr) == (-9, "False", "")
