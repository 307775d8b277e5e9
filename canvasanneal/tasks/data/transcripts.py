"""A transcript: the messages that follow a prompt, from the assistant's first turn on."""

from collections.abc import Sequence

from canvasanneal.tasks.answers.tool_calls import END_THINK, THINK
from canvasanneal.tasks.data.chats import Message, read_messages, spelled, thought_of
from canvasanneal.tasks.data.row import DataRow


def read_transcript(row: DataRow, name: str) -> list[Message] | None:
    """A field's transcript, or None if it is empty or holds text.

    If it begins with a prompt, only the user's last words in that are kept, for `parted_observation`.
    """
    if not row.has(name) or (messages := read_messages(row, name)) is None:
        return None
    start = 0 if messages[0]["role"] == "assistant" else first_reply(messages)
    asked = [message for message in messages[:start] if message["role"] == "user"]
    return asked[-1:] + checked(row, name, messages[start:])


def with_observation(transcript: list[Message], observation: str) -> list[Message]:
    """A transcript as it is stored: after what its environment's `reset` returned, as the user's words."""
    return [{"role": "user", "content": observation}] * bool(observation) + transcript


def parted_observation(stored: list[Message]) -> tuple[list[Message], str]:
    """The two arguments of `with_observation`."""
    return (stored[1:], stored[0]["content"]) if stored[0]["role"] == "user" else (stored, "")


def checked(row: DataRow, name: str, transcript: list[Message]) -> list[Message]:
    """The transcript, unless it has no turn to learn from, or an empty one."""
    if not transcript or transcript[0]["role"] != "assistant":
        raise row.error(name, "a transcript with a message of the assistant's after the prompt")
    if not all(whole_text(reply).strip() for reply, _ in exchanges(transcript)):
        raise row.error(name, "assistant messages that are not empty")
    return transcript


def first_reply(messages: Sequence[Message]) -> int:
    """The place of the assistant's first turn after the user's first words, or the length if it has none."""
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if "user" in roles else len(roles)
    return roles.index("assistant", asked) if "assistant" in roles[asked:] else len(roles)


def exchanges(transcript: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Each assistant's turn, and the messages up to its next.

    Its messages in a row are one turn, except that a call ends a turn where the transcript has no results.
    """
    has_results = any(message["role"] == "tool" for message in transcript)
    parts: list[tuple[Message, list[Message]]] = []
    for message in transcript:
        if message["role"] != "assistant":
            parts[-1][1].append(message)
        elif parts and not parts[-1][1] and (has_results or not parts[-1][0].get("tool_calls")):
            parts[-1] = _joined(parts[-1][0], message), []
        else:
            parts.append((message, []))
    return parts


def whole_text(reply: Message) -> str:
    """An assistant's message in the plain spelling, after the thought that it keeps beside its content."""
    thought = "" if END_THINK in reply["content"] else thought_of(reply)
    return f"{THINK}\n{thought}\n{END_THINK}\n{spelled(reply)}" if thought else spelled(reply)


def _joined(first: Message, second: Message) -> Message:
    message = first | second | {"content": "\n".join(filter(None, (first["content"], second["content"])))}
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
