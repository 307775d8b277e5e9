"""Carrying out a study: warm-ups, each method's trials, its seeds at the best rate, and evaluations."""

import contextlib
import io
import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import Any

import torch

from canvasanneal.errors import InputError, RunError
from canvasanneal.evaluation.job import evaluate
from canvasanneal.experiments.plan import configure
from canvasanneal.experiments.study.design import WARM_UP, Design
from canvasanneal.experiments.study.findings import Findings, Trials, read_curve
from canvasanneal.experiments.study.prefix import measure_prefix
from canvasanneal.reporting.runs import Run
from canvasanneal.runs.export import trained_model
from canvasanneal.terminal import progress
from canvasanneal.training.config import RunConfig, TrainConfig
from canvasanneal.training.runs import fine_tune, train
from canvasanneal.training.starting import refuse_extension

Plan = Callable[[], RunConfig]
"""Makes a run's settings in the worker. With a method's own options, their class cannot be pickled."""


def carry_out(design: Design, jobs: int) -> dict[str, Findings]:
    """Finished runs are skipped, and a broken one resumes."""
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), partial(_start_worker, jobs))
    try:
        trials = {task: _tune(design, task, pool) for task in design.tasks}
        found = {task: _repeat(design, task, trials[task], pool) for task in design.tasks}
    finally:
        pool.shutdown(cancel_futures=True)
    for task, name in product(design.tasks, design.evaluations):
        found[task].evaluations[name] = _evaluate_runs(design, task, name)
    return found


def _tune(design: Design, task: str, pool: Executor) -> Trials:
    seed, trials = design.tuning_seed, Trials()
    if WARM_UP in design.tasks[task]:
        is_tuned = any(method.learning_rates for method in design.methods.values())
        seeds = sorted({design.warm_up(task, each).seed for each in range(seed + is_tuned)})
        _each(pool, f"{task}: warm-ups", _run, [partial(design.warm_up, task, each) for each in seeds])
    for names in _waves(design):
        tried = [(name, rate) for name in names for rate in design.methods[name].learning_rates]
        runs = [
            partial(_ready, design, task, name, seed, _best(trials) | {name: rate}) for name, rate in tried
        ]
        _each(pool, f"{task}: tuning", _run, runs)
        for name, rate in tried:
            metrics = Run.read(design.run_folder(task, name, seed, rate)).metrics
            trials.setdefault(name, {})[rate] = float(metrics.column("validation_accuracy")[-1])
    return trials


def _repeat(design: Design, task: str, trials: Trials, pool: Executor) -> Findings:
    best, seeds = _best(trials), design.seeds_of
    rates = {name: best[method.variant_of or name] for name, method in design.methods.items() if best}
    for names in _waves(design):
        runs = [partial(_ready, design, task, name, seed, rates) for name in names for seed in seeds(name)]
        _each(pool, f"{task}: seeds", _run, runs)

    prefix = {}
    if design.rival:
        runs = [partial(_ready, design, task, design.rival, seed, rates) for seed in seeds(design.rival)]
        for when in ("before", "after"):
            prefix[when] = _each(pool, f"{task}: the prefix {when} RL", partial(_measure, when), runs)
    curves = {name: [read_curve(design, task, name, seed) for seed in seeds(name)] for name in design.methods}
    return Findings(trials, rates, curves, prefix)


def _ready(design: Design, task: str, name: str, seed: int, rates: dict[str, float]) -> RunConfig:
    """A run's settings once the run before it has finished, whose result may be a model or an adapter."""
    run = design.run(task, name, seed, rates)
    return replace(run, model=trained_model(design.start(task, name, seed, rates), run.model))


def _evaluate_runs(design: Design, task: str, label: str) -> dict[str, Any]:
    """Each run's results under one of the design's evaluations, by its folder within the task's."""
    starts = {
        design.run_folder(task, name, seed): design.start(task, name, seed, {})
        for name in chain(*_waves(design))
        for seed in design.seeds_of(name)
    }
    warm_ups = {start: None for start in starts.values() if start and start not in starts}
    results = {}
    for run, start in (warm_ups | starts).items():
        own = {
            "run": str(run),
            "output": f"{run}/eval-{label}",
            "baseline": start and f"{start}/eval-{label}",
        }
        record = evaluate(configure("evaluate", design.evaluations[label] | own))
        results[f"{run.parent.name}/{run.name}"] = record["results"]
    return results


def _waves(design: Design) -> list[list[str]]:
    """The methods that start from the warm-up, then those that start from them."""
    first = [name for name, method in design.methods.items() if method.after == WARM_UP]
    return [first, [name for name in design.methods if name not in first]]


def _best(trials: Trials) -> dict[str, float]:
    return {name: max(accuracies, key=accuracies.__getitem__) for name, accuracies in trials.items()}


def _each(pool: Executor, label: str, action: Callable[[Plan], Any], runs: Sequence[Plan]) -> list[Any]:
    results = []
    with progress(label, len(runs), shown=bool(runs)) as advance:
        for result in pool.map(action, runs):
            results.append(result)
            advance()
    return results


def _start_worker(jobs: int) -> None:
    if jobs > 1:
        torch.set_num_threads(1)
    logging.getLogger("canvasanneal").setLevel(logging.ERROR)  # each run's summary keeps its warnings
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    """A worker that outlived a killed study would hold its run's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _measure(when: str, plan: Plan) -> dict[str, float]:
    run: Any = plan()
    return measure_prefix(
        replace(run, model=trained_model(run.output, run.model)) if when == "after" else run
    )


def _run(plan: Plan) -> None:
    config: Any = plan()
    refuse_extension(config)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            train(config) if isinstance(config, TrainConfig) else fine_tune(config)
    except (InputError, RunError) as error:
        raise type(error)(f"the run in {config.output}: {error}") from error
