"""Carrying out a table's runs, one after another in this process, on all of its ranks."""

import gc
from collections.abc import Sequence
from dataclasses import replace

import torch

from canvasanneal import distributed
from canvasanneal.errors import Stopped, require
from canvasanneal.experiments.plan import PlannedRun
from canvasanneal.models.loading import resolve_device
from canvasanneal.runs.export import trained_model
from canvasanneal.settings.commands import COMMANDS
from canvasanneal.tasks.base import Split
from canvasanneal.tasks.loading import load_examples
from canvasanneal.training.config import RunConfig
from canvasanneal.training.outputs.console import say
from canvasanneal.training.starting import refuse_extension


def carry_out(runs: Sequence[PlannedRun]) -> None:
    """Each command skips its own finished work, after checking that it had these very settings."""
    _check_data(runs)
    distributed.join(resolve_device(runs[0].config.model))
    for number, run in enumerate(runs, 1):
        say(f"[{number}/{len(runs)}] {run.command} {run.folder}")
        config = run.config
        if isinstance(config, RunConfig):
            refuse_extension(config)
        if run.after:
            config = replace(config, model=trained_model(run.after, config.model))
        try:
            COMMANDS[run.command].run(config)
        except Stopped as stop:
            raise Stopped(f"saved {run.folder}; the same command goes on from there") from stop
        if run.command != "evaluate":
            gc.collect()  # an engine and its model refer to each other, and the next run needs their memory
        torch.cuda.empty_cache()


def _check_data(runs: Sequence[PlannedRun]) -> None:
    """The last run's data is found wanting now, not after days."""
    has_traces = {}
    for run in runs:
        task = run.config.task
        split: Split = "eval" if run.command == "evaluate" else "train"
        if (key := (repr(task), split)) not in has_traces:
            has_traces[key] = any(example.has_trace for example in load_examples(task, split))
        require(
            has_traces[key] or not run.is_guided,
            f"{run.folder} needs teacher traces, and the {task.name} data has none: write them with the "
            f"traces command, and give the file as --data.{task.name}.traces",
        )
