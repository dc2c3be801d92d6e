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
from batchicl.task.template import Fields
from batchicl.utils.hashing import digest_of

# These limits are rough choices, which bound the memory and the time that one request can take.

# A request may have this many texts, and this many bytes.
MAX_TEXTS = 1_024
MAX_BYTES = 4 * 2**20
# An empty list or object takes 3 bytes in a body, and 60 once it is parsed, so their number is limited too.
MAX_BRACKETS = 250_000
# A client that stalls within its body would hold up a shutdown.
STALL_SECONDS = 10
# An error's message may quote the request, so it is cut to one of these lengths.
MESSAGE_CHARACTERS = 300
CORRECTION_MESSAGE_CHARACTERS = 500


class Body(BaseModel):
    """The body of a request, for the API's schema.

    Each text is a string; or for several fields, an object or a list.
    """

    texts: list[str | dict[str, Any] | list[str]]


def application(
    output: OutputColumns, capacity: int, token: str | None, name: str = "", corrections: Corrections | None = None
) -> FastAPI:
    """Return the application that serves a model, under the `name` that /health reports.

    At most `capacity` texts may wait. With a `token`, answers need it as a bearer token. With `corrections`, the
    examples can be listed and changed at /examples.
    """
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
        """Return an object for each text, with the columns that the command would add."""
        texts = _read_texts(await json_body(request), task, most_texts)
        # These are taken now, since a correction may be learned after the old model has begun on this request.
        pending = corrections.pending if corrections else {}
        try:
            answers = await _while_connected(request, batcher(texts))
            if corrections:
                answers = corrections.overlaid(texts, answers, pending)
            return JSONResponse({"answers": answers})
        except QueueFullError:
            raise HTTPException(503, "The queue is full. Try again.", {"Retry-After": "1"}) from None
        except RuntimeError as error:
            raise HTTPException(500, f"The model failed on this request, with {error}.") from None

    def replace_model(model: Model) -> None:
        batcher.output = OutputColumns(model, output.options)  # which sets the threshold first

    if corrections:
        corrections.learn_in_background(replace_model)
        app.include_router(_example_routes(corrections), dependencies=[Depends(authorised)])
    return app


def _read_texts(given: Any, task: Task, most_texts: int) -> list[Fields]:
    """Check a request's parsed body, and return its texts."""
    # Validating with `Body` would build an error for every bad item, which for a large body takes gigabytes.
    if not isinstance(given, dict) or list(given) != ["texts"] or not isinstance(given["texts"], list):
        raise HTTPException(422, 'Send {"texts": [...]}, with no other key.')
    if len(given["texts"]) > most_texts:
        raise HTTPException(413, f"A request may have {most_texts:,} texts.")
    if not all(isinstance(text, str | dict | list) for text in given["texts"]):
        raise HTTPException(422, "Each text is a string; or for several fields, an object or a list.")
    try:
        return task.read_texts(given["texts"])
    except ValueError as error:
        raise HTTPException(422, str(error)[:MESSAGE_CHARACTERS]) from None


def _example_routes(corrections: Corrections) -> APIRouter:
    """Return the routes that list, add and remove examples."""
    router = APIRouter(prefix="/examples")

    async def applied(request: Request, needed: set[str], optional: set[str]) -> dict[str, int]:
        given = await json_body(request)
        has_right_keys = isinstance(given, dict) and needed <= set(given) <= needed | optional
        if not (has_right_keys and all(isinstance(part, list) for part in given.values())):
            raise HTTPException(422, f"Send an object with a list for each of {sorted(needed)}.")
        if max(map(len, given.values())) > MAX_TEXTS:
            raise HTTPException(413, f"A request may have {MAX_TEXTS:,} texts.")
        try:
            await asyncio.to_thread(corrections.apply, {"texts": given["texts"]} | given)
        except ValueError as error:
            raise HTTPException(422, str(error)[:CORRECTION_MESSAGE_CHARACTERS]) from None
        except OSError as error:
            raise HTTPException(
                507, f"The change was not made, since it could not be kept: {error.strerror}."
            ) from None
        return {"examples": len(corrections.task)}

    @router.get("")
    def examples() -> dict[str, Any]:
        """List each example's text, its label, and the label's source."""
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
    """Wait for the `work`, but cancel it if the client leaves.

    Starlette does not cancel a handler whose client has left. After the body, the only message that can come from the
    client is that it has left.
    """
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
    """Read and parse a request's body. A body that is too large, stalls or is no JSON is refused."""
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
