"""Write a trace for each training example that has none yet."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from canvasanneal.errors import RunError, require
from canvasanneal.tasks import Example, Task
from canvasanneal.tasks.data.trace_file import Trace
from canvasanneal.tasks.data.transcripts import with_observation
from canvasanneal.tasks.loading import Source, build_task
from canvasanneal.tasks.rewards.functions import Completion
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.teacher.config import TeacherConfig, TracesConfig
from canvasanneal.teacher.replies import NO_REPLY, TraceOutcome, vetted
from canvasanneal.teacher.store import open_store
from canvasanneal.teacher.summary import summarise
from canvasanneal.terminal import progress

if TYPE_CHECKING:
    from canvasanneal.models.tokenizer import Tokenizer

_TOKEN_CHARS = 4  # an estimate, for the limit on an episode where no student is named
PATIENCE = 16  # failures in a row that show the fault to lie with the teacher, not the examples

Teacher = Callable[[Sequence[Example], Callable[[TraceOutcome], None]], None]


def write_traces(config: TracesConfig) -> str:
    """Returns the summary."""
    output = config.output or config.task.traces
    require(output, "name the file to write with --output")
    require(
        not config.task.is_mixed,
        f"traces are written for one task at a time, not for {config.task.name}; "
        "give each source its own file as task.sources.LABEL.traces",
    )
    task = build_task(replace(config.task, held_out={}))  # sets that are only scored need no traces
    examples = list({example.key: example for example in Source(task).training_problems()}.values())
    require(
        config.teacher.source != "data" or any(example.has_trace for example in examples),
        "teacher.source is data, but the data has no worked solutions and no 'trace' field",
    )
    tokenizer = None
    if config.student:
        from canvasanneal.models.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(config.student)

    outcomes: list[TraceOutcome] = []
    with (
        _teacher(task, config.teacher, examples[0], tokenizer) as teacher,
        open_store(Path(str(output)).expanduser(), task.name) as store,
    ):
        missing = [example for example in examples if example.key not in store.traces]

        def receive(outcome: TraceOutcome) -> None:
            store.add(outcome, config.teacher.model or config.teacher.source)
            outcomes.append(outcome)
            advance()
            if config.teacher.source == "endpoint" and _is_hopeless(outcomes, bool(store.traces)):
                raise RunError(
                    f"stopped after {PATIENCE} examples in a row got no trace{_last_problem(outcome)}"
                )

        with progress("Traces", len(missing), shown=sys.stderr.isatty()) as advance:
            teacher(missing, receive)
    if not any(example.key in store.traces for example in examples):
        raise RunError(f"no example got a trace{_last_problem(outcomes[-1])}")
    return summarise(task, examples, store, outcomes, tokenizer, config.length)


@contextmanager
def _teacher(
    task: Task, config: TeacherConfig, trial: Example, student: "Tokenizer | None"
) -> Iterator[Teacher]:
    if config.source != "endpoint":
        yield _local_teacher(task, config)
    elif task.settings.has_tools:
        from canvasanneal.teacher.recorder import Recorder

        def count_tokens(text: str) -> int:
            text = text.encode(errors="replace").decode()
            return len(student.encode(text)) if student else len(text) // _TOKEN_CHARS

        with Grader(task) as grader:
            recorder = Recorder(grader, config, count_tokens)
            grader.try_out([Completion("I do not know.", trial, None)])  # before any request is paid for
            yield recorder.write
    else:
        from canvasanneal.teacher.endpoint import Endpoint

        yield Endpoint(task, config).write


def _local_teacher(task: Task, config: TeacherConfig) -> Teacher:
    require(
        config.source == "data" or type(task).solve is not Task.solve,
        f"the {task.name} task has no solver; set teacher.source to data or endpoint",
    )

    def trace_of(example: Example) -> Trace | None:
        if config.source == "solver":
            return task.solve(example)
        return (
            with_observation(example.transcript, example.observation) if example.transcript else example.trace
        )

    def write_locally(examples: Sequence[Example], receive: Callable[[TraceOutcome], None]) -> None:
        for example in examples:
            trace = trace_of(example) or None
            receive(vetted(task, TraceOutcome(example, trace, None if trace else "no solution"), config))

    return write_locally


def _is_hopeless(outcomes: Sequence[TraceOutcome], has_worked: bool) -> bool:
    """Whether to give up. Once a teacher has worked only silence counts, as a rerun starts with refusals."""
    recent = outcomes[-PATIENCE:]
    return len(recent) == PATIENCE and (
        not has_worked or all(outcome.problem == NO_REPLY for outcome in recent)
    )


def _last_problem(outcome: TraceOutcome) -> str:
    detail = f" ({outcome.detail})" if outcome.detail else ""
    return f"; the last, {outcome.example.source}: {outcome.problem}{detail}"
