"""OpenAI's chat request and error form, and a request as the turns that a model was trained on."""

from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, Json, ValidationError, model_validator

from canvasanneal.errors import require
from canvasanneal.tasks.answers.tool_calls import CALL, INSTRUCTIONS, ToolCall, render_calls, tool_prompt


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        kind = (
            "server_error"
            if status >= 500
            else "rate_limit_error"
            if status == 429
            else "invalid_request_error"
        )
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _PastFunction(BaseModel):
    name: str
    arguments: Json[dict[str, Any]]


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

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.content is not None or self.role == "assistant", f"a {self.role} message needs content")
        return self

    @property
    def speaker(self) -> str:
        return {"developer": "system", "tool": "user"}.get(self.role, self.role)

    @property
    def text(self) -> str:
        text = "".join(part.text for part in self.content or ())
        if self.role == "tool":
            return f"<tool_response>\n{text}\n</tool_response>"
        calls = (ToolCall(call.function.name, call.function.arguments) for call in self.tool_calls or ())
        return "\n".join(filter(None, (text, render_calls(calls))))


def _results_in_call_order(messages: list[_Message]) -> list[_Message]:
    """The API ties a result to its call by id, in any order. The model sees no ids, only the order."""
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


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool = False


class _PlainText(BaseModel):
    type: Literal["text"]


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class ChatRequest(BaseModel):
    """Fields not listed here, such as `model` and `user`, do not bear on the answer and are ignored."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    n: int = Field(1, ge=1)
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = Field(
        [], max_length=4
    )
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    # The sampler has none of these, so only the value that changes nothing is accepted.
    top_p: float = Field(1, ge=1, le=1)
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    logit_bias: dict[str, float] = Field({}, max_length=0)
    logprobs: Literal[False] = False
    functions: None = None
    modalities: list[Literal["text"]] = ["text"]
    web_search_options: None = None
    response_format: _PlainText | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(str(part) for part in first["loc"] if not str(part).startswith("literal["))
            raise ApiError(400, f"{param or 'request'}: {first['msg']}", param=param or None) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.tool_choice in ("auto", "none") or self.offered, "tool_choice names no tool among tools")
        return self

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def offered(self) -> list[_Function]:
        """The tools that this reply may call."""
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, _Tool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions

    @property
    def opening(self) -> str:
        """The start of the reply, written for the model when a call is demanded."""
        if isinstance(self.tool_choice, _Tool):
            return f'{CALL}\n{{"name": "{self.tool_choice.function.name}", "arguments":'
        return f"{CALL}\n" if self.tool_choice == "required" else ""

    def turns(self) -> list[dict[str, str]]:
        """System, user and assistant turns, which any chat template can show. Neighbours of a role merge."""
        turns = [
            {"role": speaker, "content": "\n".join(message.text for message in messages)}
            for speaker, messages in groupby(
                _results_in_call_order(self.messages), lambda message: message.speaker
            )
        ]
        if self.offered:
            first = int(turns[0]["role"] == "system")
            if first == len(turns) or turns[first]["role"] != "user":  # an agent may speak first
                turns.insert(first, {"role": "user", "content": ""})
            tools = [function.model_dump(exclude_none=True) for function in self.offered]
            turns[first]["content"] = f"{INSTRUCTIONS}\n\n{tool_prompt(tools, turns[first]['content'])}"
        return turns
