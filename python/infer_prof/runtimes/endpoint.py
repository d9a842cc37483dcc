"""JSON and line streams over HTTP, with every way of failing turned into one clear message."""

import ipaddress
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from infer_prof.errors import InferProfError
from infer_prof.runtimes.protocol import RunFailed, Unavailable

_CONNECT_TIMEOUT_S = 3.0
_QUOTED_CHARACTERS = 300


class Refused(RunFailed):
    """The server answered with an error status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class CutShort(RunFailed):
    """The stream ended before the server said that it had finished."""


class Endpoint:
    """One server. The connection is kept, so that only the first request pays for the handshake."""

    def __init__(self, url: str, timeout_s: float, *, remedy: str, key: str | None = None) -> None:
        """`timeout_s` bounds each wait for an answer. `remedy` ends the message when nothing listens there."""
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InferProfError(f"The server's address is no URL: {error}.") from None
        if base.scheme not in ("http", "https") or not base.host:
            raise InferProfError("The server's address must start with http:// or https:// and name a host.")
        self.url = str(base.copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/")
        """Without credentials, for messages and reports."""
        self.is_local = _is_loopback(base.host)
        port = base.port or {"http": 80, "https": 443}[base.scheme]
        self.address = f"{'127.0.0.1' if self.is_local else base.host}:{port}"
        self._base, self._timeout_s, self._remedy, self._key = base, timeout_s, remedy, key
        self._client = httpx.Client(
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)),
            # A proxy from the environment would look for this machine's server on its own loopback.
            trust_env=not self.is_local,
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """A GET, or a POST if there is a body."""
        with self._response(path, body) as response:
            return self.parse(response.read())

    def lines(self, path: str, body: dict[str, Any]) -> Iterator[bytes]:
        """The lines of the answer as they arrive, without blank ones and comments."""
        with self._response(path, body) as response:
            pending, last_line_s = b"", time.monotonic()
            # httpx's own line reader also splits at characters such as U+0085, which a token may hold.
            for data in response.iter_bytes():
                *complete, pending = (pending + data).split(b"\n")
                for line in complete:
                    if line.strip() and not line.startswith(b":"):
                        last_line_s = time.monotonic()
                        yield line
                if time.monotonic() - last_line_s > self._timeout_s:
                    raise httpx.ReadTimeout("only keep-alive comments arrived")
            if pending.strip():
                yield pending

    def parse(self, data: bytes) -> dict[str, Any]:
        """One JSON object. An error object raises, since a stream reports errors that way after status 200."""
        value = _json_object(data)
        if value is None:
            raise RunFailed(f"{self.url} sent something that is no JSON object: {self.quote(data)}")
        if value.get("error") or value.get("object") == "error":
            raise RunFailed(f"{self.url} reported an error: {self.quote(data)}")
        return value

    @contextmanager
    def _response(self, path: str, body: dict[str, Any] | None) -> Iterator[httpx.Response]:
        url = self._base.copy_with(path=self._base.path.rstrip("/") + path)
        try:
            with self._client.stream("GET" if body is None else "POST", url, json=body) as response:
                if not response.is_success:
                    status = response.status_code
                    raise Refused(f"{self.url}{path} answered {status}: {self.quote(response.read())}", status)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise Unavailable(f"Can't reach {self.url} ({error}). {self._remedy}") from None
        except httpx.TimeoutException:
            raise RunFailed(
                f"{self.url} stalled: it sent nothing for {self._timeout_s:g} s. If it is only slow, raise the "
                "runtime's option timeout."
            ) from None
        except httpx.HTTPError as error:
            raise CutShort(f"The answer of {self.url} was cut short ({error}). See the server's log.") from None

    def quote(self, data: bytes) -> str:
        """The server's own words, shortened, and without the key, which some servers repeat."""
        found: Any = _json_object(data) or data.decode(errors="replace")
        for field in ("error", "detail", "message"):
            if isinstance(found, dict) and found.get(field):
                found = found[field]
        text = str(found).replace(self._key, "[key]") if self._key else str(found)
        return " ".join(text.split())[:_QUOTED_CHARACTERS] or "no message"


def _json_object(data: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(data.decode(errors="replace"))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
