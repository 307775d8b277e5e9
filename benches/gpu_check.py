"""Tests and times everything that needs a GPU, the most telling first, and keeps report.md up to date.

The status is 0 only if every stage ran and passed. It runs from a plain checkout, with no network.
"""

import argparse
import json
import math
import os
import re
import signal
import sys
import time
from collections import defaultdict
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benches.tables import table
from canvasanneal import __version__, ops
from canvasanneal.errors import InputError
from canvasanneal.models.gpus import check_gpu, has_gpu
from canvasanneal.ops.backends import backend_for
from canvasanneal.storage import write_text

ROOT = Path(__file__).parents[1]
STAGE_MINUTES = 20  # ends a stage that hangs; no stage takes time from another
_PLACED = {"rollout", "training", "curriculum", "agreement"}
_ONLY_IN_FULL = {"approximations", "quantization", "serving"}  # their small models tell little of a GPU
_NOT_OF_A_GPU = {"data_scaling", "threads"}
_NEEDS_A_PEER = {"trl"}


class Result(NamedTuple):
    outcome: str
    """One of "passed", "FAILED", "out of time", "running" and "not run"."""
    summary: str = ""
    seconds: int = 0


def stages_for(device, effort):
    """Each stage's arguments to pytest, by its name."""
    on_gpu = device.type == "cuda"
    tests = "(triton or test_step_kernels) and not real_graphs" if on_gpu else "test_step_ops and native"
    if effort != "full":  # each dtype compiles its own kernels, which is most of these tests' time
        tests = f"({tests}) and not (float32 or float16 and not bfloat16)"
    stages = {
        "graphs": ["tests/sampling", "-k", "real_graphs", *_workers(device)],
        "rollout": ["benches/test_rollout.py", "-k", "headline"],
        "training": ["benches/test_training.py"],
        "curriculum": ["benches/test_curriculum.py"],
        "kernels": ["benches/test_agreement.py"],
        "tests": [
            "tests/kernels",
            "tests/ops",
            "tests/sampling/test_runner.py",
            "-k",
            tests,
            *_workers(device),
        ],
        "bench_rollout": ["benches/test_rollout.py", "-k", "not headline"],
    }
    left_out = _PLACED | _NOT_OF_A_GPU | _NEEDS_A_PEER | (_ONLY_IN_FULL if effort != "full" else set())
    for path in sorted((ROOT / "benches").glob("test_*.py")):
        if (name := path.stem.removeprefix("test_")) not in left_out:
            stages[f"bench_{name}"] = [str(path)]
    return {name: stage for name, stage in stages.items() if on_gpu or name not in ("graphs", "bench_tiles")}


def _workers(device):
    """Triton compiles on one core, and that is most of the tests' time. A test may take 10 GiB."""
    if device.type != "cuda" or not find_spec("xdist"):
        return []
    room = torch.cuda.get_device_properties(device).total_memory // (10 * 2**30)
    return ["--numprocesses", str(min(room, 8, len(os.sched_getaffinity(0))))]


def run_pytest(arguments, effort, log, seconds=math.inf, meanwhile=lambda: None):
    """In a process of its own, since a faulty kernel ruins its process's use of the GPU."""
    command = [sys.executable, "-m", "pytest", "-q", "-rsfE", "--color=no", "-p", "no:cacheprovider"]
    environment = os.environ | {
        "CANVASANNEAL_BENCH": effort,
        "CANVASANNEAL_BENCH_ROWS": str(log.with_suffix(".jsonl").resolve()),
        "PYTHONUTF8": "1",
    }
    start, late = time.monotonic(), False
    with log.open("w") as file:
        process = psutil.Popen([*command, *arguments], cwd=ROOT, env=environment, stdout=file, stderr=file)
    try:
        while process.poll() is None and not late:
            with suppress(psutil.TimeoutExpired):
                process.wait(min(seconds, 5))
            meanwhile()
            late = time.monotonic() > start + seconds and process.poll() is None
    finally:
        _end(process)
    text = log.read_text(encoding="utf-8", errors="replace")
    counts = "".join(re.findall(r"^\d+ \w+.*(?= in [\d.]+s)", text, re.MULTILINE)[-1:])
    if late:
        outcome = "out of time"
    elif process.returncode not in (0, 5):  # with 5, pytest found no test to run
        outcome = "FAILED"
    else:
        outcome = "passed" if "passed" in counts else "not run"
    notes = [counts, f"see {log.name}" * (outcome != "passed")]
    return Result(outcome, "; ".join(filter(None, notes)), round(time.monotonic() - start))


def _end(process):
    """With whatever it started, which would otherwise keep the GPU's memory."""
    if process.poll() is None:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def tables_of(log):
    """The rows that a stage has measured so far."""
    rows, path = defaultdict(list), log.with_suffix(".jsonl")
    *lines, _unfinished = (path.read_text(encoding="utf-8") if path.exists() else "").split("\n")
    for title, row in map(json.loads, lines):
        rows[title].append(row)
    return [f"## {title}\n\n{table(each)}" for title, each in rows.items()]


def heading(device, effort):
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    packages = (
        f"canvasanneal {__version__}, torch {torch.__version__}, transformers {version('transformers')}"
    )
    if device.type == "cuda":
        packages += f", triton {version('triton')}, CUDA {torch.version.cuda}"
    kernels = f"back end {backend_for(device)}, attention {ops.attention_backend(device, torch.bfloat16)}"
    return f"# CanvasAnneal on {name}\n\n{packages}; {kernels}; {effort} mode."


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="folder for report.md and each stage's log")
    add("--only", default="", help="run the stages whose name holds this text")
    add(
        "--minutes",
        type=float,
        default=math.inf,
        help="stop after so long, and count what is left as not run",
    )
    add("--cpu", action="store_true", help="check the CPU kernels instead")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode(
        "--full",
        dest="effort",
        action="store_const",
        const="full",
        help="every dtype and case; no time limit",
    )
    mode("--smoke", dest="effort", action="store_const", const="smoke", help="tiny sizes")
    return parser


def _find_device(on_cpu):
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for the stages too
        return torch.device("cpu")
    if not has_gpu():
        raise InputError("no GPU was found, so nothing was checked. Add --cpu to check the CPU kernels")
    check_gpu(torch.device("cuda"))
    return torch.device("cuda")


def main(argv=None):
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        device, effort = _find_device(args.cpu), args.effort or "quick"
    except InputError as error:
        print(f"error: {str(error).replace('--model.device cpu', '--cpu')}", file=sys.stderr)
        return 1
    stages = stages_for(device, effort)
    results = {name: Result("not run") for name in stages if args.only in name}
    if not results:
        parser.error(f"no stage is named like {args.only!r}: they are {', '.join(stages)}")
    args.output.mkdir(parents=True, exist_ok=True)
    logs, title = {name: args.output / f"{name}.log" for name in results}, heading(device, effort)
    for log in logs.values():
        log.with_suffix(".jsonl").unlink(missing_ok=True)

    def save():
        overview = table([{"Stage": name, **result._asdict()} for name, result in results.items()])
        measured = [text for log in logs.values() for text in tables_of(log)]
        write_text(
            args.output / "report.md", "\n\n".join([title, overview, *measured]) + "\n", "Run it again"
        )

    deadline = time.monotonic() + 60 * args.minutes
    for index, name in enumerate(results):
        if (left := deadline - time.monotonic()) <= 0:
            break
        print(f"[{index + 1}/{len(results)}] {name} ... ", end="", flush=True)
        results[name] = Result("running")
        save()
        seconds = left if effort == "full" else min(left, 60 * STAGE_MINUTES)
        results[name] = run_pytest(stages[name], effort, logs[name], seconds, save)
        print(f"{results[name].outcome}: {results[name].summary}")
    save()
    missing = [f"{name} ({result.outcome})" for name, result in results.items() if result.outcome != "passed"]
    print(f"Wrote {args.output / 'report.md'}." + f" Not passed: {', '.join(missing)}." * bool(missing))
    return int(bool(missing))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the stage in hand ends too
    sys.exit(main())
