"""An episode as token ids, which are only ever appended: a prompt, a reply, its end token, what follows, ...

Each piece is cut from a short exchange of its own. Rendering the history again would cost ever more, and
would change it: some templates drop earlier thoughts, and a sampled text has more than one spelling in ids.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from canvasanneal.conversation import (
    SAMPLE_TOOL,
    Conversation,
    Prompt,
    as_shown,
    encode_prompts,
    encode_reply,
    has_readable_calls,
    needs_template,
    opening_of,
    render,
    takes_tools,
)
from canvasanneal.errors import require
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.data.chats import Message, template_call, uses_tools
from canvasanneal.tasks.data.transcripts import exchanges, whole_text
from canvasanneal.tasks.environments.transcript import observed

_MARK = "Zq7xKw3vJp9"  # plain letters, which no template escapes or trims


class Turn(NamedTuple):
    message: Message
    """The assistant's message."""
    reply: Tensor
    """Its ids, after the opening that the context holds and without the end token."""
    following: Prompt | None
    """What comes after the end token, as `encode_results` gives it; None if the transcript has nothing."""


def for_episode(tokenizer: Tokenizer, conversation: Conversation) -> Conversation:
    """The conversation as an episode poses it: in the plain spelling, unless the template's calls parse."""
    return replace(conversation, lists_tools=conversation.lists_tools or not has_readable_calls(tokenizer))


def conversation_of(tokenizer: Tokenizer, task: Task, example: Example) -> Conversation:
    """The example's conversation: as an episode poses it, if its task has tools."""
    conversation = Conversation.of(task, example)
    return for_episode(tokenizer, conversation) if task.of(example).settings.has_tools else conversation


def encode_observed(tokenizer: Tokenizer, conversation: Conversation, observation: str) -> Prompt:
    """An episode's first prompt, with what its environment's `reset` returned."""
    whole = replace(conversation, messages=observed(conversation.messages, observation))
    return encode_prompts(tokenizer, [whole])[0]


def encode_results(tokenizer: Tokenizer, conversation: Conversation, messages: Sequence[Message]) -> Prompt:
    """The ids after a reply's end token: tools' results or a user's words, and the next reply's opening.

    `conversation` is the episode's first prompt, and `messages` are only those since the last reply.
    """
    shown, tools = as_shown(tokenizer, _stand_in(tokenizer, conversation, messages))
    # The check for lost parts would take a blank result that the template trims for one that it leaves out.
    text = tokenizer.render(shown, tools, is_checked=False)
    _, marked, after = text.partition(_MARK)
    [ids] = tokenizer.encode_rendered([after])
    end = tokenizer.end(ids.tolist())
    # A model without a template has no end token there. In a template's form, the call's rest comes first.
    is_ended = end < len(ids) and (uses_tools(shown) or not tokenizer.decode(ids[:end]).strip())
    require(
        marked and (is_ended or not uses_tools(shown)),
        "the model's chat template puts no end token after a reply, so its turns cannot be parted",
    )
    return Prompt(ids[end + 1 :] if is_ended else ids, opening_of(text))


def encode_turns(
    tokenizer: Tokenizer, conversation: Conversation, transcript: Sequence[Message], last: str | None = None
) -> list[Turn]:
    """Each assistant's turn of a transcript that follows the prompt. `last` replaces the last one's text."""
    turns, before, parts = [], conversation, exchanges(transcript)
    for place, (message, following) in enumerate(parts, 1):
        text = last if last is not None and place == len(parts) else whole_text(message)
        if needs_template(tokenizer, before, message):
            reply = encode_reply(tokenizer, before, message, text)
        else:
            reply = tokenizer.encode(render(tokenizer, before)[1].rest(text))
        turns.append(
            Turn(message, reply, encode_results(tokenizer, conversation, following) if following else None)
        )
        speakers = following or [{"role": "tool", "name": "f"}]  # the results that a replay will give
        before = _stand_in(tokenizer, conversation, [{**each, "content": "?"} for each in speakers])
    return turns


def _stand_in(tokenizer: Tokenizer, conversation: Conversation, messages: Sequence[Message]) -> Conversation:
    """A short conversation that ends with `messages`, after a reply that ends with the mark.

    The system prompt stays, since some templates read from it how a reply is to open.
    """
    said = [
        {"tool_call_id": f"call{place:05}", **each} if each["role"] == "tool" else each
        for place, each in enumerate(messages)
    ]
    results = [each for each in said if each["role"] == "tool"]
    calls = [template_call(each["tool_call_id"], each.get("name", "f"), {"a": _MARK}) for each in results]
    is_native = calls and not conversation.lists_tools and takes_tools(tokenizer)
    reply = {"content": "", "tool_calls": calls} if is_native else {"content": _MARK}
    system = [each for each in conversation.messages[:1] if each["role"] == "system"]
    exchange = [*system, {"role": "user", "content": "?"}, {"role": "assistant", **reply}, *said]
    return Conversation(exchange, conversation.tools and [SAMPLE_TOOL], lists_tools=conversation.lists_tools)
