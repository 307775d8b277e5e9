"""The quick start's rounds on one thread and on all, alone and beside busy processes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import canvasanneal as ca

# isort: split
import torch

SPINS = {"OpenMP's default": "300000", "ours": None}


def seconds_a_round(folder, rounds):
    """By case, all in one run. The first round of each case is left out."""
    cores, ends, busy = torch.get_num_threads(), [], []
    cases = [(threads, others) for others in (0, cores) for threads in (1, cores)]

    def next_case(step, metrics, model):
        ends.append(time.perf_counter())
        threads, others = cases[min(step // (rounds + 1), len(cases) - 1)]
        torch.set_num_threads(threads)
        while len(busy) < others:
            busy.append(subprocess.Popen([sys.executable, "-c", "while True: pass"]))

    settings = {"steps": len(cases) * (rounds + 1), "warmup": {"steps": 20}, "model": {"device": "cpu"}}
    try:
        ca.run("train", "quickstart", output=folder, evaluate=False, callbacks=next_case, **settings)
    finally:
        for process in busy:
            process.kill()
    return {
        f"{threads} threads, {others} busy": (ends[first + rounds] - ends[first]) / rounds
        for (threads, others), first in zip(cases, range(0, len(ends), rounds + 1), strict=True)
    }


@pytest.mark.parametrize("spin", SPINS)
def test_threads(spin, tmp_path, effort, report):
    """In a process of its own, since OpenMP reads its settings once."""
    environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    environment |= {"GOMP_SPINCOUNT": SPINS[spin]} if SPINS[spin] else {}
    rounds = {"full": 15, "quick": 6, "smoke": 1}[effort]
    command = [sys.executable, "-m", "benches.test_threads", tmp_path, str(rounds)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment, text=True)
    times = {case: f"{1e3 * seconds:.0f}" for case, seconds in json.loads(output.splitlines()[-1]).items()}
    report("ms for a round of the quick start", {"idle threads' spin": spin, **times})


if __name__ == "__main__":
    print(json.dumps(seconds_a_round(sys.argv[1], int(sys.argv[2]))))
