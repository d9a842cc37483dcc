"""A stand-in for the hub on a loopback port: the real one serves no tiny GGUFs, and is not gated or down on demand."""

import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants


def commit_of(name):
    return hashlib.sha1(name.encode()).hexdigest()


@dataclass
class Hub:
    repos: dict = field(default_factory=dict)
    """Repository, or repository@branch -> file name -> bytes."""
    gated: set = field(default_factory=set)
    token: str = "hf_a_token_for_this_test"
    """It opens the gated repositories."""
    address: str = ""
    requests: list = field(default_factory=list)
    downloads: list = field(default_factory=list)
    starts: list = field(default_factory=list)
    """The files whose start was asked for."""

    def add_folder(self, repo, folder, **more):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()} | more


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        hub.requests.append(path)
        is_listing = path.startswith("/api/models/")
        kind = "datasets/" if path.startswith("/datasets/") else ""
        owner, name, *rest = path.removeprefix("/api/models").lstrip("/").removeprefix(kind).split("/", 4)
        repo = f"{kind}{owner}/{name}"
        if repo not in hub.repos:
            return self._send(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        revision = unquote(rest[1]) if len(rest) > 1 else "main"
        branches = {each: each.partition("@")[2] or "main" for each in hub.repos if each.partition("@")[0] == repo}
        found = next((each for each, branch in branches.items() if revision in (branch, commit_of(each))), None)
        if found is None:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files, commit = hub.repos[found], commit_of(found)
        if is_listing:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self._send(200, json.dumps(listing).encode(), {})
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if self.command == "GET" and self.headers["Range"]:
            hub.starts.append(rest[-1])
            return self._send(206, files[rest[-1]][: int(self.headers["Range"].split("-")[1]) + 1], {})
        if self.command == "GET":
            hub.downloads.append(rest[-1])
        body = files[rest[-1]]
        return self._send(200, body, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def point_client_at(monkeypatch, address, cache):
    """The client reads its environment once, on import."""
    monkeypatch.setattr(constants, "ENDPOINT", f"http://{address}")
    template = f"http://{address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


@contextmanager
def serve(monkeypatch, cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub(address=f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_client_at(monkeypatch, server.hub.address, cache)
        try:
            yield server.hub
        finally:
            server.shutdown()
