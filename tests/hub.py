"""A stand-in for the Hugging Face Hub on loopback: as much of it as the real client needs to push and download."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class StandInHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.home = f"http://127.0.0.1:{self.server_port}", home
        self.history = {}  # for each repo, {commit: {name: content}}
        self.received = b""
        self.private = set()
        self.requests = []
        self.failing = {}  # the status for paths with this ending; 0 hangs up

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def commit(self, repo, files):
        commits = self.history.setdefault(repo, {})
        name = hashlib.sha1(f"{repo} {len(commits)}".encode()).hexdigest()
        commits[name] = files
        return name

    def files(self, repo):
        return list(self.history[repo].values())[-1]

    def serve_folder(self, repo, folder):
        return self.commit(
            repo, {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*.*")}
        )

    def python(self, code, cwd=None):
        """In a new process, because the client reads its endpoint at import. `code` is text, or a script's path."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": self.url, "HF_HOME": str(self.home), "HF_TOKEN": "hf_stand_in"}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        tests = Path(__file__).parent
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, (tests, tests.parent))), "no_proxy": "127.0.0.1"}
        arguments = [code] if isinstance(code, Path) else ["-c", code]
        result = subprocess.run([sys.executable, *arguments], env=environment, cwd=cwd, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        return result


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.received += body
        if self.path == "/api/repos/create":
            repo = "{organization}/{name}".format(**json.loads(body))
            if repo not in hub.history:
                hub.commit(repo, {})
                if json.loads(body).get("private") or json.loads(body).get("visibility") == "private":
                    hub.private.add(repo)
            return self._json({"url": f"{hub.url}/{repo}"})
        if self.path == "/api/validate-yaml":
            return self._json({})
        repo, action = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", self.path).groups()
        if action == "preupload":
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self._json({"files": [{"path": file["path"], **regular} for file in json.loads(body)["files"]]})
        files = dict(hub.files(repo))
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = content = base64.b64decode(line["value"]["content"])
                hub.received += content
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = hub.commit(repo, files)
        return self._json({"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append(path)
        for ending, status in self.server.failing.items():
            if path.endswith(ending):
                return self._reply(status, b"", {}) if status else None
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(.*))?", path)
        found = found or re.fullmatch(r"/(.+)/(resolve)/([^/]+)/(.+)", path)
        repo, action, revision, name = found.groups() if found else (None,) * 4
        if repo not in self.server.history:
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        commits = self.server.history[repo]
        commit = list(commits)[-1] if revision in (None, "main") else revision
        files = commits[commit]
        if action in (None, "revision"):
            about = {"id": repo, "sha": commit, "private": repo in self.server.private}
            return self._json(about | {"siblings": [{"rfilename": file} for file in files]})
        if action == "tree" and not name:
            return self._json([{"type": "file", "path": n, "size": len(c), "oid": _oid(c)} for n, c in files.items()])
        if name not in files:
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._reply(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[name])}"'})

    do_HEAD = do_GET

    def _json(self, data):
        self._reply(200, json.dumps(data).encode(), {"Content-Type": "application/json"})

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()
