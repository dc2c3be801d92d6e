"""The page's routes. They are on loopback, behind a secret that only the command's user has seen."""

import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from batchicl.app.labelling.screen import list_answers
from batchicl.app.labelling.session import Session

Action = Literal["mark", "answer", "keep", "open", "tick", "name_topic", "add", "rename", "delete", "undo", "redo"]

_PAGE = Path(__file__).with_name("page")
# The types are stated, since on Windows a guess goes by the registry, which may call a script plain text.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def application(session: Session, token: str) -> FastAPI:
    """Return the application that serves a session's page at /TOKEN/."""
    app = FastAPI(openapi_url=None)
    files = {path.name: Response(path.read_bytes(), media_type=_MEDIA_TYPES[path.suffix]) for path in _PAGE.iterdir()}

    @app.middleware("http")
    async def guard(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        if not secrets.compare_digest(request.scope["path"].split("/")[1].encode(), token.encode()):
            return JSONResponse({"detail": "Open the address that batchicl label has printed."}, 403)
        response = await respond(request)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(ValueError)
    @app.exception_handler(OSError)
    def refuse(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 422)

    # These are coroutines, since each change of thread would have to wait for the learner to let go of the GIL.
    @app.get("/{token}/state")
    async def state(answers_since: int | None = None) -> Response:
        """Return the session's state. The answers hold whole texts, so they are sent only if the page's are stale."""
        with session.lock:
            reply = session.state()
            is_stale = answers_since not in (None, session.version)
            return JSONResponse(reply | {"answers": list_answers(session) if is_stale else None})

    @app.post("/{token}/{action}")
    async def act(action: Action, given: dict[str, Any]) -> Response:
        with session.lock:
            session.refresh()
            message = getattr(session, action)(**given)
            view = session.view if action in ("undo", "redo") else None
            return JSONResponse(session.state() | {"message": message, "view": view})

    @app.get("/{token}/{name:path}")
    async def page(name: str) -> Response:
        return files.get(name or "index.html") or JSONResponse({"detail": "Not Found"}, 404)

    return app
