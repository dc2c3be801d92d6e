"""A stand-in for an OpenAI-compatible server, on 127.0.0.1."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    path: str
    headers: dict
    body: dict

    @property
    def text(self):
        """The text that is asked about."""
        return json.loads(self.body["messages"][-1]["content"].splitlines()[-1])["text"]


class Response(NamedTuple):
    status: int
    body: object
    headers: tuple = ()


def says(content, finish_reason="stop", **more):
    message = {"role": "assistant", "content": content, **more}
    return Response(200, {"choices": [{"index": 0, "finish_reason": finish_reason, "message": message}]})


def labels(label):
    return says(json.dumps({"labels" if isinstance(label, list) else "label": label}))


def fails(status, message="Something is wrong.", code=None, **headers):
    named = tuple((name.replace("_", "-"), value) for name, value in headers.items())
    return Response(status, {"error": {"message": message, "code": code}}, named)


class ChatServer(ThreadingHTTPServer):
    """It keeps each chat request, and answers it with `respond(request)`. None drops the connection."""

    def __init__(self, respond=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond = respond
        self.listing = fails(404)
        self.requests = []
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    @property
    def asked(self):
        return [request.text for request in self.requests]

    def hang(self):
        self.closing.wait()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *details):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(self.server.listing)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(self.path, dict(self.headers), body)
        self.server.requests.append(request)
        if response := self.server.respond(request):
            self.send(response)

    def send(self, response):
        content = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        with suppress(ConnectionError):
            self.send_response(response.status)
            for header in [("Content-Type", "application/json"), ("Content-Length", len(content)), *response.headers]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *details):
        pass
