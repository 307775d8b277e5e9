"""The HTTP layer: routes, the API key, size limits and clients that leave."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, aclosing
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from canvasanneal.serving.chat import Chat
from canvasanneal.serving.protocol import ApiError, ChatRequest


def empty_app(**options: Any) -> FastAPI:
    """An app with no routes yet, whose errors have OpenAI's form."""
    app = FastAPI(openapi_url=None, **options)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


def create_app(chat: Chat, max_request_bytes: int, api_key: str | None = None) -> FastAPI:
    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), api_key.encode())
        ):
            raise ApiError(401, "send this server's API key as a bearer token", "invalid_api_key")

    app = empty_app(dependencies=[Depends(authorize)])
    listed = {"id": chat.name, "object": "model", "created": chat.created, "owned_by": "canvasanneal"}

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [listed]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in (chat.name, ""):
            raise ApiError(404, f"this server's only model is {chat.name}", "model_not_found", "model")
        return JSONResponse(listed) if name else await models()

    @app.post("/v1/chat/completions")
    async def completions(
        request: Request, cleanup: Annotated[AsyncExitStack, Depends(_cleanup)]
    ) -> Response:
        asked = ChatRequest.parse(await _read_body(request, max_request_bytes))
        if not asked.stream:
            return JSONResponse(await _while_connected(request, chat.complete(asked)))
        chunks = await cleanup.enter_async_context(aclosing(chat.stream(asked)))
        first = await anext(chunks)  # a refusal comes before this, while it can still set the status
        return StreamingResponse(_events(first, chunks), media_type="text/event-stream")

    return app


async def _cleanup() -> AsyncIterator[AsyncExitStack]:
    """An exit stack that is unwound once the response has ended, however it ended."""
    async with AsyncExitStack() as stack:
        yield stack


async def _read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise ApiError(413, f"a request may have {limit:,} bytes", "request_too_large")
    return bytes(body)


async def _while_connected(request: Request, work: Coroutine[Any, Any, dict[str, Any]]) -> dict[str, Any]:
    # With the body read, the only message still to come is the disconnection.
    answer, left = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        left.cancel()


async def _events(first: dict[str, Any], chunks: AsyncIterator[dict[str, Any]]) -> AsyncIterator[str]:
    yield f"data: {json.dumps(first)}\n\n"
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except ApiError as error:
        yield f"data: {json.dumps(error.body)}\n\n"
    yield "data: [DONE]\n\n"


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{error.detail}; try POST /v1/chat/completions or GET /v1/models"
        )
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "the client left")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; its log says why")
    return JSONResponse(error.body, error.status, {"retry-after": "1"} if error.status == 429 else None)
