"""Carrying out a study: warm-ups, then each method's trials, then its seeds at the best rate."""

import contextlib
import io
import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from canvasanneal.evaluation.display import progress
from canvasanneal.experiments.study.design import WARM_UP, Design
from canvasanneal.experiments.study.findings import Findings, Trials, read_curve
from canvasanneal.experiments.study.prefix import measure_prefix
from canvasanneal.reporting.runs import Run
from canvasanneal.training.config import RunConfig, TrainConfig
from canvasanneal.training.runs import fine_tune, train
from canvasanneal.training.starting import refuse_extension


def carry_out(design: Design, jobs: int) -> dict[str, Findings]:
    """Finished runs are skipped, and a broken one resumes."""
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), initializer=_start_worker)
    try:
        trials = {task: _tune(design, task, pool) for task in design.tasks}
        return {task: _repeat(design, task, trials[task], pool) for task in design.tasks}
    finally:
        pool.shutdown(cancel_futures=True)


def _tune(design: Design, task: str, pool: Executor) -> Trials:
    seed, trials = design.tuning_seed, Trials()
    _each(pool, f"{task}: warm-ups", _run, [design.warm_up(task, each) for each in range(seed + 1)])
    for names in _waves(design):
        tried = [(name, rate) for name in names for rate in design.methods[name].learning_rates]
        runs = [design.run(task, name, seed, _best(trials) | {name: rate}) for name, rate in tried]
        _each(pool, f"{task}: tuning", _run, runs)
        for name, rate in tried:
            metrics = Run.read(design.run_folder(task, name, seed, rate)).metrics
            trials.setdefault(name, {})[rate] = float(metrics.column("validation_accuracy")[-1])
    return trials


def _repeat(design: Design, task: str, trials: Trials, pool: Executor) -> Findings:
    seeds, rates = range(design.seeds), _best(trials)
    rates = {name: rates[method.variant_of or name] for name, method in design.methods.items()}
    for names in _waves(design):
        runs = [design.run(task, name, seed, rates) for seed, name in product(seeds, names)]
        _each(pool, f"{task}: seeds", _run, runs)

    before = [design.run(task, design.rival, seed, rates) for seed in seeds]
    after = [replace(run, model=replace(run.model, path=f"{run.output}/model")) for run in before]
    prefix = {
        when: _each(pool, f"{task}: the prefix {when} RL", measure_prefix, runs)
        for when, runs in (("before", before), ("after", after))
    }
    curves = {name: [read_curve(design, task, name, seed) for seed in seeds] for name in design.methods}
    return Findings(trials, rates, curves, prefix)


def _waves(design: Design) -> list[list[str]]:
    """The methods that start from the warm-up, then those that start from them."""
    first = [name for name, method in design.methods.items() if method.after == WARM_UP]
    return [first, [name for name in design.methods if name not in first]]


def _best(trials: Trials) -> dict[str, float]:
    return {name: max(accuracies, key=accuracies.__getitem__) for name, accuracies in trials.items()}


def _each(pool: Executor, label: str, action: Callable[[Any], Any], runs: Sequence[RunConfig]) -> list[Any]:
    results = []
    with progress(label, len(runs), shown=bool(runs)) as advance:
        for result in pool.map(action, runs):
            results.append(result)
            advance()
    return results


def _start_worker() -> None:
    torch.set_num_threads(1)
    logging.getLogger("canvasanneal").setLevel(logging.ERROR)  # each run's summary keeps its warnings
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    """A worker that outlived a killed study would hold its run's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(config: Any) -> None:
    refuse_extension(config)
    with contextlib.redirect_stdout(io.StringIO()):
        train(config) if isinstance(config, TrainConfig) else fine_tune(config)
