"""Code as a task: the reward runs a row's unit tests on the reply, in a child process with limits.

Name it as `--task.rewards examples/unit_tests.py:passes_tests`, for rows with `prompt` and `tests`.
The limits stop accidents. They are no sandbox: the code can read your files and reach the network.
"""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

SECONDS, MEMORY, FILE_SIZE = 5, 2**30, 2**20

# The mark is written last, since code that exits early with status 0 has passed nothing.
RUNNER = f"""
import pathlib, resource, sys
for limit, most in (("CPU", {SECONDS}), ("AS", {MEMORY}), ("FSIZE", {FILE_SIZE}), ("CORE", 0)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (most, most))
mark, names = pathlib.Path(input()), dict(__name__="solution")
for source in [pathlib.Path(name).read_bytes() for name in ("solution.py", "tests.py")]:
    exec(source, names)
mark.touch()
"""


def passes_tests(completions: list[str], tests: list[str], **kwargs: object) -> list[float]:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        if any(pool.map(_tests_nothing, set(tests))):
            raise ValueError("a row's tests pass with no code at all: end them with the call that runs them")
        return list(pool.map(_run, map(_code_in, completions), tests))


@cache
def _tests_nothing(tests: str) -> bool:
    """As HumanEval's `check` and a unittest class do, which are defined and never called."""
    return bool(_run("", tests))


def _code_in(reply: str) -> str:
    blocks = re.findall(r"```(?:python)?\n(.*?)```", reply, re.DOTALL)
    return blocks[-1] if blocks else reply


def _run(code: str, tests: str) -> float:
    """`tests` holds assert statements, or functions named test_... that take no arguments."""
    calls = "".join(f"\n{name}()" for name in re.findall(r"^def (test\w*)\(", tests, re.MULTILINE))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "solution.py").write_text(code, encoding="utf-8")
        Path(folder, "tests.py").write_text(tests + calls, encoding="utf-8")
        mark, unseen = Path(folder, secrets.token_hex()), subprocess.DEVNULL
        with subprocess.Popen(
            [sys.executable, "-I", "-c", RUNNER],
            stdin=subprocess.PIPE,
            stdout=unseen,
            stderr=unseen,
            cwd=folder,
            env={},  # no keys
            process_group=0,
        ) as child:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(f"{mark}\n".encode(), timeout=SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # and whatever it started
        return float(mark.exists())
