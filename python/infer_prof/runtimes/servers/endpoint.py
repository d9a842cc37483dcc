"""JSON and line streams over HTTP, with every way of failing turned into one clear message."""

import email.utils
import functools
import ipaddress
import itertools
import json
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

import httpx
from httpx_sse import EventSource, ServerSentEvent
from pydantic import TypeAdapter, ValidationError

from infer_prof.engine.generation import Stopwatch
from infer_prof.errors import InferProfError
from infer_prof.runtimes.protocol import RunFailed, Unavailable
from infer_prof.runtimes.servers.stream import Stream

T = TypeVar("T")
Reads: TypeAlias = Iterable[tuple[float, bytes]]
"""The pieces of an answer's body, live or recorded, each with the time at which it came."""

CONNECT_TIMEOUT_S = 3.0
_MAX_MESSAGE_BYTES = 16 << 20
# A server may cut a token's text into several chunks.
_CHUNKS_A_TOKEN, _SPARE_CHUNKS = 16, 1024
_EVENT_STREAM = {"Content-Type": "text/event-stream"}
_BUSY, _MOST_WAITS = (429, 503), 4
_QUOTED_CHARACTERS = 300
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class Refused(RunFailed):
    """The server answered with an error status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class CutShort(RunFailed):
    """The stream ended before the server said that it had finished."""


class Endpoint:
    """One server."""

    def __init__(self, url: str, timeout_s: float, *, remedy: str, key: str | None = None) -> None:
        """`timeout_s` bounds each wait for an answer. `remedy` ends the message when nothing listens there."""
        try:
            base = httpx.URL(url)
            is_sound = base.scheme in ("http", "https") and base.host and 0 <= (base.port or 0) <= 65535
        except (httpx.InvalidURL, ValueError) as error:
            raise InferProfError(f"The server's address is no URL: {error}.") from None
        if not is_sound:
            raise InferProfError(
                "The server's address must start with http:// or https:// and name a host and any port."
            )
        self.url = str(base.copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/")
        """Without credentials, for messages and reports."""
        self.is_local = is_loopback(base.host)
        port = base.port or {"http": 80, "https": 443}[base.scheme]
        self.address = f"{'127.0.0.1' if self.is_local else base.host}:{port}"
        self._base, self.timeout_s, self._remedy, self._key = base, timeout_s, remedy, key
        self._client = httpx.Client(
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, CONNECT_TIMEOUT_S)),
            # A proxy from the environment would look for this machine's server on its own loopback.
            trust_env=not self.is_local,
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, path: str, shape: type[T], body: dict[str, Any] | None = None) -> T:
        """A GET, or a POST if there is a body."""
        with self._response(path, body) as response:
            return self.parse(self._whole(response), shape)

    def reads(self, path: str, body: dict[str, Any]) -> Generator[tuple[float, bytes]]:
        """The clock starts as the request goes out, so it counts neither connecting nor waiting for a busy server.

        Closing the generator ends the request.
        """
        watches = [Stopwatch()]
        with self._response(path, body, lambda: watches.append(Stopwatch())) as response:
            for data in response.iter_bytes():
                yield watches[-1].elapsed_s(), data

    def request(self, path: str) -> httpx.Request:
        """A POST without its body, and with every header that `reads` would send."""
        request = self._client.build_request("POST", self._url_of(path), headers={"Content-Type": "application/json"})
        login = self._base.username, self._base.password
        return next(httpx.BasicAuth(*login).auth_flow(request)) if any(login) else request

    def _url_of(self, path: str) -> httpx.URL:
        return self._base.copy_with(path=self._base.path.rstrip("/") + path)

    def lines(self, reads: Reads, stream: Stream) -> Iterator[tuple[float, bytes]]:
        """The lines of an answer that are not blank, with their times. Add tokens to `stream` as they come."""
        # httpx's own line reader also splits at characters such as U+0085, which a token may hold.
        for _ in (data for data in self._received(reads, stream) if b"\n" in data):
            *whole, stream.unread = stream.unread.split(b"\n")
            yield from ((stream.received_s, bytes(line)) for line in whole if line.strip())

    def events(self, reads: Reads, stream: Stream) -> Iterator[tuple[float, ServerSentEvent]]:
        """As `lines`, for server-sent events, whatever content type the server names."""
        watched = httpx.Response(200, headers=_EVENT_STREAM, content=self._received(reads, stream))
        for event in EventSource(watched).iter_sse():
            stream.unread.clear()
            yield stream.received_s, event

    def _received(self, reads: Reads, stream: Stream) -> Iterator[bytes]:
        """With a blank line at the end, for a last message that lacks its own."""
        for at_s, data in itertools.chain(reads, [(0.0, b"\n\n")]):
            stream.receive(max(at_s, stream.received_s), data)
            yield data
            if stream.carried > stream.most_tokens * _CHUNKS_A_TOKEN + _SPARE_CHUNKS:
                raise RunFailed(
                    f"{self.url} goes on far past the {stream.most_tokens} tokens that were asked for. See its log."
                )
            self._check_progress(stream.unread, stream.received_s - stream.progress_s)

    def parse(self, data: bytes, shape: type[T]) -> T:
        """One JSON object. An error object raises, since a stream reports errors that way after status 200."""
        value = _json_object(data)
        if value is None:
            raise RunFailed(f"{self.url} sent something that is no JSON object: {self.quote(data)}")
        if value.get("error") or value.get("object") == "error":
            raise RunFailed(f"{self.url} reported an error: {self.quote(data)}")
        return self.checked(value, shape)

    def checked(self, value: object, shape: type[T]) -> T:
        try:
            result: T = _adapter(shape).validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "a field"
            raise RunFailed(
                f"{self.url} sent a reply that its API does not allow ({where}: {first['msg']}). Check the address."
            ) from None
        return result

    def _whole(self, response: httpx.Response) -> bytes:
        content, start_s = bytearray(), time.monotonic()
        for data in response.iter_bytes():
            content += data
            self._check_progress(content, time.monotonic() - start_s)
        return bytes(content)

    def _check_progress(self, unfinished: bytearray, waited_s: float) -> None:
        if len(unfinished) > _MAX_MESSAGE_BYTES:
            raise RunFailed(f"{self.url} sent a message of over {_MAX_MESSAGE_BYTES >> 20} MiB. Check the address.")
        if waited_s > self.timeout_s:
            raise self._stalled()

    def _stalled(self) -> RunFailed:
        return RunFailed(
            f"{self.url} stalled: it sent no answer or token for {self.timeout_s:g} s. If it is only slow, raise "
            "the runtime's option timeout."
        )

    @contextmanager
    def _response(
        self, path: str, body: dict[str, Any] | None, on_send: Callable[[], None] = lambda: None
    ) -> Iterator[httpx.Response]:
        url, method = self._url_of(path), "GET" if body is None else "POST"

        def trace(event: str, _: object) -> None:
            if event.endswith("send_request_headers.started"):
                on_send()

        try:
            for waits in itertools.count():
                with self._client.stream(method, url, json=body, extensions={"trace": trace}) as response:
                    if response.is_success:
                        yield response
                        return
                    status, wait_s = response.status_code, _retry_after_s(response, 2.0**waits)
                    message = f"{self.url}{path} answered {status}: {self.quote(self._whole(response))}"
                if status not in _BUSY:
                    raise Refused(message, status)
                if waits == _MOST_WAITS or wait_s > self.timeout_s:
                    raise Refused(f"{message} (it asks for {wait_s:.0f} s more). Try when it is less busy.", status)
                time.sleep(wait_s)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise Unavailable(f"Can't reach {self.url} ({error}). {self._remedy}") from None
        except httpx.TimeoutException:
            raise self._stalled() from None
        except httpx.HTTPError as error:
            raise CutShort(f"The answer of {self.url} was cut short ({error}). See the server's log.") from None

    def quote(self, data: bytes) -> str:
        """The server's own words, shortened, and without the key, which some servers repeat."""
        found: Any = _json_object(data) or data.decode(errors="replace")
        for field in ("error", "detail", "message"):
            if isinstance(found, dict) and found.get(field):
                found = found[field]
        text = str(found).encode(errors="replace").decode()
        text = text.replace(self._key, "[key]") if self._key else text
        return " ".join(text.split())[:_QUOTED_CHARACTERS] or "no message"


def _retry_after_s(response: httpx.Response, default_s: float) -> float:
    """The header holds seconds or a date."""
    text = response.headers.get("Retry-After", "")
    for seconds in (float, lambda date: email.utils.parsedate_to_datetime(date).timestamp() - time.time()):
        with suppress(ValueError, OverflowError):
            return max(0.0, float(seconds(text)))
    return default_s


def _without_nulls(value: dict[str, Any]) -> dict[str, Any]:
    return {key: member for key, member in value.items() if member is not None}


def _json_object(data: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(data.decode(errors="replace"), object_hook=_without_nulls)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
