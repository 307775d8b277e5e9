"""A teacher behind an endpoint that plays a task's episodes, with its real tools and under its limits."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import openai

from canvasanneal.endpoints import hide_key
from canvasanneal.tasks.answers.tool_calls import CALL, END_CALL, Reply, parse_reply
from canvasanneal.tasks.base import Example
from canvasanneal.tasks.data.chats import Message, as_plain_turns, uses_tools
from canvasanneal.tasks.data.transcripts import whole_text, with_observation
from canvasanneal.tasks.environments.hosts import Host
from canvasanneal.tasks.environments.remote import Lost, Request
from canvasanneal.tasks.environments.transcript import Transcript, as_message, observed
from canvasanneal.tasks.rewards.grading import Grader
from canvasanneal.teacher.config import TeacherConfig
from canvasanneal.teacher.endpoint import Endpoint
from canvasanneal.teacher.replies import TraceOutcome, has_ended, vetted


class _Failed(Exception):
    """An episode gives no transcript. The arguments are the problem and any detail."""


class Recorder(Endpoint):
    """Keeps the transcripts that end in an answer and are graded as right."""

    def __init__(self, grader: Grader, config: TeacherConfig, count_tokens: Callable[[str], int]) -> None:
        super().__init__(grader.task, config)
        self._grader, self._count_tokens = grader, count_tokens

    async def _try(
        self, client: openai.AsyncOpenAI, example: Example, limit: int | None, spent: Counter[str]
    ) -> TraceOutcome:
        host, record, is_sound = self._grader.environments.open(example), Transcript(), False
        try:
            record.observation = self._task.added(example, await _answer(host.reset(example, example.seed)))
            turns = await self._converse(client, example, host, record, limit, spent)
            outcome = await self._graded(example, host, record, turns)
            is_sound = True
        except _Failed as failure:
            outcome, is_sound = TraceOutcome(example, None, *failure.args), True
        except Lost as fault:
            outcome = TraceOutcome(example, problem="lost", detail=str(fault))
        finally:
            host.release() if is_sound else host.end()
        return vetted(self._task, outcome, self._config)

    async def _converse(
        self,
        client: openai.AsyncOpenAI,
        example: Example,
        host: Host,
        record: Transcript,
        limit: int | None,
        spent: Counter[str],
    ) -> list[Message]:
        """The turns to store. `record` gets them too, spelled as a student's are."""
        settings, tools = self._task.settings, self._task.offered_tools(example)
        sent = observed(self._task.conversation(example), record.observation)
        sent = as_plain_turns(sent, None) if uses_tools(sent) else sent  # the data's calls may lack ids
        turns: list[Message] = []
        tokens = self._count_tokens(record.observation)
        while tokens <= settings.max_episode_tokens:
            completion = await self._ask(client, sent, limit, spent, tools)
            reply, received = self._reply(completion)
            turns.append(as_message(reply))
            record.messages.append({"role": "assistant", "content": (text := whole_text(turns[-1]))})
            if not reply.calls:
                return turns
            if record.turns - 1 == settings.max_tool_calling_iterations:
                raise _Failed("over the limits", "task.max_tool_calling_iterations")

            results = await _answer(host.call(reply.calls))
            turns += [result.message for result in results]
            record.add_results(results)
            sent += _exchange(reply, received, [result.content for result in results], record.turns)
            tokens += sum(map(self._count_tokens, (text, *(result.content for result in results))))
        raise _Failed("over the limits", "task.max_episode_tokens")

    def _reply(self, completion: Any) -> tuple[Reply, Message]:
        """The teacher's turn, read as a student's would be, and its message as it came."""
        said = self._said(completion)
        if said.refusal or said.ending == "content_filter":
            raise _Failed("refused", said.refusal)
        if said.ending and said.ending != "tool_calls" and not has_ended(said.ending):
            cause = "raise teacher.max_tokens" if said.ending == "length" else f"finish_reason {said.ending}"
            raise _Failed("cut off", cause)
        received = said.message.to_dict(warnings=False) if said.message else {}
        text = said.content + hide_key("".join(map(_spelled, received.get("tool_calls") or ())), self._key)
        if (reply := parse_reply(text)).malformed:
            raise _Failed("malformed call", reply.text)
        if not (reply.text or reply.calls):
            raise _Failed("empty")
        return Reply(reply.thought or said.thought.strip(), reply.text, reply.calls), received

    async def _graded(
        self, example: Example, host: Host, record: Transcript, turns: list[Message]
    ) -> TraceOutcome:
        if self._task.offer(example).has_reward:
            record.rewards = await _answer(host.reward())
        if self._task.settings.environment_factory:
            record.environment = host.environment()
        grading = self._grader.submit([record.messages[-1]["content"]], [example], transcripts=[record])
        [grade] = await asyncio.wrap_future(grading)
        if not grade.judged:
            raise _Failed("not graded", grade.error or "")
        if not grade.correct:
            raise _Failed("did not succeed", f"reward {grade.total:g}")
        return TraceOutcome(example, with_observation(turns, record.observation))


async def _answer(request: Request) -> Any:
    return await asyncio.to_thread(request.result)


def _spelled(call: Message) -> str:
    """An endpoint's call as a block for `parse_reply`. Its arguments are JSON text, which may be broken."""
    function = call.get("function") or {}
    arguments = function.get("arguments") or "{}"
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return f'{CALL}{{"name": {json.dumps(function.get("name"))}, "arguments": {arguments}}}{END_CALL}'


def _exchange(reply: Reply, received: Message, results: list[str], turn: int) -> list[Message]:
    """A turn and its results in OpenAI's form. Other fields go back as they came: some sign the thoughts."""
    own = received.get("tool_calls") or ()
    calls = [
        {
            **(given := own[place] if len(own) == len(reply.calls) else {}),
            "id": given.get("id") or f"c{turn:04}{place:04}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for place, call in enumerate(reply.calls)
    ]
    kept = {name: value for name, value in received.items() if value}
    answers = [
        {"role": "tool", "tool_call_id": call["id"], "content": result}
        for call, result in zip(calls, results, strict=True)
    ]
    return [kept | {"role": "assistant", "content": reply.text, "tool_calls": calls}, *answers]
