"""The HTTP side: routes, limits and the token."""

import asyncio
import codecs
import secrets
from collections.abc import Coroutine
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from batchicl.cli.output import OutputColumns
from batchicl.cli.serving.batcher import Answers, Batcher, QueueFullError
from batchicl.utils.hashing import digest_of

MAX_TEXTS, MAX_BYTES = 1_024, 4 * 2**20
# Each takes 60 bytes once it is parsed, from 3 in the body.
MAX_BRACKETS = 250_000
# A client that stalls within its body would hold up a shutdown.
STALL_SECONDS = 10
# After SIGTERM, how long accepted requests may still take.
SHUTDOWN_SECONDS = 600


class Body(BaseModel):
    """Each text is a string; or for several fields, an object or a list."""

    texts: list[str | dict[str, Any] | list[str]]


def application(output: OutputColumns, capacity: int, token: str | None, name: str = "") -> FastAPI:
    app, batcher, task = FastAPI(title="batchicl", redoc_url=None), Batcher(output, capacity), output.predictor.task
    most_texts, classes = min(MAX_TEXTS, capacity), task.class_array().tolist()
    about = {"model": name, "kind": task.kind.name, "classes": classes, "version": digest_of(task.identity())}

    async def authorised(given: Any = Depends(HTTPBearer())) -> None:  # noqa: B008
        if not secrets.compare_digest(given.credentials.encode(), str(token).encode()):
            raise HTTPException(401, "The bearer token is wrong.", {"WWW-Authenticate": "Bearer"})

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "waiting": batcher.waiting, **about}

    # The body is read here, and not by FastAPI, so that the token and the size are checked first.
    @app.post(
        f"/{task.kind.method}",
        dependencies=[Depends(authorised)] if token else [],
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": Body.model_json_schema()}}}},
    )
    async def answer(request: Request) -> JSONResponse:
        """An object for each text, with the columns that the command would add."""
        given = await json_body(request)
        # Validating with `Body` would build an error for every bad item, which for a large body takes gigabytes.
        if not isinstance(given, dict) or list(given) != ["texts"] or not isinstance(given["texts"], list):
            raise HTTPException(422, 'Send {"texts": [...]}, with no other key.')
        if len(given["texts"]) > most_texts:
            raise HTTPException(413, f"A request may have {most_texts:,} texts.")
        if not all(isinstance(text, str | dict | list) for text in given["texts"]):
            raise HTTPException(422, "Each text is a string; or for several fields, an object or a list.")
        try:
            texts = task.read_texts(given["texts"])
        except ValueError as error:
            raise HTTPException(422, f"{error!s:.300}") from None
        try:
            return JSONResponse({"answers": await _while_connected(request, batcher(texts))})
        except QueueFullError:
            raise HTTPException(503, "The queue is full. Try again.", {"Retry-After": "1"}) from None
        except RuntimeError as error:
            raise HTTPException(500, f"The model failed on this request, with {error}.") from None

    return app


async def _while_connected(request: Request, work: Coroutine[Any, Any, Answers]) -> Answers:
    """Starlette does not cancel a handler whose client has left. After the body, the only message is that it has."""
    answers, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answers, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answers.done():
            raise HTTPException(400, "The client has left.")
        return answers.result()
    finally:
        answers.cancel()
        leaving.cancel()


async def json_body(request: Request) -> Any:
    body, too_large = bytearray(), HTTPException(413, f"A request may have {MAX_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(STALL_SECONDS) as timeout:
            async for chunk in request.stream():
                body += chunk
                timeout.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                if len(body) > MAX_BYTES:
                    raise too_large
    except (ClientDisconnect, TimeoutError):
        raise HTTPException(408, "The request broke off.") from None
    if body.count(b"{") + body.count(b"[") > MAX_BRACKETS:
        raise HTTPException(413, f"A request may have {MAX_BRACKETS:,} opening brackets.")
    try:
        return from_json(bytes(body).removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise HTTPException(422, f"The body is not JSON: {error}.") from None
