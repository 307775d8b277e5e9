"""The three models of a Tau2 run: ours as the agent, and the endpoints of the customer and the judge."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import openai
from pydantic import BaseModel, Field, ValidationError

from canvasanneal.endpoints import NO_KEY, connect, hide_key, read_key
from canvasanneal.errors import InputError
from canvasanneal.serving.chat import Chat, plain_completion
from canvasanneal.serving.config import Tau2Config
from canvasanneal.serving.protocol import ApiError, ChatRequest
from canvasanneal.tasks.answers.tool_calls import END_THINK

SILENCE = "..."

_MAX_ERRORS = 10  # failed calls, after which the harness ends a conversation and scores it 0
_GREETING = [{"role": "user", "content": "Hi."}]
_ANY_TOOL = {
    "type": "function",
    "function": {"name": "check_signal", "parameters": {"type": "object", "properties": {}}},
}


class Agent(Chat):
    """Our model. It fills in for an empty reply or an overflow, which the harness would leave unscored."""

    silences: Counter[str]

    async def complete(self, request: ChatRequest) -> dict[str, Any]:
        try:
            completion = await super().complete(request)
        except ApiError as error:
            if error.code != "context_length_exceeded":
                raise
            self.silences["overflows"] += 1
            return self._give_up()
        message = completion["choices"][0]["message"]
        if message["content"] == "":
            self.silences["empty_replies"] += 1
            message["content"] = SILENCE
        return completion

    def _give_up(self) -> dict[str, Any]:
        """A completion that fails the task at once, by calls to no tool, since an overflow never recovers."""
        function = {"name": "context_overflow", "arguments": "{}"}
        calls = [{"id": f"call_{i}", "type": "function", "function": function} for i in range(_MAX_ERRORS)]
        return plain_completion(self.name, SILENCE, tool_calls=calls)


@dataclass(frozen=True)
class Party:
    """A model at an OpenAI-compatible endpoint. `setting` names its address in messages."""

    setting: str
    url: str
    model: str
    key: str = field(default=NO_KEY, repr=False)

    @classmethod
    def customer(cls, config: Tau2Config) -> Self:
        if not (config.user_url and config.user_model):
            raise InputError(
                "set user_url and user_model to the OpenAI-compatible endpoint that plays the customer"
            )
        key = read_key("user_key_variable", config.user_key_variable) or NO_KEY
        customer = cls("user_url", config.user_url, config.user_model, key)
        tools = {"tools": [_ANY_TOOL], "tool_choice": "auto"} if "telecom" in config.domains else {}
        customer.greet(" with tools, which Telecom's customer calls" if tools else "", **tools)
        return customer

    @classmethod
    def judge(cls, config: Tau2Config, customer: Self) -> Self:
        """The judge. What is not set is the customer's, but that key goes to no other address."""
        key = read_key("judge_key_variable", config.judge_key_variable)
        model = config.judge_model or customer.model
        if config.judge_url:
            judge = cls("judge_url", config.judge_url, model, key or NO_KEY)
        else:
            judge = cls(customer.setting, customer.url, model, key or customer.key)
        if judge != customer:
            judge.greet(", the judge", temperature=0)
        return judge

    def ask(self, **request: Any) -> Any:
        with connect(openai.OpenAI, self.setting, self.url, self.key, timeout=120) as client:
            return client.chat.completions.create(**request | {"model": self.model})

    def greet(self, purpose: str = "", **request: Any) -> None:
        try:
            self.ask(messages=_GREETING, **request)
        except openai.OpenAIError as error:
            reason = hide_key(str(error), self.key)
            raise InputError(
                f"{self.setting} {self.url} does not answer as {self.model}{purpose}: {reason}"
            ) from None


class _Verdict(BaseModel):
    expectedOutcome: str
    reasoning: str
    metExpectation: bool


class _Verdicts(BaseModel):
    results: list[_Verdict] = Field(min_length=1)  # given none, the harness would pass the task


def relay_verdict(judge: Party, request: dict[str, Any]) -> dict[str, Any]:
    """The judge's verdict as bare JSON, with no fence or thought, which is all that the harness reads."""
    try:
        reply = judge.ask(messages=request["messages"], temperature=request.get("temperature", openai.omit))
    except openai.OpenAIError as error:
        raise ApiError(502, f"the judge {judge.model} failed: {hide_key(str(error), judge.key)}") from None
    choices = getattr(reply, "choices", None)  # the client passes on any body, unchecked
    text = hide_key(str(choices[0].message.content if choices else reply), judge.key)
    answer = text.rpartition(END_THINK)[2]
    try:
        verdicts = _Verdicts.model_validate_json(answer[answer.find("{") : answer.rfind("}") + 1])
    except ValidationError:
        raise ApiError(400, f"the judge {judge.model} gave no verdict: {answer[:200]}") from None
    return plain_completion(judge.model, verdicts.model_dump_json())
