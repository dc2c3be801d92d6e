"""Starts `batchicl serve` on loopback."""

import http.client
import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager

TOKEN = {"Authorization": "Bearer sesame"}


@contextmanager
def serving(folder, *flags):
    command = [sys.executable, "-m", "batchicl", "serve", "--model", str(folder), "--port=0", "--quiet", *flags]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"BATCHICL_TOKEN": "sesame"}
    ) as server:
        try:
            address = next(line for line in server.stderr if line.startswith("Serving")).split("//")[1].strip()
            server.address = address
            assert address.startswith("127.0.0.1:")

            def ask(path, body=None, headers=TOKEN, method="POST"):
                with closing(http.client.HTTPConnection(address, timeout=120)) as connection:
                    content = json.dumps(body) if isinstance(body, dict) else body
                    connection.request("GET" if body is None else method, path, content, headers)
                    response = connection.getresponse()
                    return response.status, json.loads(response.read())

            yield server, ask
        finally:
            server.kill()
