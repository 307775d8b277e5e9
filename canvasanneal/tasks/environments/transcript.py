"""What happened in an episode, for its rewards and its logs."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

from canvasanneal.tasks.answers.tool_calls import Reply, parse_reply
from canvasanneal.tasks.data.chats import Message, template_call
from canvasanneal.tasks.data.transcripts import with_observation

Ending = Literal["answered", "cut_off", "malformed", "max_iterations", "max_tokens", "lost"]


class Result(NamedTuple):
    name: str
    content: str
    failed: bool
    is_list: bool

    @property
    def message(self) -> Message:
        return {"role": "tool", "name": self.name, "content": self.content}


@dataclass
class Transcript:
    observation: str = ""
    """What the environment's `reset` added to the prompt."""
    messages: list[Message] = field(default_factory=list)
    """The turns after the prompt. The assistant's are as it wrote them, with their calls spelled out."""
    ending: Ending = "answered"
    calls: int = 0
    failed_calls: int = 0
    """Calls that raised, named no tool, did not parse, hung or crashed."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The value of the environment's `get_reward`, under its class's name."""
    error: str | None = None
    """Why the episode was lost, and has no reward."""
    environment: Any = None
    """The environment or its stand-in, while reward functions need it."""
    lists: list[int] = field(default_factory=list)
    """The places in `messages` of the results that were lists before they became text."""

    @classmethod
    def of_reply(cls, text: str) -> Self:
        return cls(messages=[{"role": "assistant", "content": str(text)}])

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    def add_results(self, results: Sequence[Result]) -> None:
        self.lists += [place for place, result in enumerate(results, len(self.messages)) if result.is_list]
        self.messages += [result.message for result in results]

    def logged(self) -> dict[str, Any]:
        """The fields that a logged sample or an evaluation's reply gains."""
        counts = {"tool_calls": self.calls, "failed_calls": self.failed_calls}
        return {
            "transcript": with_observation(self.messages, self.observation),
            "ending": self.ending,
            **counts,
        }

    def as_completion(self) -> list[Message]:
        """The messages as TRL gives them to a reward function, with the calls parsed and lists as lists."""
        messages = [
            as_message(parse_reply(each["content"])) if each["role"] == "assistant" else dict(each)
            for each in self.messages
        ]
        for place in self.lists:
            with suppress(ValueError, SyntaxError):  # a list of other things than literals stays text
                messages[place]["content"] = ast.literal_eval(messages[place]["content"])
        return messages


def observed(messages: Sequence[Message], observation: str) -> list[Message]:
    """A prompt with what `reset` returned, which TRL joins to the last message with nothing between."""
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + observation}]


def episode_metrics(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """The means for an episode, and the number that were lost. There are none without episodes."""
    if not transcripts:
        return {}
    return {
        "turns": fmean(each.turns for each in transcripts),
        "tool_calls": fmean(each.calls for each in transcripts),
        "failed_calls": fmean(each.failed_calls for each in transcripts),
        "lost_episodes": sum(each.ending == "lost" for each in transcripts),
    }


def as_message(reply: Reply) -> Message:
    """The assistant's message, with its thought and calls in fields of their own."""
    calls = [template_call(None, call.name, call.arguments) for call in reply.calls]
    parts = {"reasoning_content": reply.thought, "tool_calls": calls}
    return {"role": "assistant", "content": reply.text} | {name: each for name, each in parts.items() if each}
