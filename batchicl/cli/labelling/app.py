"""The page's routes. Only the page itself, on loopback, may call them."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from batchicl.cli.labelling.session import Session

# Stated, since on Windows a guess goes by the registry, which may call a script plain text.
_MEDIA_TYPES = {"index.html": "text/html", "page.js": "text/javascript", "page.css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class AnswerRequest(BaseModel):
    row: int
    label: Any = None
    status: str | None = None


class Renaming(BaseModel):
    old: str
    new: str


def application(session: Session, port: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    hosts = [f"{name}:{port}" for name in ("127.0.0.1", "localhost")]

    @app.middleware("http")
    async def guard(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        # Another site's page can send requests here, and under its own name for this address could read the replies.
        host = request.headers.get("host")
        origin = request.headers.get("origin")
        if host not in hosts or (origin != f"http://{host}" and (origin or request.method != "GET")):
            return JSONResponse({"detail": "Only the labelling page may ask this."}, 403)
        response = await respond(request)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(ValueError)
    @app.exception_handler(OSError)
    def refused(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 422)

    @app.get("/state")
    def state() -> dict[str, Any]:
        return session.state()

    @app.post("/answer")
    def answer(given: AnswerRequest) -> dict[str, Any]:
        session.answer(given.row, given.label, given.status)
        return session.state()

    @app.post("/rename")
    def rename(given: Renaming) -> dict[str, Any]:
        session.rename(given.old, given.new)
        return session.state()

    @app.post("/undo")
    def undo() -> dict[str, Any]:
        session.undo()
        return session.state()

    @app.get("/{name:path}")
    def page(name: str) -> Response:
        if (name := name or "index.html") not in _MEDIA_TYPES:
            return JSONResponse({"detail": "Not Found"}, 404)
        return Response(Path(__file__).with_name("page").joinpath(name).read_bytes(), media_type=_MEDIA_TYPES[name])

    return app
