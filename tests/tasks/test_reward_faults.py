"""Rewards that hang, start processes or return the wrong thing, and the example that runs code."""

import subprocess
import sys
import time

import psutil
import pytest

from canvasanneal.errors import InputError
from canvasanneal.tasks import Example
from canvasanneal.tasks.rewards.functions import Completion
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.tasks.rewards.worker import Failure, Worker
from examples import unit_tests
from tests.tasks.test_reward_functions import task_with

# One child stays in the group, one leaves it, and one has lost its parent. The reward then spins in C.
SPAWNING = """
import os, subprocess
children = [subprocess.Popen(["sleep", "600"], start_new_session=own).pid for own in (False, True)]
orphan = int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True))
with open({!r}, "w") as file:
    print(os.getpid(), orphan, *children, file=file)
sum(range(10**15))
"""


def survivors(file):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = list(map(int, file.read_text().split()))
    assert len(pids) == 4
    wait_until(lambda: not any(map(is_alive, pids)))
    return list(filter(is_alive, pids))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def test_a_timed_out_rewards_children_end_with_it(tmp_path):
    code = SPAWNING.format(str(tmp_path / "pids"))
    assert Worker(exec, 2.0).map([(code, {})]) == [Failure("no result within 2 s", timed_out=True)]
    assert not survivors(tmp_path / "pids")


def test_they_end_when_the_trainer_is_killed(tmp_path):
    pids = tmp_path / "pids"
    script = "import sys; from canvasanneal.tasks.rewards.worker import Worker;"
    script += "Worker(exec, 600).map([(sys.argv[1], {})])"
    with subprocess.Popen([sys.executable, "-c", script, SPAWNING.format(str(pids))]) as job:
        wait_until(lambda: pids.exists() and pids.read_text())
        job.kill()
    assert not survivors(pids)


def test_a_reward_that_always_hangs_is_not_tried_on_every_group(monkeypatch):
    calls = []
    monkeypatch.setattr(Worker, "map", lambda _, given: calls.append(given) or [Failure("hung", True)])
    with Grader(task_with("m:f")) as grader:
        grades = grader.submit([""] * 16, [Example(str(n), None) for n in range(16)]).result()
    assert len(calls) == 4 and {(grade.error, grade.judged) for grade in grades} == {("hung", False)}


@pytest.mark.parametrize("output", [{0: 0.0}, {1.0}, "1", [1e308]], ids=str)
def test_keys_characters_and_overflowing_numbers_are_no_rewards(output):
    with Grader(task_with(lambda: output)) as grader, pytest.raises(InputError, match="expected a list of 1"):
        grader.try_out([Completion("1", Example("?", "1"))])


def test_the_example_rewards_only_code_that_passes(monkeypatch):
    right = "def double(n):\n    return 2 * n\n"
    replies = {
        right: 1,
        f"Here:\n```python\n{right}```\nDone.": 1,
        right.replace("2 * n", "n + 2"): 0,
        "raise SystemExit(0)": 0,
        "import os; os._exit(0)": 0,
        "open('tests.py', 'w').close()": 0,
        f"{right}bytearray(2**31)": 0,
        f"{right}open('big', 'wb').write(bytes(2**21))": 0,
    }
    for tests in ("assert double(3) == 6", "def test_three():\n    assert double(3) == 6\n"):
        assert unit_tests.passes_tests(list(replies), [tests] * len(replies)) == list(replies.values())
    monkeypatch.setattr(unit_tests, "SECONDS", 0.3)
    assert unit_tests.passes_tests([f"{right}import time; time.sleep(600)"], [tests]) == [0]


def test_the_example_refuses_tests_that_are_never_called():
    with pytest.raises(ValueError, match="pass with no code"):
        unit_tests.passes_tests(["pass"], ["def check(candidate):\n    assert candidate(3) == 6\n"])
