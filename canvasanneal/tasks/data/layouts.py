"""A row's prompt and any reply: in one column, or as TRL, Alpaca and ShareGPT lay them out."""

from typing import NamedTuple

from canvasanneal.tasks.config import TaskConfig
from canvasanneal.tasks.data.chats import Message, read_messages, spelled, with_system_prompt
from canvasanneal.tasks.data.media import refuse_media
from canvasanneal.tasks.data.row import DataRow, field_key
from canvasanneal.tasks.data.transcripts import checked, first_reply

_ALPACA, _SHAREGPT = "instruction", "conversations"
_QUESTIONS = ("prompt", "question", "problem")
_PROMPTS = (*_QUESTIONS, "messages", _SHAREGPT, _ALPACA)
WORKED_COLUMNS = ("messages", _SHAREGPT, "completion")
"""The columns that may hold a transcript."""
NO_PROMPT: list[Message] = [{"role": "user", "content": ""}]
# A column that is only a part of its problem, and all the parts: Alpaca's or Dolly's, and SVAMP's.
_PARTS = {_ALPACA: (_ALPACA, "input", "context"), "question": ("body", "question")}


class Parts(NamedTuple):
    prompt: str | list[Message]
    reply: Message | None
    """The assistant's message that ends the row, if one does."""
    column: str
    """The column that holds the reply or the transcript."""
    transcript: list[Message] | None = None
    """In a task with tools, all that follows the prompt. There is then no `reply`."""
    taught_messages: int = 0
    """In other tasks, how many of the prompt's last messages are such a transcript's earlier ones."""


def read_prompt(row: DataRow, settings: TaskConfig) -> Parts:
    """The prompt and what the assistant makes of it. As in TRL, a `prompt`'s own turns are context."""
    is_observed = bool(settings.environment_factory)  # `reset` may then give all the user's words
    if is_observed and not settings.prompt_column and not row.has(*_PROMPTS):
        return Parts(NO_PROMPT, None, "prompt")
    if not settings.prompt_column and not is_observed and settings.data_version > 1:
        refuse_media(row)
    columns = _columns(row, settings)
    name = next((each for each in columns if each in _PARTS), columns[0])
    # With tools, a reply is the teacher's transcript, which is of use beside a gold answer too.
    has_gold = not settings.has_tools and (settings.rewards or row.lists(settings.answer_column or "answer"))
    reply_columns = ["completion", "output", "response"] if name == _ALPACA else ["completion"]
    replies = [] if has_gold else list(filter(row.has, reply_columns))
    if not has_gold and not replies and row.has("messages") and not settings.prompt_column:
        columns, name = ["messages"], "messages"  # beside a prompt, they hold the reply too

    messages = read_messages(row, name) if len(columns) == 1 else None
    has_context = name in (_ALPACA, _SHAREGPT) and settings.data_version > 1
    if messages is None:
        text = "\n\n".join(map(row.passage, [each for each in columns if each == name or row.has(each)]))
        if not replies and not (has_context and row.lists("system", "history")):
            return Parts(text, None, name)
        messages = [*(_history(row) if has_context else ()), {"role": "user", "content": text}]
    if has_context and (system := row.optional_text("system")):
        messages = with_system_prompt(messages, system)
    start = len(messages) if replies or name in _QUESTIONS else first_reply(messages)
    if replies:
        name = replies[0]
        messages += read_messages(row, name) or [{"role": "assistant", "content": row.text(name)}]
    while start < len(messages) and messages[start]["role"] != "assistant":
        start += 1
    if is_observed and messages[:start] and messages[start - 1]["role"] != "assistant":
        transcript = checked(row, name, messages[start:]) if messages[start:] else None
        return Parts(messages[:start], None, name, transcript)
    if settings.has_tools and messages[start:]:
        return Parts(*_parted(row, name, messages[:start]), name, checked(row, name, messages[start:]))
    prompt, reply = _parted(row, name, messages)
    taught = len(prompt[start:]) if settings.data_version > 1 else 0
    return Parts(prompt, reply, name, taught_messages=taught)


def _columns(row: DataRow, settings: TaskConfig) -> list[str]:
    """The columns that make up the prompt, in order."""
    named = settings.prompt_column
    if named and not row.lists(named) and row.lists(named.partition("+")[0]):
        return named.split("+")
    names = (named,) if named else _PROMPTS
    if not row.lists(*names):
        raise row.missing(names, "name the column of prompts with task.prompt_column")
    name = field_key(next(name for name in names if row.lists(name)))  # an empty prompt is not made up for
    parts = _PARTS.get(name, ()) if settings.data_version > 1 and isinstance(row.get(name), str) else ()
    others = {field_key(settings.answer_column), field_key(settings.trace_column)}
    return [part for part in parts if row.has(part) and part not in others] or [name]


def _history(row: DataRow) -> list[Message]:
    pairs = row.get("history") if row.has("history") else []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        raise row.error("history", 'a list of pairs such as ["Hello", "Hi"]')
    row.check_text("history", pairs)
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _parted(row: DataRow, name: str, messages: list[Message]) -> tuple[list[Message], Message | None]:
    reply = messages.pop() if messages[-1]["role"] == "assistant" else None
    is_asked = any(message["role"] == "user" and message["content"].strip() for message in messages)
    last = messages[-1] if is_asked else {"role": ""}
    if not (last["role"] == "tool" or (last["role"] == "user" and last["content"].strip())):
        raise row.error(
            name, "messages that end with the user's words or a tool's result, and at most one reply"
        )
    if reply and not spelled(reply).strip():
        raise row.error(name, "a last assistant message that is not empty")
    return messages, reply
