"""A conversation as token ids, and a reply read back: the one way for training, evaluation and serving."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

from torch import Tensor

from canvasanneal.errors import InputError, require
from canvasanneal.models.tokenizer import Tokenizer
from canvasanneal.tasks.answers.replies import TAGS, Sampled
from canvasanneal.tasks.answers.tool_calls import END_THINK, THINK, parse_reply
from canvasanneal.tasks.base import Example, Task
from canvasanneal.tasks.config import CUSTOM
from canvasanneal.tasks.data.chats import (
    Message,
    as_plain_turns,
    spelled,
    thought_of,
    uses_tools,
    with_system_prompt,
)

SAMPLE_TOOL: Message = {
    "type": "function",
    "function": {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}}},
}
_OPEN_THOUGHT = re.compile(rf"{THINK}\s*\Z")
_EMPTY_THOUGHT = re.compile(rf"\A\s*{THINK}\s*{END_THINK}\s*")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: list[Message] | None = None
    begun: str = ""
    """The start of the reply, for the model to continue."""
    lists_tools: bool = False
    """Whether tools go into the user's turn, even where the chat template has a place for them."""

    @classmethod
    def of(cls, task: Task, example: Example) -> Self:
        own = task.of(example)
        return cls(own.conversation(example), own.offered_tools(example), own.begun(example), own.lists_tools)

    def posed(self, task: Task) -> Self:
        """The conversation as training would have it, with the user's last words as a problem of the task."""
        places = [place for place, message in enumerate(self.messages) if message["role"] == "user"]
        if not places:
            return self
        messages, example = list(self.messages), Example(self.messages[places[-1]]["content"], None)
        own = task.of(example)
        *opening, problem = own.conversation(example)
        is_own = own.name == CUSTOM or own.settings.has_tools
        if is_own or not (self.tools or own.lists_tools):  # else tools bring their instructions
            messages[places[-1]] = messages[places[-1]] | problem
        if [message["role"] for message in opening] == ["system"]:
            return replace(self, messages=with_system_prompt(messages, opening[0]["content"]))
        return replace(self, messages=opening + messages)


class Opening(NamedTuple):
    """The part of a reply that its prompt already holds."""

    thought: str = ""
    """The <think> with which some chat templates end."""
    begun: str = ""

    @property
    def text(self) -> str:
        return self.thought + self.begun

    def rest(self, reply: str) -> str:
        """What the model has to write for the reply, or for a trace, to be whole."""
        return _after(self.begun, _after(self.thought, reply)) if reply else reply


class Prompt(NamedTuple):
    ids: Tensor
    opening: Opening


def encode_prompts(tokenizer: Tokenizer, conversations: Sequence[Conversation]) -> list[Prompt]:
    texts, openings = zip(*(render(tokenizer, each) for each in conversations), strict=True)
    return list(map(Prompt, tokenizer.encode_rendered(texts), openings))


def render(tokenizer: Tokenizer, conversation: Conversation) -> tuple[str, Opening]:
    """The prompt as text for `Tokenizer.encode_rendered`, and what it holds of the reply."""
    text = tokenizer.render(*as_shown(tokenizer, conversation))
    thought = opening_of(text).thought
    begun = _after(thought, conversation.begun) if conversation.begun else ""
    return text + tokenizer.escaped(begun), Opening(thought, begun)


def encode_text(tokenizer: Tokenizer, text: str, starts: bool | None = None) -> Tensor:
    """The ids of a text that `render` gave, or of a document, after a start token unless `starts` is False.

    In a document, a special token that is spelled out stays text, unless it is that start token.
    """
    if not tokenizer.is_rendered(text):
        start = tokenizer.start_text(insists=bool(starts))
        has_start = bool(start) and text.startswith(start)
        text = start * (has_start or starts is not False) + tokenizer.escaped(text.removeprefix(start))
    return tokenizer.encode_rendered([text])[0]


def opening_of(prompt: str) -> Opening:
    """The start of the reply that a rendered prompt already holds."""
    return Opening(found[0] if (found := _OPEN_THOUGHT.search(prompt[-100:])) else "")


def needs_template(tokenizer: Tokenizer, conversation: Conversation, reply: Message) -> bool:
    """Whether a reply has calls or a thought, for which the chat template has a form of its own."""
    if reply.get("tool_calls"):
        return not conversation.lists_tools and takes_tools(tokenizer)
    return bool(thought_of(reply)) and _shows_thoughts(tokenizer)


def encode_reply(tokenizer: Tokenizer, conversation: Conversation, reply: Message, target: str) -> Tensor:
    """The ids of `target`, the reply in plain spelling, as the chat template writes it after the prompt."""
    words = target.removesuffix(spelled({**reply, "content": ""})).removesuffix("\n")
    thought, closed, said = words.partition(END_THINK)
    message = {key: reply[key] for key in ("role", "tool_calls") if key in reply} | {"content": words}
    is_apart = bool(closed) and thought.startswith(THINK)
    if is_apart:
        message |= {"content": said.lstrip("\n"), "reasoning_content": thought.removeprefix(THINK).strip()}

    prompt, opening = render(tokenizer, conversation)
    prompt = prompt.removesuffix(opening.thought)
    messages, tools = as_shown(tokenizer, conversation)
    whole = tokenizer.render([*messages, message], tools, opens_reply=False)
    require(
        whole.startswith(prompt),
        "the model's chat template rewrites a prompt once it has a reply, so the two cannot be parted",
    )
    text = whole.removeprefix(prompt)
    if is_apart and not _shows_thoughts(tokenizer):
        text = f"{tokenizer.escaped(thought)}{END_THINK}\n{_EMPTY_THOUGHT.sub('', text)}"
    [ids] = tokenizer.encode_rendered([opening.rest(text)])
    return ids[: tokenizer.end(ids.tolist())]


def read_reply(tokenizer: Tokenizer, opening: str, tokens: Sequence[int], given: int = 0) -> Sampled:
    """The whole reply, up to its end token. The teacher wrote the first `given` tokens."""
    before = tokenizer.encode(opening[-100:]).tolist() if opening else []
    text, teacher = (opening + tokenizer.decode(part, before) for part in (tokens, tokens[:given]))
    return Sampled(text, tokenizer.end(tokens) == len(tokens), len(teacher) if given else 0)


@lru_cache(maxsize=1)
def has_readable_calls(tokenizer: Tokenizer) -> bool:
    """Whether the chat template writes a call in a form that `parse_reply` reads."""
    return bool(parse_reply((_call_form(tokenizer) or "").rpartition("?")[2]).calls)


def as_shown(
    tokenizer: Tokenizer, conversation: Conversation
) -> tuple[Sequence[Message], list[Message] | None]:
    """The messages and tools that the chat template is given."""
    messages, tools = conversation.messages, conversation.tools
    if (tools or uses_tools(messages)) and (conversation.lists_tools or not takes_tools(tokenizer)):
        return as_plain_turns(messages, tools), None
    return messages, tools


def _after(opening: str, text: str) -> str:
    """The text that follows `opening`, without any repeat of it or of the tag that it leaves open."""
    if not opening.strip():
        return text
    if repeated := re.match(r"\s*" + r"\s*".join(map(re.escape, opening.split())), text):
        return text[repeated.end() :].lstrip() if opening[-1].isspace() else text[repeated.end() :]
    for tag, closing in ((THINK, END_THINK), TAGS[:2]):
        if opening.rfind(tag) > opening.rfind(closing) and text.startswith(tag):
            return text.removeprefix(tag)
    return f"{END_THINK}\n\n{text}" if _OPEN_THOUGHT.search(opening) else text


@lru_cache(maxsize=1)
def takes_tools(tokenizer: Tokenizer) -> bool:
    if (form := _call_form(tokenizer)) is None:
        logger.warning("The model's chat template has no place for tools, so they are written into its turns")
    return form is not None


def _call_form(tokenizer: Tokenizer) -> str | None:
    """A sample of tool use under the chat template, or None if that has no place for some part of it."""
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
    messages: list[Message] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "!", "tool_call_id": call["id"], "name": "f"},
    ]
    try:
        return tokenizer.render(messages, [SAMPLE_TOOL])
    except InputError:
        return None


@lru_cache(maxsize=1)
def _shows_thoughts(tokenizer: Tokenizer) -> bool:
    reply = {"role": "assistant", "content": "!", "reasoning_content": "a thought"}
    return "a thought" in tokenizer.render([{"role": "user", "content": "?"}, reply], opens_reply=False)
