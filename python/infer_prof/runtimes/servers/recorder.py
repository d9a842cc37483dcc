"""Many requests at once. Bytes are only stamped as they come, and are read afterwards by the runtime's own code.

An HTTP client would parse each chunk before the next could be stamped, and at thousands a second it would time itself.
"""

import asyncio
import errno
import json
import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h11
import httpx

from infer_prof.runtimes.protocol import RunFailed, Unavailable
from infer_prof.runtimes.servers.endpoint import CONNECT_TIMEOUT_S, CutShort, Endpoint, Refused

# For a server that leaves the connection open, though it was asked to close it.
_LAST_CHUNK, _DONE = b"\n0\r\n\r\n", re.compile(rb"\ndata: ?\[DONE\]\r?\n\r?\n")
_REFUSAL_WAIT_S = 0.1
_OUR_FAULTS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)


class Unsent(RunFailed):
    """This machine could not open the connection."""


class Link:
    """The way to one server. It takes no proxy and follows no redirect."""

    def __init__(self, endpoint: Endpoint, path: str) -> None:
        request = endpoint.request(path)
        url, is_secure = request.url, request.url.scheme == "https"
        self.endpoint, self.path = endpoint, path
        try:
            with socket.create_connection((url.host, url.port or (443 if is_secure else 80)), CONNECT_TIMEOUT_S) as to:
                host, port = to.getpeername()[:2]
        except OSError as error:
            message = f"Can't reach {endpoint.url} without a proxy ({error}). Run this where it can be reached."
            raise Unavailable(message) from None
        tls = {"ssl": httpx.create_ssl_context(), "server_hostname": url.host} if is_secure else {}
        self.address: dict[str, Any] = {"host": host, "port": port, **tls}
        request.headers["Connection"] = "close"
        request.headers.pop("Content-Length", None)
        self._head = b"POST %s HTTP/1.1\r\n" % url.raw_path + b"".join(b"%s: %s\r\n" % h for h in request.headers.raw)
        self.buffer = memoryview(bytearray(1 << 16))
        self.reads = self.read_bytes = 0

    def message(self, body: dict[str, Any]) -> bytes:
        content = json.dumps(body).encode()
        return b"%sContent-Length: %d\r\n\r\n%s" % (self._head, len(content), content)


class Exchange(asyncio.BufferedProtocol):
    """One request, on a connection of its own. Its instants are those of `time.perf_counter`."""

    def __init__(self, link: Link, due_s: float) -> None:
        self.due_s = self.sent_s = self.end_s = due_s
        self.is_over = self.was_accepted = False
        self._link, self._reads = link, list[tuple[float, bytes]]()
        self._fault: RunFailed | None = None

    async def run(self, message: bytes) -> None:
        """Cancelling it closes the connection."""
        loop, url = asyncio.get_running_loop(), self._link.endpoint.url
        self.sent_s, self._closed = time.perf_counter(), asyncio.Event()
        try:
            self._transport, _ = await loop.create_connection(lambda: self, **self._link.address)
            try:
                self._transport.write(message)
                await self._closed.wait()
            finally:
                self._transport.abort()
            self.is_over = True
        except OSError as error:
            self.is_over, self._fault = True, Refused(f"{url} took no connection ({error.strerror or error}).", 0)
            if error.errno in _OUR_FAULTS:
                self._fault = Unsent(f"This machine has no connection left ({error.strerror}). Raise `ulimit -n`.")
        finally:
            self.end_s = time.perf_counter()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._link.buffer

    def buffer_updated(self, nbytes: int) -> None:
        link = self._link
        now_s, data = time.perf_counter(), bytes(link.buffer[:nbytes])
        if not self._reads:
            self.was_accepted = data[9:10] not in (b"3", b"4", b"5")
            if not self.was_accepted:
                asyncio.get_running_loop().call_later(_REFUSAL_WAIT_S, self._closed.set)
        self._reads.append((now_s, data))
        link.reads, link.read_bytes = link.reads + 1, link.read_bytes + nbytes
        if data.endswith(_LAST_CHUNK) or data == _LAST_CHUNK[1:] or _DONE.search(data):
            self._closed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()

    def replay(self) -> Iterator[tuple[float, bytes]]:
        """As `Endpoint.reads` would have given it, but timed from when it was due. It can be read once."""
        if self._fault:
            raise self._fault
        endpoint, status, refusal = self._link.endpoint, 0, b""
        reads, self._reads = [*self._reads, (self.end_s, b"")], []
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="POST", target="/", headers=[("Host", "-")]))
        with suppress(h11.RemoteProtocolError):
            for at_s, data in reads:
                parser.receive_data(data)
                while isinstance(event := parser.next_event(), h11.Event):
                    if isinstance(event, h11.Response):
                        status = event.status_code
                    elif isinstance(event, h11.Data) and status < 300:
                        yield at_s - self.due_s, bytes(event.data)
                    elif isinstance(event, h11.Data):
                        refusal += event.data
                    elif status < 300 and isinstance(event, h11.EndOfMessage):
                        return
                    elif not isinstance(event, h11.InformationalResponse):
                        break
        if status >= 300:
            raise Refused(f"{endpoint.url}{self._link.path} answered {status}: {endpoint.quote(refusal)}", status)
        raise CutShort(f"The answer of {endpoint.url} was cut short. See the server's log.")
