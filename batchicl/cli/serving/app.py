"""The HTTP side: routes, limits and the token."""

import secrets
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect

from batchicl.cli.output import OutputColumns
from batchicl.cli.serving.batcher import Batcher, QueueFullError

MAX_TEXTS, MAX_BYTES = 1_024, 4 * 2**20
# After SIGTERM, how long accepted requests may still take.
SHUTDOWN_SECONDS = 600


class Body(BaseModel):
    """Each text is a string; or for several fields, an object or a list."""

    model_config = ConfigDict(extra="forbid")
    texts: list[str | dict[str, Any] | list[str]]


def application(output: OutputColumns, capacity: int, token: str | None) -> FastAPI:
    app, batcher, task = FastAPI(title="batchicl", redoc_url=None), Batcher(output, capacity), output.predictor.task
    most_texts = min(MAX_TEXTS, capacity)

    async def authorised(given: Any = Depends(HTTPBearer())) -> None:  # noqa: B008
        if not secrets.compare_digest(given.credentials.encode(), str(token).encode()):
            raise HTTPException(401, "The bearer token is wrong.", {"WWW-Authenticate": "Bearer"})

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "waiting": batcher.waiting}

    # The body is read here, and not by FastAPI, so that the token and the size are checked first.
    @app.post(
        f"/{task.kind.method}",
        dependencies=[Depends(authorised)] if token else [],
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": Body.model_json_schema()}}}},
    )
    async def answer(request: Request) -> JSONResponse:
        """An object for each text, with the columns that the command would add."""
        try:
            given = Body.model_validate_json(await _bounded(request)).texts
            if len(given) > most_texts:
                raise HTTPException(413, f"A request may have {most_texts:,} texts.")
            texts = task.read_texts(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise HTTPException(422, f'Send {{"texts": [...]}}. At {list(first["loc"][:2])}: {first["msg"]}') from None
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        try:
            return JSONResponse({"answers": await batcher(texts)})
        except QueueFullError:
            raise HTTPException(503, "The queue is full. Try again.", {"Retry-After": "1"}) from None
        except RuntimeError as error:
            raise HTTPException(500, f"The model failed on this request, with {error}.") from None

    return app


async def _bounded(request: Request) -> bytes:
    body, too_large = bytearray(), HTTPException(413, f"A request may have {MAX_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The request broke off.") from None
    return bytes(body)
