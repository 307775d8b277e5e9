"""Timing and the tables printed at the end. CANVASANNEAL_BENCH=quick or smoke shortens every benchmark."""

import itertools
import os
import platform
import statistics
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benches.step_inputs import calls_at_once, repeated, seconds_of
from canvasanneal import ops
from canvasanneal.ops.backends import backend_for
from canvasanneal.ops.native.library import isa

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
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
    """report(title, {column: text}) adds a row to the table of that title."""
    return lambda title, row: _tables[title].append(row)


@pytest.fixture(scope="session")
def matrix_rate(device, effort, report):
    """The best bf16 FLOP/s of any square product, by torch or by this package."""
    sizes = [64] if effort == "smoke" else [4096, 8192] if device.type == "cuda" else [768, 1536, 3072]
    rates = {}
    for name, product in {"torch": torch.nn.functional.linear, "ops.linear": ops.linear}.items():
        for size in sizes:
            run = partial(product, *torch.randn(2, size, size, device=device).bfloat16())
            rate = 2 * size**3 / min(seconds_of(run, device) for _ in range(10))
            rates[name] = max(rate, rates.get(name, 0))
        report("Matrix rate, bf16", {"product": name, "GFLOP/s": f"{rates[name] / 1e9:,.0f}"})
    return max(rates.values())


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
    console = Console(width=200, color_system=None, markup=False, emoji=False)
    for title, rows in _tables.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        table = Table(columns[0], box=box.MARKDOWN)
        for column in columns[1:]:
            table.add_column(column, justify="right")
        for row in rows:
            table.add_row(*(str(row.get(column, "")) for column in columns))
        with console.capture() as capture:
            console.print(table)
        terminalreporter.section(title)
        terminalreporter.write_line(f"{_machine()}\n\n{capture.get().strip()}")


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
