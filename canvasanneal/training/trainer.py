"""What RL and SFT share: steps, logs, checkpoints, evaluation, resuming and the result."""

import json
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

from canvasanneal import distributed, recipes
from canvasanneal.errors import Stopped, require
from canvasanneal.evaluation.accuracy import measure_accuracy
from canvasanneal.prompts import Problem
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.training.config import RunConfig
from canvasanneal.training.health import Health
from canvasanneal.training.outputs.callbacks import Callback, built_in_callbacks
from canvasanneal.training.outputs.checkpoints import Checkpoint
from canvasanneal.training.outputs.console import progress, say, say_evaluation
from canvasanneal.training.outputs.weights import describe_run, save_best, save_result
from canvasanneal.training.preflight.checks import Setup, try_rewards
from canvasanneal.training.preflight.dry_run import rehearse
from canvasanneal.training.preflight.memory import Workload, plan_memory
from canvasanneal.training.preflight.trial import try_kernels, try_update
from canvasanneal.training.stage import Stage


@dataclass
class History:
    """What a run has found so far. Checkpointed, so its fields are JSON values."""

    data_sha256: dict[str, str]
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    eval_before: dict[str, Any] | None = None
    best_validation: dict[str, Any] | None = None
    rollout_time: float = 0.0
    update_time: float = 0.0


def run_stages(
    setup: Setup[RunConfig], grader: Grader, work: Workload, main: Stage, warmup: Stage | None = None
) -> dict[str, Any]:
    """Train, or go on training, and return the run's summary on every rank."""
    config, folder, leading = setup.config, setup.folder, distributed.rank() == 0
    try_rewards(setup, grader)
    if config.dry_run:
        return rehearse(setup, grader, work, [warmup, main] if warmup else [main])
    finished = distributed.from_leader(folder.summary())
    if finished and distributed.from_leader(not config.merge or (folder.path / "model").exists()):
        say(f"The run in {folder.path} is already complete.")
        return finished
    say(f"Memory: {plan_memory(setup.skeleton, config, setup.engine, work, setup.device)}")
    try_kernels(setup)

    with ExitStack() as stack:
        if leading:
            stack.enter_context(folder.claim())
        checkpoint = distributed.from_leader(folder.checkpoints.newest() if leading else None)
        require(checkpoint or not finished, f"{folder.path} has no checkpoint left from which to --merge")
        trainer = Trainer(setup, grader, checkpoint)
        if warmup and (checkpoint is None or checkpoint.stage == "warmup"):
            trainer.warm_up(warmup)
        summary = trainer.train(main)
        trainer.engine.close()
        return summary


class Trainer:
    def __init__(self, setup: Setup[RunConfig], grader: Grader, checkpoint: Checkpoint | None) -> None:
        self.setup, self.grader, self.checkpoint = setup, grader, checkpoint
        self.config, self.folder, self.leading = setup.config, setup.folder, distributed.rank() == 0
        self.history, self.health = History(setup.data_hashes()), Health()
        if checkpoint:
            for setting, digest in checkpoint.record["history"]["data_sha256"].items():
                require(
                    self.history.data_sha256[setting] == digest,
                    f"{self.folder.path} cannot be resumed: the examples or traces of {setting} have changed",
                )
            self.history, self.health = (
                History(**checkpoint.record["history"]),
                Health(**checkpoint.record["health"]),
            )
            say(f"Resuming from {checkpoint.folder}")

        self.engine = setup.engine.start(setup.load_policy())
        if checkpoint:
            self.engine.restore(checkpoint.tensor)
        if self.leading:
            self.folder.write("config.yaml", recipes.dump(replace(self.config, resume=False)))
            self.folder.rewind_logs(checkpoint.record["log_sizes"] if checkpoint else {})
        self.environment = describe_run(self.engine, self.config)
        backends = ", ".join(f"{part}: {name}" for part, name in self.environment["backends"].items())
        say(f"Writing {self.folder.path}. {distributed.size()} x {self.environment['device']}; {backends}")

    def warm_up(self, stage: Stage) -> None:
        self._run(stage, "warmup", self._begin(stage, "warmup"), callbacks=None)
        self.engine.forget_moments()

    def train(self, stage: Stage) -> dict[str, Any]:
        done = self._begin(stage, "step")
        if done == 0:
            if self.setup.held_out:
                try_update(self.engine, stage)  # a fault of the learner must not wait for the evaluation
            self.history.eval_before = self._evaluate(f"before {stage.label}")
        built_in = built_in_callbacks(self.config, self.folder.path, self.history.run_id, done)
        with built_in if self.leading else nullcontext(list[Callback]()) as callbacks:
            self._run(stage, "step", done, [*self.setup.callbacks, *callbacks])
        summary = {
            "version": self.config.version,
            "steps": stage.steps,
            "eval_after": self._evaluate(f"after {stage.label}"),
            **asdict(self.history),
            "skipped_updates": self.health.skipped_updates,
            "warnings": self.health.warnings,
            "result": save_result(self.engine, self.config, self.folder.path),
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
        """A warm-up has no callbacks, no evaluation, and a log of its own."""
        updates = stage.updates(self.engine, done)
        with _termination_request() as request, progress(stage, done) as advance:
            for step in range(done + 1, stage.steps + 1):
                started, is_last = time.perf_counter(), step == stage.steps
                metrics, samples = next(updates)
                metrics["update_time"] = time.perf_counter() - started - metrics.get("rollout_time", 0.0)
                if callbacks is not None:
                    metrics |= self._validate(step, is_last)
                    if _is_due(step, self.config.evaluate_every, is_last):
                        metrics["eval_accuracy"] = self._accuracy(self.setup.held_out)["accuracy"]
                    self.history.rollout_time += metrics.get("rollout_time", 0.0)
                    self.history.update_time += metrics["update_time"]
                    if self._call(callbacks, step, metrics) and not is_last:
                        request.set()
                if self.leading:
                    log = "warmup.jsonl" if callbacks is None else "metrics.jsonl"
                    self.folder.append(log, [{"step": step, **metrics}])
                    if samples:
                        self.folder.append("samples.jsonl", [{"step": step, **sample} for sample in samples])
                self.health.observe(step, metrics, is_last)
                advance(step, metrics)

                stopping = any(distributed.gather(request.is_set()))
                if stopping or is_last or step % self.config.checkpoint_every == 0:
                    self._save(stage, name, step)
                if is_last:  # no later step will notice a request that came during the save
                    stopping = any(distributed.gather(request.is_set()))
                if stopping:
                    raise Stopped(
                        f"saved {stage.label} step {step} in {self.folder.path}; add --resume to go on"
                    )

    def _call(self, callbacks: list[Callback], step: int, metrics: dict[str, Any]) -> bool:
        """Whether one asks to stop. Only the user's own get whole weights, which ZeRO-3 has to gather."""
        with (
            self.engine.whole_policy() if self.setup.callbacks else nullcontext(self.setup.skeleton) as model
        ):
            return self.leading and sum(bool(callback(step, metrics, model)) for callback in callbacks) > 0

    def _save(self, stage: Stage, name: str, step: int) -> None:
        if self.leading:
            record = {
                "history": asdict(self.history),
                "health": asdict(self.health),
                "stage": stage.record(),
                "log_sizes": self.folder.log_sizes(),
            }
            self.folder.checkpoints.save(name, step, record, chain(self.engine.state(), stage.tensors()))
        else:
            for _ in self.engine.state():  # each tensor is a collective, which the leader writes down
                pass
        distributed.gather(None)  # a launcher ends the leader as soon as another rank exits

    def _validate(self, step: int, is_last: bool) -> dict[str, float]:
        if not _is_due(step, self.config.validation.every, is_last):
            return {}
        accuracy, best = self._accuracy(self.setup.validation)["accuracy"], self.history.best_validation
        if best is None or accuracy > best["accuracy"]:
            self.history.best_validation = {"step": step, "accuracy": accuracy}
            save_best(self.engine, self.config, self.folder.path)
        return {"validation_accuracy": accuracy}

    def _evaluate(self, when: str) -> dict[str, Any] | None:
        if not self.setup.held_out:
            return None
        result = self._accuracy(self.setup.held_out)
        say_evaluation(when, result)
        return result

    def _accuracy(self, problems: list[Problem]) -> dict[str, Any]:
        with self.engine.whole_policy() as policy:
            return measure_accuracy(policy, problems, self.grader, self.config.sampling)


def _is_due(step: int, every: int, is_last: bool) -> bool:
    return every > 0 and (step % every == 0 or is_last)


@contextmanager
def _termination_request() -> Iterator[threading.Event]:
    """SIGTERM sets the event instead of ending the process, so that the step in hand can be saved."""
    request = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: request.set())
    try:
        yield request
    finally:
        signal.signal(signal.SIGTERM, previous)
