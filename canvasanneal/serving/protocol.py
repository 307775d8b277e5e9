"""OpenAI's chat request and error form, and a request as a conversation."""

import json
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, Json, ValidationError, model_validator

from canvasanneal.conversation import Conversation
from canvasanneal.errors import require
from canvasanneal.tasks.answers.tool_calls import CALL
from canvasanneal.tasks.data.chats import Message, template_call


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        refusal = "rate_limit_error" if status == 429 else "invalid_request_error"
        kind = "server_error" if status >= 500 else refusal
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Fields(BaseModel):
    """Clients write null for a field that they leave unset."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class _Part(BaseModel):
    type: Literal["text"]
    text: str


def _or_no_arguments(text: Any) -> Any:
    return "{}" if isinstance(text, str) and not text.strip() else text


class _PastFunction(_Fields):
    name: str
    arguments: Annotated[Json[dict[str, Any]], BeforeValidator(_or_no_arguments)] = {}


class _PastCall(BaseModel):
    id: str | None = None
    function: _PastFunction


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], BeforeValidator(_as_parts)] | None = None
    tool_calls: list[_PastCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.content is not None or self.role == "assistant", f"a {self.role} message needs content")
        return self

    def as_trained(self) -> Message:
        """The message in the form that a row of training data is read into."""
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = "".join(part.text for part in self.content or ())
        calls = [template_call(call.id, **dict(call.function)) for call in self.tool_calls or ()]
        return message | {"tool_calls": calls} if calls else message


def _results_in_call_order(messages: list[_Message]) -> list[_Message]:
    """The messages, with tool results in the order of their calls: the model sees no ids to pair them by."""
    ordered: list[_Message] = []
    places: dict[str | None, int] = {}
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_result:
            run.sort(key=lambda result: places.get(result.tool_call_id, len(places)))
        else:
            places = {call.id: place for place, call in enumerate(run[-1].tool_calls or ())}
        ordered += run
    return ordered


class _Function(BaseModel):
    name: str = Field(pattern=r"^[\w.:-]+$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    _written: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, fields: Any, validate: Any) -> Self:
        """A template shows a tool with all its keys, in the order in which they were written."""
        function = validate(fields)
        if isinstance(fields, dict):
            function._written = {name: value for name, value in fields.items() if value is not None}
        return function


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _Allowed(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _StreamOptions(_Fields):
    include_usage: bool = False


_Stop = Annotated[str, Field(min_length=1)]
_Stops = Annotated[list[_Stop], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)]

# Fields that do not bear on the answer.
_IGNORED = (
    *("model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# Fields that are not implemented, and the value of each that changes nothing.
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "typical_p": 1,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


class ChatRequest(_Fields, extra="allow"):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    n: int = Field(1, ge=1)
    stop: _Stops = Field([], max_length=4)
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(str(part) for part in first["loc"] if not str(part).startswith("literal["))
            raise ApiError(400, f"{param or 'request'}: {first['msg']}", param=param or None) from None
        for name, value in (request.model_extra or {}).items():
            if name not in _IGNORED and value != _NEUTRAL.get(name):
                neutral = f", or set it to {json.dumps(_NEUTRAL[name])}" if name in _NEUTRAL else ""
                message = f"{name} is not supported by this server; leave it out{neutral}"
                raise ApiError(400, message, "unsupported_parameter", name)
        return request

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.tool_choice in ("auto", "none") or self.offered, "tool_choice names no tool among tools")
        return self

    def draw_settings(self, vocabulary: int) -> dict[str, Any]:
        """The sampler's settings, None for the server's own. top_k < 1 is no limit; top_p 0 is greedy."""
        top_k = self.top_k
        if top_k is not None and not 1 <= top_k <= vocabulary:
            top_k = vocabulary
        top_k = 1 if self.top_p == 0 else top_k
        return {"temperature": self.temperature, "top_p": self.top_p or None, "top_k": top_k}

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def offered(self) -> list[_Function]:
        """The tools that this reply may call."""
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, _Tool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        if isinstance(self.tool_choice, _AllowedTools):
            names = {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
            return [function for function in functions if function.name in names]
        return [] if self.tool_choice == "none" else functions

    @property
    def opening(self) -> str:
        """The start of the reply, written for the model when a call is demanded."""
        if isinstance(self.tool_choice, _Tool):
            return f'{CALL}\n{{"name": "{self.tool_choice.function.name}", "arguments":'
        choice = self.tool_choice
        mode = choice.allowed_tools.mode if isinstance(choice, _AllowedTools) else choice
        return f"{CALL}\n" if mode == "required" else ""

    @property
    def prefill(self) -> str:
        """The assistant's own words at the end of the messages, which the reply continues."""
        last = self.messages[-1]
        goes_on = last.role == "assistant" and not last.tool_calls and len(self.messages) > 1
        return last.as_trained()["content"] if goes_on and not self.opening else ""

    def conversation(self, lists_tools: bool) -> Conversation:
        asked = self.messages[:-1] if self.prefill else self.messages
        messages = [message.as_trained() for message in _results_in_call_order(asked)]
        hidden = ("strict",) if lists_tools else ()  # some clients add it, and xLAM's tools have none
        shown = ({k: v for k, v in each._written.items() if k not in hidden} for each in self.offered)
        tools = [{"type": "function", "function": function} for function in shown]
        return Conversation(messages, tools or None, self.prefill or self.opening, lists_tools)
