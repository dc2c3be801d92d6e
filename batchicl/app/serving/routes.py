"""The HTTP side: routes, limits and the token."""

import asyncio
import codecs
import secrets
from collections.abc import Coroutine
from functools import lru_cache
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from batchicl.app.answering.columns import OutputColumns
from batchicl.app.serving.batcher import Answers, Batcher, QueueFullError
from batchicl.app.serving.corrections import Corrections
from batchicl.prediction.model import Model
from batchicl.task.task import Task
from batchicl.utils.hashing import digest_of

MAX_TEXTS = 1_024
MAX_BYTES = 4 * 2**20
# Each takes 60 bytes once it is parsed, from 3 in the body.
MAX_BRACKETS = 250_000
# A client that stalls within its body would hold up a shutdown.
STALL_SECONDS = 10


class Body(BaseModel):
    """Each text is a string; or for several fields, an object or a list."""

    texts: list[str | dict[str, Any] | list[str]]


def application(
    output: OutputColumns, capacity: int, token: str | None, name: str = "", corrections: Corrections | None = None
) -> FastAPI:
    app = FastAPI(title="batchicl", redoc_url=None)
    batcher = Batcher(output, capacity)
    task = output.predictor.task
    most_texts = min(MAX_TEXTS, capacity)

    @lru_cache(maxsize=1)
    def about(task: Task) -> dict[str, Any]:
        return {
            "model": name,
            "kind": task.kind.name,
            "classes": task.class_array().tolist(),
            "version": digest_of(task.identity()),
        }

    async def authorised(given: Any = Depends(HTTPBearer())) -> None:  # noqa: B008
        if not secrets.compare_digest(given.credentials.encode(), str(token).encode()):
            raise HTTPException(401, "The bearer token is wrong.", {"WWW-Authenticate": "Bearer"})

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "waiting": batcher.waiting, **about(batcher.output.predictor.task)}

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
        pending = corrections.pending if corrections else {}
        try:
            answers = await _while_connected(request, batcher(texts))
            return JSONResponse({"answers": corrections.overlaid(texts, answers, pending) if corrections else answers})
        except QueueFullError:
            raise HTTPException(503, "The queue is full. Try again.", {"Retry-After": "1"}) from None
        except RuntimeError as error:
            raise HTTPException(500, f"The model failed on this request, with {error}.") from None

    def replace_model(model: Model) -> None:
        batcher.output = OutputColumns(model, output.options)  # which sets the threshold first

    if corrections:
        corrections.learn_in_background(replace_model)
        app.include_router(_correcting(corrections), dependencies=[Depends(authorised)])
    return app


def _correcting(corrections: Corrections) -> APIRouter:
    router = APIRouter(prefix="/examples")

    async def applied(request: Request, needed: set[str], optional: set[str]) -> dict[str, int]:
        given = await json_body(request)
        if not (
            isinstance(given, dict)
            and needed <= set(given) <= needed | optional
            and all(isinstance(part, list) for part in given.values())
        ):
            raise HTTPException(422, f"Send an object with a list for each of {sorted(needed)}.")
        if max(map(len, given.values())) > MAX_TEXTS:
            raise HTTPException(413, f"A request may have {MAX_TEXTS:,} texts.")
        try:
            await asyncio.to_thread(corrections.apply, {"texts": given["texts"]} | given)
        except ValueError as error:
            raise HTTPException(422, f"{error!s:.500}") from None
        except OSError as error:
            raise HTTPException(
                507, f"The change was not made, since it could not be kept: {error.strerror}."
            ) from None
        return {"examples": len(corrections.task)}

    @router.get("")
    def examples() -> dict[str, Any]:
        """Each example's text and label."""
        return {"examples": corrections.listed()}

    @router.post("")
    async def add(request: Request) -> dict[str, int]:
        """Add examples, or relabel them: {"texts": [...], "labels": [...]}, and any "new_classes"."""
        return await applied(request, {"texts", "labels"}, {"new_classes"})

    @router.delete("")
    async def remove(request: Request) -> dict[str, int]:
        """Remove examples: {"texts": [...]}."""
        return await applied(request, {"texts"}, set())

    return router


async def _while_connected(request: Request, work: Coroutine[Any, Any, Answers]) -> Answers:
    """Starlette does not cancel a handler whose client has left. After the body, the only message is that it has."""
    answers = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answers, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answers.done():
            raise HTTPException(400, "The client has left.")
        return answers.result()
    finally:
        answers.cancel()
        leaving.cancel()


async def json_body(request: Request) -> Any:
    body = bytearray()
    too_large = HTTPException(413, f"A request may have {MAX_BYTES:,} bytes.")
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
