"""A server for the faults and features that a real Ollama won't show on demand."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()
"""In a stream: say no more, and keep the connection open."""
DROP = object()
"""In a stream: close the connection in the middle of the body."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append((self.path, body, dict(self.headers)))
        route = self.server.routes.get(self.path, lambda _: (404, {"error": "no such route"}))
        status, answer, *headers = route(body)
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with suppress(OSError):
            self._send([json.dumps(answer).encode()] if isinstance(answer, dict) else answer)

    do_GET = do_POST

    def _send(self, parts):
        """Bytes go out as they are, and a number is a pause in seconds."""
        for part in parts:
            if part is HANG or isinstance(part, float):
                self.server.stopping.wait(None if part is HANG else part)
            if part is DROP or self.server.stopping.is_set():
                self.close_connection = True
                return
            if isinstance(part, bytes):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@contextmanager
def serve(routes):
    """`routes`: path -> a function from the request's body to (status, an object or a stream's parts, *headers)."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.routes, server.requests, server.stopping = routes, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
