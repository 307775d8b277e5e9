"""Child processes that start at once, as forks of a server that has done the slow imports.

A test of a program's own start, such as of what it imports, uses `subprocess` instead.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
WARM = multiprocessing.get_context("forkserver")
WARM.set_forkserver_preload(
    [
        "canvasanneal.training.runs",
        "canvasanneal.evaluation.job",
        "canvasanneal.cli",
        "pytest",
        "scipy.stats",
        "torch._inductor.compile_fx",  # DeepSpeed's first engine imports it
        "transformers.modeling_utils",
        "transformers.models.auto.tokenization_auto",
    ]
)
_LOOPBACK = ["--local-addr", "127.0.0.1", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]


@contextmanager
def started(module, *flags, cwd=ROOT, logs=None):
    """`python -m module`, as a `multiprocessing.Process` that is killed on leaving.

    It prints to the files stdout and stderr in the folder `logs`, or nowhere.
    """
    process = WARM.Process(target=_run_module, args=(module, [*map(str, flags)], dict(os.environ), cwd, logs))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run_module(module, *flags, cwd=ROOT):
    """`python -m module` to its end, as a `subprocess.CompletedProcess` with its output."""
    with tempfile.TemporaryDirectory() as logs:
        with started(module, *flags, cwd=cwd, logs=logs) as process:
            process.join(600)
        printed = (Path(logs, name).read_text() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(module, process.exitcode, *printed)


def torchrun(ranks, module, *flags, cwd=ROOT, fresh=False):
    """The finished job of that many ranks, as `run_module` gives it. `fresh` ranks start as a user's do."""
    launcher = ["torch.distributed.run", "--nproc-per-node", ranks, *_LOOPBACK]
    if not fresh:
        return run_module(
            *launcher, "--start-method", "fork", "--run-path", find_spec(module).origin, *flags, cwd=cwd
        )
    command = map(str, [sys.executable, "-m", *launcher, "-m", module, *flags])
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([*command], cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


def _run_module(module, flags, environment, cwd, logs):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        with Path(Path(logs, name) if logs else os.devnull).open("w") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv[1:] = flags
    runpy.run_module(module, run_name="__main__", alter_sys=True)
