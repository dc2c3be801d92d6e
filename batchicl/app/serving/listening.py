"""The socket, and the server on it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

# After SIGTERM, accepted requests may still take this long. It is a rough choice, meant to let a full queue finish.
SHUTDOWN_SECONDS = 600


@contextmanager
def listening(address: str, port: int) -> Iterator[tuple[socket.socket, str]]:
    """Open a listening socket, and yield it with its URL.

    Call this before loading a model, so that a port in use shows at once.
    """
    if not 0 <= port < 2**16:
        raise ValueError("--port must be from 0 to 65535.")
    is_ipv6 = ":" in address
    with socket.create_server((address, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as listener:
        # Connections inherit this option. Without it, each reply on a connection that is kept alive waits 40 ms for an
        # acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host = f"[{address}]" if is_ipv6 else address
        yield listener, f"http://{host}:{listener.getsockname()[1]}"


def serve(app: FastAPI, listener: socket.socket) -> None:
    """Serve an application on the socket until the process is told to end."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=SHUTDOWN_SECONDS)
    uvicorn.Server(config).run([listener])
