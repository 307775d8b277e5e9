"""Timing and the tables printed at the end. CANVASANNEAL_BENCH=quick or smoke shortens every benchmark."""

import itertools
import json
import os
import platform
import statistics
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import canvasanneal  # noqa: F401  Before torch, so that threads wait as they do in a command.

# isort: split
import pytest
import torch

from benches.step_inputs import calls_at_once, repeated, seconds_of
from benches.tables import table
from canvasanneal import ops
from canvasanneal.models.gpus import has_gpu
from canvasanneal.ops.backends import backend_for
from canvasanneal.ops.native.library import isa

DEVICE = torch.device("cuda" if has_gpu() else "cpu")
_tables = defaultdict(list)


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture(scope="session")
def effort():
    """One of "full", "quick" (fewer cases and rounds) and "smoke" (tiny sizes, meaningless figures)."""
    value = os.environ.get("CANVASANNEAL_BENCH", "full")
    if value not in ("full", "quick", "smoke"):
        raise pytest.UsageError(f"CANVASANNEAL_BENCH is {value!r}: use full, quick or smoke")
    return value


@pytest.fixture(scope="session")
def report():
    """report(title, {column: text}) adds a row to the table of that title.

    It is also appended at once to the file that CANVASANNEAL_BENCH_ROWS names, where it outlasts a crash.
    """

    def add(title, row):
        _tables[title].append(row)
        if path := os.environ.get("CANVASANNEAL_BENCH_ROWS"):
            with Path(path).open("a", encoding="utf-8") as file:
                print(json.dumps([title, row], default=str), file=file)

    return add


@pytest.fixture(scope="session")
def product_rates(device, effort, report):
    """The best FLOP/s of each kind of square product, over the sizes at which it takes under a second."""
    sizes = [64] if effort == "smoke" else [4096, 8192] if device.type == "cuda" else [256, 768, 1536, 3072]
    rates = {}
    for maker, dtype in (("torch", torch.float32), ("torch", torch.bfloat16), ("ops.linear", torch.bfloat16)):
        product, best = ops.linear if maker == "ops.linear" else torch.nn.functional.linear, 0
        for size in sizes:
            if 0 < best < 2 * size**3:
                break
            run = partial(product, *torch.randn(2, size, size, device=device).to(dtype))
            times = [seconds_of(run, device), seconds_of(run, device)]
            while len(times) < 10 and sum(times) < 0.5:
                times.append(seconds_of(run, device))
            best = max(best, 2 * size**3 / min(times))
        rates[maker, dtype] = best
        report("Matrix rate", {"product": maker, "dtype": dtype, "GFLOP/s": f"{best / 1e9:,.0f}"})
    return rates


@pytest.fixture(scope="session")
def matrix_rate(product_rates):
    """The best bf16 FLOP/s, by torch or by this package."""
    return max(rate for (_, dtype), rate in product_rates.items() if dtype == torch.bfloat16)


@pytest.fixture(scope="session")
def baseline_dtype(product_rates):
    """The dtype in which torch multiplies faster here: fp32 on a CPU without bf16 instructions."""
    return max((torch.bfloat16, torch.float32), key=lambda dtype: product_rates["torch", dtype])


@pytest.fixture
def race(benchmark):
    """race({name: function}, rounds) gives each function's median seconds, after `warmup` rounds.

    They take turns, so that a change in the machine's load falls on all alike.
    """

    def run(contenders, rounds, warmup=1):
        seconds = defaultdict(list)

        def one_round():
            for name, function in contenders.items():
                start = _now()
                function()
                seconds[name].append(_now() - start)

        benchmark.pedantic(one_round, rounds=rounds, warmup_rounds=warmup)
        medians = {name: statistics.median(times[-rounds:]) for name, times in seconds.items()}
        benchmark.extra_info["median_seconds"] = medians
        return medians

    return run


@pytest.fixture(scope="session")
def peak_bytes():
    """peak_bytes(function) is the most tensor memory that the call holds, beyond what existed before it."""

    def measure(function):
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            function()
            return torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            function()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))

    return measure


@pytest.fixture
def compiled(effort):
    torch.compiler.reset()
    backend = "eager" if effort == "smoke" else "inductor"
    return partial(torch.compile, fullgraph=True, dynamic=False, backend=backend)


@pytest.fixture
def compare(race, report, peak_bytes, effort):
    """Adds an op to the table of ops. `least_bytes` is the memory traffic that it cannot avoid."""

    def run(case, fused, eager, optimised, least_bytes, cpu_rounds=9):
        contenders = {"fused": fused, "eager": eager, "compiled": optimised}
        rounds = {"full": 15 if DEVICE.type == "cuda" else cpu_rounds, "quick": 3, "smoke": 1}[effort]
        seconds = race({name: repeated(call, DEVICE) for name, call in contenders.items()}, rounds)
        once = {name: taken / calls_at_once(DEVICE) for name, taken in seconds.items()}
        row = {"Op": case, **{f"{name} ms": f"{taken * 1e3:.2f}" for name, taken in once.items()}}
        row |= {f"× {name}": f"{once[name] / once['fused']:.1f}" for name in ("eager", "compiled")}
        row["GB/s"] = f"{least_bytes / once['fused'] / 1e9:.1f}"
        row["peak MB, in that order"] = " / ".join(f"{peak_bytes(f) / 1e6:.0f}" for f in contenders.values())
        report("Ops against PyTorch, bf16", row)

    return run


def pytest_benchmark_group_stats():
    return []  # the plugin's own table would show whole rounds, every contender together


def pytest_terminal_summary(terminalreporter):
    for title, rows in _tables.items():
        terminalreporter.section(title)
        terminalreporter.write_line(f"{_machine()}\n\n{table(rows)}")


def _now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _machine():
    backend = backend_for(DEVICE)
    if DEVICE.type == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
        names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
        hardware = f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"
    return f"{hardware}; torch {torch.__version__}; back end {backend} {isa() if backend == 'native' else ''}"
