"""What RL and SFT share: steps, logs, checkpoints, evaluation, resuming and the result."""

import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from itertools import chain
from typing import Any

import rich

from canvasanneal import distributed
from canvasanneal.errors import Stopped, require
from canvasanneal.evaluation.accuracy import as_metrics, is_sound, measure_accuracy
from canvasanneal.kernels import tile_record
from canvasanneal.prompts import Problem
from canvasanneal.runs import upgrade
from canvasanneal.runs.checkpoint import Checkpoint
from canvasanneal.runs.folder import SavedRun
from canvasanneal.runs.resume import History, check_inputs, release_code, rewind
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.terminal import progress
from canvasanneal.training.config import RunConfig
from canvasanneal.training.diagnosis import Diagnosis, long_golds
from canvasanneal.training.health import Health, RewardsFail
from canvasanneal.training.outputs.callbacks import Callback, built_in_callbacks, call_back
from canvasanneal.training.outputs.console import Pace, say, say_accuracy, say_evaluation
from canvasanneal.training.outputs.weights import describe_run, save_best, save_result
from canvasanneal.training.preflight.checks import Setup, check_folder, try_rewards
from canvasanneal.training.preflight.dry_run import describe_blocks, rehearse
from canvasanneal.training.preflight.memory import Workload, plan_memory
from canvasanneal.training.preflight.trial import try_kernels, try_update
from canvasanneal.training.stage import Stage

logger = logging.getLogger(__name__)


def run_stages(
    setup: Setup[RunConfig], grader: Grader, work: Workload, main: Stage, warmup: Stage | None = None
) -> dict[str, Any]:
    """Train, or go on training, and return the run's summary on every rank."""
    config, folder, leading = setup.config, setup.folder, distributed.rank() == 0
    try_rewards(setup, grader)
    if config.dry_run:
        return rehearse(setup, grader, work, [warmup, main] if warmup else [main])
    if finished := distributed.from_leader(_complete(setup, main) if leading else None):
        say(f"The run in {folder.path} is already complete.")
        return finished
    say(f"Memory: {plan_memory(setup.skeleton, config, setup.engine, work, setup.device)}")
    try_kernels(setup)

    with ExitStack() as stack:
        if leading:
            stack.enter_context(folder.claim())
            check_folder(folder, config)  # again: a job may have come and gone since the first look
        checkpoint = distributed.from_leader(folder.checkpoints.newest() if leading else None)
        require(
            checkpoint or not distributed.from_leader(folder.has_ended),
            f"{folder.path} has no checkpoint left from which to go on, --merge or write its results again",
        )
        trainer = Trainer(setup, grader, checkpoint, main.steps)
        if warmup and (checkpoint is None or checkpoint.stage == "warmup"):
            trainer.warm_up(warmup)
        try:
            summary = trainer.train(main)
        except RewardsFail:
            if leading:
                release_code(folder)
            raise
        trainer.engine.close()
        return summary


def _complete(setup: Setup[RunConfig], main: Stage) -> dict[str, Any] | None:
    """The summary of a run that has made all its steps, and still has all that it was to write."""
    if (summary := setup.folder.summary()) is None:
        return None
    _check_inputs(setup, summary)
    results = {summary["result"], *["model"] * setup.config.merge}
    is_whole = all((setup.folder.path / name).is_dir() for name in results)
    return summary if is_whole and summary["steps"] == main.steps else None


def _check_inputs(setup: Setup[RunConfig], history: dict[str, Any]) -> None:
    check_inputs(SavedRun.open(setup.folder.path), setup.config, history["data_sha256"], setup.data_hashes())


class Trainer:
    def __init__(
        self, setup: Setup[RunConfig], grader: Grader, checkpoint: Checkpoint | None, steps: int
    ) -> None:
        self.setup, self.grader, self.checkpoint = setup, grader, checkpoint
        self.config, self.folder, self.leading = setup.config, setup.folder, distributed.rank() == 0
        self.history, self.health, self.diagnosis = History(setup.data_hashes()), Health(), Diagnosis()
        self._at_last_step: dict[str, Any] | None = None
        if checkpoint:
            self.history = History(**checkpoint.record["history"])
            self.health = Health(**upgrade.health(checkpoint.record["health"]))
            self.diagnosis = Diagnosis(**checkpoint.record.get("diagnosis", {}))
            if self.leading:
                _check_inputs(setup, checkpoint.record["history"])
            say(f"Resuming from {checkpoint.folder}")
            tile_record.restore(self.history.tiles)

        self.engine = setup.engine.start(setup.load_policy())
        if checkpoint:
            self.engine.restore(checkpoint.tensor)
        record = setup.record
        if self.leading:
            record = setup.whole_record(is_resumed=checkpoint is not None)
            record = rewind(self.folder, self.config, record, setup.trained_on, checkpoint, steps)
        self.history.eval_earlier = [end for end in distributed.from_leader(record.ends) if "accuracy" in end]
        if self.config.validation.every:  # or a best/ is the user's
            self._rewind_best()
        self.environment = describe_run(self.engine, self.config)
        backends = ", ".join(f"{part}: {name}" for part, name in self.environment["backends"].items())
        say(f"Writing {self.folder.path}. {distributed.size()} x {self.environment['device']}; {backends}")
        if blocks := describe_blocks(setup.skeleton):
            say(blocks)

    def warm_up(self, stage: Stage) -> None:
        self._run(stage, "warmup", self._begin(stage, "warmup"), callbacks=None)
        self.engine.forget_moments()

    def train(self, stage: Stage) -> dict[str, Any]:
        done = self._begin(stage, "step")
        if done == 0:
            self.health.warn(long_golds(self.setup))
            self.diagnosis.begin(self.engine)
            if self.setup.held_out:
                try_update(self.engine, stage)  # a fault of the learner must not wait for the evaluation
            self.history.eval_before = self._evaluate(f"before {stage.label}")
        built_in = built_in_callbacks(self.config, self.folder.path, self.history.run_id, done)
        with built_in if self.leading else nullcontext(list[Callback]()) as callbacks:
            self._run(stage, "step", done, [*self.setup.callbacks, *callbacks])
        after = self._evaluate(f"after {stage.label}", self._at_last_step)
        self.health.warn(self.diagnosis.decline(self.history.eval_before, after, self.config))
        self._share_tiles()
        summary = {
            "version": self.config.version,
            "steps": stage.steps,
            "eval_after": after,
            **asdict(self.history),
            "skipped_updates": self.health.skipped_updates,
            "warnings": self.health.warnings,
            "result": save_result(self.engine, self.config, self.folder.path, self.setup.record.writes_model),
            **self.environment,
        }
        if self.leading:
            self.folder.write("summary.json", json.dumps(summary, indent=2) + "\n")
        if best := self.history.best_validation:
            say(f"Best validation accuracy: {best['accuracy']:.1%}, at step {best['step']}, kept in best/")
        say(f"Saved {self.folder.path / summary['result']}")
        return distributed.from_leader(summary)

    def _begin(self, stage: Stage, name: str) -> int:
        """How many of the stage's steps are already done."""
        checkpoint = self.checkpoint if self.checkpoint and self.checkpoint.stage == name else None
        stage.begin(self.engine, checkpoint)
        return checkpoint.step if checkpoint else 0

    def _run(self, stage: Stage, name: str, done: int, callbacks: list[Callback] | None) -> None:
        """Make the stage's remaining steps. A warm-up has no callbacks or evaluation, and its own log."""
        config, updates = self.config, stage.updates(self.engine, done)
        pace = Pace(stage.steps, stage.steps_per_round)
        bar = progress(stage.label, stage.steps, self.leading, rich.get_console(), done)
        with _termination_request() as request, bar as advance:
            for step in range(done + 1, stage.steps + 1):
                started, is_last = time.perf_counter(), step == stage.steps
                metrics, samples = next(updates)
                metrics["update_time"] = time.perf_counter() - started - metrics.get("rollout_time", 0.0)
                if callbacks is not None:
                    metrics |= self._validate(step, is_last)
                    if _is_due(step, config.evaluate_every, is_last):
                        metrics |= self._follow_held_out(step, is_last)
                    self.history.rollout_time += metrics.get("rollout_time", 0.0)
                    self.history.update_time += metrics["update_time"]
                    if self._call(callbacks, step, metrics) and not is_last:
                        request.set()
                if self.leading:
                    log = "warmup.jsonl" if callbacks is None else "metrics.jsonl"
                    self.folder.append(log, [{"step": step, **metrics}])
                    if samples:
                        self.folder.append("samples.jsonl", [{"step": step, **sample} for sample in samples])
                self.health.observe(step, metrics, is_last, stage.reward_faults)
                if callbacks is not None:
                    self.health.warn(*self.diagnosis.observe(step, stage.steps, metrics, self.engine, config))
                shown = "reward" if metrics.get("reward") is not None else "loss"
                advance(1, f"{shown} {metrics[shown]:.3f}  {pace.describe(step, metrics)}")

                self._share_tiles()
                stopping = any(distributed.gather(request.is_set()))
                if stopping or is_last or self._is_checkpointed(step, stage):
                    self._save(stage, name, step)
                if is_last:  # no later step will notice a request that came during the save
                    stopping = any(distributed.gather(request.is_set()))
                if stopping:
                    raise Stopped(
                        f"saved {stage.label} step {step} in {self.folder.path}; add --resume to go on"
                    )

    def _share_tiles(self) -> None:
        self.history.tiles = tile_record.share(distributed.gather(tile_record.known()))

    def _is_checkpointed(self, step: int, stage: Stage) -> bool:
        """While rewards fail, only the step at which they began to is kept, so that few are wasted."""
        if self.health.reward_faults:
            return self.health.fault_is_new and step > 1 and (step - 1) % stage.steps_per_round == 0
        return step % self.config.checkpoint_every == 0

    def _call(self, callbacks: list[Callback], step: int, metrics: dict[str, Any]) -> bool:
        """Whether a callback asks to stop. Only the user's get whole weights, which ZeRO-3 must gather."""
        whole = self.engine.whole_policy() if self.setup.callbacks else nullcontext(self.setup.skeleton)
        with whole as model:
            return self.leading and call_back(callbacks, step, metrics, model)

    def _save(self, stage: Stage, name: str, step: int) -> None:
        if self.leading:
            record = {
                "history": asdict(self.history),
                "health": asdict(self.health),
                "diagnosis": asdict(self.diagnosis),
                "stage": stage.record(),
                "log_sizes": self.folder.log_sizes(),
            }
            self.folder.checkpoints.save(name, step, record, chain(self.engine.state(), stage.tensors()))
            kept = self.folder.checkpoints.records()
            self.folder.best.prune(each["history"]["best_validation"] for each in kept)
        else:
            for _ in self.engine.state():  # each tensor is a collective, which the leader writes down
                pass
        distributed.gather(None)  # a launcher ends the leader as soon as another rank exits

    def _validate(self, step: int, is_last: bool) -> dict[str, Any]:
        if not _is_due(step, self.config.validation.every, is_last):
            return {}
        result, best = self._accuracy(self.setup.validation), self.history.best_validation
        say_accuracy(f"Validation accuracy at step {step}", result)
        if not is_sound(result):
            self.health.warn(f"step {step}: too few of the validation's replies were graded to choose best/")
        elif best is None or result["accuracy"] > best["accuracy"]:
            self.history.best_validation = score = {"step": step, "accuracy": result["accuracy"]}
            save_best(self.engine, self.config, self.folder.best.replacing(score, best))
        return as_metrics("validation", result)

    def _rewind_best(self) -> None:
        best = self.history.best_validation
        if distributed.from_leader(self.leading and self.folder.best.rewind(best)):
            return
        assert best and self.checkpoint
        if best["step"] == self.checkpoint.step:
            save_best(self.engine, self.config, self.folder.best.replacing(best, None))
        else:
            logger.warning("best/ is gone, with the weights of step %d; it is chosen anew", best["step"])
            self.history.best_validation = None

    def _follow_held_out(self, step: int, is_last: bool) -> dict[str, Any]:
        result = self._accuracy(self.setup.held_out)
        if is_last:
            self._at_last_step = result  # said and summed up at the end
        else:
            say_accuracy(f"Held-out accuracy at step {step}", result)
        return as_metrics("eval", result)

    def _evaluate(self, when: str, known: dict[str, Any] | None = None) -> dict[str, Any] | None:
        if not self.setup.held_out:
            return None
        result = known or self._accuracy(self.setup.held_out)
        say_evaluation(when, result)
        return result

    def _accuracy(self, problems: list[Problem]) -> dict[str, Any]:
        with self.engine.whole_policy() as policy:
            return measure_accuracy(policy, problems, self.grader, self.config.sampling)


def _is_due(step: int, every: int, is_last: bool) -> bool:
    return every > 0 and (step % every == 0 or is_last)


@contextmanager
def _termination_request() -> Iterator[threading.Event]:
    """An event that SIGTERM sets instead of ending the process, so that the step in hand can be saved."""
    request = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: request.set())
    try:
        yield request
    finally:
        signal.signal(signal.SIGTERM, previous)
