"""What a teacher model is asked, and which of its replies make a trace."""

import re
from dataclasses import dataclass

from canvasanneal.errors import InputError
from canvasanneal.tasks.answers.replies import before_end
from canvasanneal.tasks.answers.tool_calls import END_THINK, THINK
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.data.row import MAX_FIELD_CHARS, DataRow, texts_in
from canvasanneal.tasks.data.trace_file import Trace
from canvasanneal.tasks.data.transcripts import read_transcript
from canvasanneal.teacher.config import TeacherConfig

NO_REPLY = "no reply"

# How servers say that the model itself ended a reply. Their words for breaking one off are too many to list.
_ENDED = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")

_APOLOGY = re.compile(
    r"(?:I.m |I am )?sorry\b|I(?: can.t| cannot| won.t| am unable to|.m unable to) (?:help|assist)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TraceOutcome:
    """What came of one example: a trace, or the problem that left it without one."""

    example: Example
    trace: Trace | None = None
    problem: str | None = None
    detail: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0


def request_messages(task: Task, example: Example, words: int) -> list[dict[str, str]]:
    """The request as one user turn, since not every template has a system role. It hides the gold answer."""
    opening, closing = task.words[:2]
    instructions = (
        f"Write the reasoning that a student should follow to solve the problem below. "
        f"{task.teacher_instructions} Use about {words} words. "
        f"Begin with {opening}, end with {closing}, and write nothing else. "
        "Do not give the final answer: the student must supply it."
    )
    return [{"role": "user", "content": f"{instructions}\n\n{task.teacher_prompt(example)}"}]


def has_ended(finish_reason: str) -> bool:
    return str(finish_reason).lower() in _ENDED


def read_reply(
    task: Task, example: Example, text: str, finish_reason: str | None, thought: str = ""
) -> TraceOutcome:
    """The reasoning in a reply, or else in the `thought` that the server has split from it."""
    outcome = _read_text(task, example, text, finish_reason)
    if not thought.strip() or outcome.problem == "refused":
        return outcome
    if not thought.rstrip().endswith(task.words[1]):  # it may quote the tags that it was asked for
        thought = re.sub("|".join(map(re.escape, (*task.words[:2], THINK, END_THINK))), "", thought)
    if task.words[0] == THINK and THINK not in text:  # the server took the trace out with its tags
        return _read_text(task, example, THINK + thought + END_THINK * bool(text.strip()), finish_reason)
    return _read_text(task, example, thought, finish_reason) if outcome.problem == "empty" else outcome


def _read_text(task: Task, example: Example, text: str, finish_reason: str | None) -> TraceOutcome:
    """The trace in a text, less any answer section. Missing tags are supplied if the model ended it."""
    opening, closing = task.words[:2]
    text = before_end(text).encode(errors="replace").decode()
    if opening != THINK and re.search("</?think>", text):  # a chat template may write the opening tag
        text = text.partition(END_THINK)[2]  # a thinking model's scratch work
    reasoning, closed, _ = text.partition(closing)
    _, opened, reasoning = reasoning.rpartition(opening)
    for tag in task.words[2:]:
        reasoning = reasoning.partition(tag)[0]
    if finish_reason == "content_filter" or (not opened and _APOLOGY.match(reasoning.strip())):
        return TraceOutcome(example, problem="refused", detail=text)
    if not (closed or (has_ended(finish_reason) if finish_reason else not opened)):
        cause = "raise teacher.max_tokens" if finish_reason == "length" else f"finish_reason {finish_reason}"
        return TraceOutcome(example, problem="cut off", detail=cause)
    if not any(map(str.isalnum, reasoning)):
        return TraceOutcome(example, problem="empty")
    return TraceOutcome(example, task.as_trace(reasoning))


def vetted(task: Task, outcome: TraceOutcome, config: TeacherConfig) -> TraceOutcome:
    """The outcome, without its trace if that cannot be stored."""
    example, trace = outcome.example, outcome.trace
    if sum(map(len, texts_in(trace))) > MAX_FIELD_CHARS:
        return TraceOutcome(example, problem="too long", detail=f"over {MAX_FIELD_CHARS:,} characters")
    if isinstance(trace, list):
        try:
            read_transcript(DataRow({"trace": trace}, "the transcript"), "trace")
        except InputError as error:  # it would make the whole file unreadable
            return TraceOutcome(example, problem="unreadable", detail=str(error))
    if isinstance(trace, str) and config.reject_leaks and task.leaks(trace, example):
        return TraceOutcome(example, problem="leaks the answer")
    return outcome
