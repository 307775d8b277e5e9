"""Users' reward functions, called as TRL's GRPO trainer calls them: by keyword, on a whole batch."""

import asyncio
import inspect
import math
import reprlib
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from numbers import Real
from typing import Any, NamedTuple

from canvasanneal.errors import InputError, require
from canvasanneal.plugins import describe, import_object
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.environments.transcript import Transcript, observed

MAX_REWARD = 1e15  # its square, in a group's variance, is still finite in fp32


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name by which a reward can follow a schedule."""

    global_step: int = 0
    """Updates made so far."""
    max_steps: int = 1


class Completion(NamedTuple):
    text: str
    example: Example
    ids: list[int] | None = None
    transcript: Transcript | None = None


@dataclass
class Verdict:
    """The reward functions' values for one completion, and what they logged."""

    values: dict[str, float | None] = field(default_factory=dict)
    """Each function's unweighted value, or None where it does not apply."""
    logged: dict[str, Any] = field(default_factory=dict)


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


class RewardFunctions:
    """Imports the functions on first use, so that only the process that calls them pays for it."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def load(self) -> None:
        _ = self._functions

    @cached_property
    def _functions(self) -> dict[str, Callable[..., Any]]:
        functions: dict[str, Callable[..., Any]] = {}
        for path in self._task.settings.reward_paths:
            function = import_object(path, "task.rewards")
            require(
                callable(function) and not isinstance(function, type),
                f"task.rewards: {path} is {reprlib.repr(function)}, not a function",
            )
            name = name_of(function)
            functions[f"{name}_{len(functions) + 1}" if name in functions else name] = function
        return functions

    def __call__(self, batch: Sequence[Completion], state: TrainerState) -> list[Verdict]:
        verdicts = [Verdict() for _ in batch]

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for verdict, value in zip(verdicts, values, strict=True):
                if not isinstance(value, Real | None):
                    verdict.logged[str(column)] = str(value)
                elif value is not None and math.isfinite(value):
                    verdict.logged[str(column)] = float(value)

        def log_metric(name: str, value: float) -> None:
            log_extra(name, [float(value)] * len(batch))

        arguments = self._columns(batch)
        arguments |= {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        outputs = {name: _call(name, function, arguments) for name, function in self._functions.items()}
        pending = {name: output for name, output in outputs.items() if inspect.isawaitable(output)}
        if pending:
            outputs |= asyncio.run_coroutine_threadsafe(_together(pending), event_loop()).result()
        for name, output in outputs.items():
            for verdict, value in zip(verdicts, _values(name, output, len(batch)), strict=True):
                verdict.values[name] = value
        return verdicts

    def _columns(self, batch: Sequence[Completion]) -> dict[str, Any]:
        examples = [completion.example for completion in batch]
        rows = [example.columns or {} for example in examples]
        names = dict.fromkeys(name for row in rows for name in row)
        columns: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
        columns = {name.lower(): values for name, values in columns.items()} | columns
        if any(example.answer is not None for example in examples):
            columns.setdefault("answer", [example.answer for example in examples])
        for name in ("prompt", "completion", "completion_ids"):
            columns.pop(name, None)
        transcripts = [completion.transcript or Transcript.of_reply(completion.text) for completion in batch]
        prompts = [
            observed(self._task.conversation(example), transcript.observation)
            for example, transcript in zip(examples, transcripts, strict=True)
        ]
        if self._task.settings.conversational or isinstance(examples[0].prompt, list):
            has_tools = self._task.settings.has_tools
            columns["prompts"] = prompts
            columns["completions"] = [
                each.as_completion() if has_tools else each.messages for each in transcripts
            ]
        else:
            columns["prompts"] = [messages[-1]["content"] for messages in prompts]
            columns["completions"] = [str(completion.text) for completion in batch]
        if self._task.settings.environment_factory:
            columns["environments"] = [transcript.environment for transcript in transcripts]
        if batch[0].ids is not None:
            columns["completion_ids"] = [completion.ids for completion in batch]
        return columns


def _call(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """The function's output. One without **kwargs gets only the arguments that it names."""
    signature = inspect.signature(function)
    taken = arguments
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        taken = {key: value for key, value in arguments.items() if key in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise InputError(f"reward function {name}: {error}; it can take {', '.join(arguments)}") from None
    try:
        return function(**taken)
    except Exception as error:
        hint = ""
        if isinstance(arguments["completions"][0], str) and "string indices" in str(error):
            hint = "; if it expects chat messages, set task.conversational"
        raise InputError(f"reward function {name} raised {describe(error)}{hint}") from error


async def _together(pending: dict[str, Awaitable[Any]]) -> dict[str, Any]:
    outputs = await asyncio.gather(*pending.values(), return_exceptions=True)
    for name, output in zip(pending, outputs, strict=True):
        if isinstance(output, BaseException):
            raise InputError(f"reward function {name} raised {describe(output)}") from output
    return dict(zip(pending, outputs, strict=True))


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One lasting event loop, since clients bind to it; on its own thread, since a notebook runs another."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _values(name: str, output: Any, count: int) -> list[float | None]:
    """A function's output as checked rewards. NaN means the same as None, as in TRL."""
    try:
        # These can be iterated too, but give keys, characters or no order.
        listed = () if isinstance(output, Mapping | Set | str | bytes) else output
        values = [math.nan if value is None else float(value) for value in listed]
    except (TypeError, ValueError, OverflowError):
        values = []
    if len(values) != count or any(abs(value) > MAX_REWARD for value in values):
        raise InputError(
            f"reward function {name} returned {reprlib.repr(output)}; "
            f"expected a list of {count}, each None or a finite number within ±{MAX_REWARD:g}"
        )
    return [None if math.isnan(value) else value for value in values]
