"""The socket, and the server on it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

# After SIGTERM, how long accepted requests may still take.
SHUTDOWN_SECONDS = 600


@contextmanager
def listening(address: str, port: int) -> Iterator[tuple[socket.socket, str]]:
    """With its URL. It is opened before a model is loaded, so that a port in use shows at once."""
    if not 0 <= port < 2**16:
        raise ValueError("--port must be from 0 to 65535.")
    with socket.create_server(
        (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    ) as listener:
        # Connections inherit it. Without it, each reply on one that is kept alive waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield listener, f"http://{f'[{address}]' if ':' in address else address}:{listener.getsockname()[1]}"


def serve(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=SHUTDOWN_SECONDS)
    uvicorn.Server(config).run([listener])
