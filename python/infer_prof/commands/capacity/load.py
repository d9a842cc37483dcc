"""Offers one level of load, on an event loop in a thread of its own."""

import asyncio
import gc
import math
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from infer_prof.commands.capacity.traffic import Question
from infer_prof.runtimes.servers.recorder import Exchange, Link
from infer_prof.runtimes.servers.server import ServerRuntime

_TICK_S = 0.02
_PAUSE_AFTER_REFUSAL_S = 0.25
# What a request's own record weighs, against the record of one chunk.
_READS_A_REQUEST = 20
_MOST_BYTES = 512 << 20


class Load:
    """The load goes on past the window until every request that was due by then has ended, or `timeout` has passed.

    So no measured request meets a server that is emptying, and the slowest are not lost.
    """

    def __init__(
        self,
        runtime: ServerRuntime[Any],
        questions: Iterator[Question],
        ramp_s: float = 0.0,
        window_s: float = _TICK_S,
        most_reads: float = math.inf,
    ) -> None:
        """The window closes early after `most_reads` chunks."""
        self._runtime, self._questions, self._most_reads = runtime, questions, most_reads
        self._link = Link(runtime.endpoint, runtime.call("", 1)[0])
        self._open: dict[asyncio.Task[None], Exchange] = {}
        self._stop, self._next_due_s = threading.Event(), math.inf
        self.ramp_s, self.window_s = ramp_s, window_s
        self.sent: list[tuple[Question, Exchange]] = []
        self.lags_s: list[float] = []
        """How late a timer fired, which is about how late a chunk could have been stamped."""
        self.began_s = self.cpu_share = 0.0

    def by_users(self, users: int) -> "Load":
        """They start evenly over the ramp, or their prefills would keep colliding."""

        async def user(place: int) -> None:
            await asyncio.sleep(self.ramp_s * place / users)
            while True:
                task, exchange = self._send(*self._next(), time.perf_counter())
                await task
                if not exchange.was_accepted:
                    await asyncio.sleep(_PAUSE_AFTER_REFUSAL_S)

        return self._run(lambda: asyncio.gather(*map(user, range(users))))

    def by_schedule(self, dues_s: Sequence[float]) -> "Load":
        async def sender() -> None:
            for due_s in dues_s:
                self._next_due_s, ready = self.began_s + due_s, self._next()
                await asyncio.sleep(self._next_due_s - time.perf_counter())
                self._send(*ready, self._next_due_s)
            self._next_due_s = math.inf

        return self._run(sender)

    def _next(self) -> tuple[Question, bytes]:
        question = next(self._questions)
        return question, self._link.message(self._runtime.call(*question)[1])

    def _send(self, question: Question, message: bytes, due_s: float) -> tuple[asyncio.Task[None], Exchange]:
        exchange = Exchange(self._link, due_s)
        task = asyncio.create_task(exchange.run(message))
        self.sent.append((question, exchange))
        self._open[task] = exchange
        task.add_done_callback(self._open.pop)
        return task, exchange

    def _run(self, offer: Callable[[], Awaitable[object]]) -> "Load":
        """The caller may have a loop running, as a notebook has. Ctrl-C reaches the caller, who stops this one."""
        _allow_many_connections()
        was_collecting = gc.isenabled()
        gc.disable()  # A full collection takes tens of milliseconds.
        try:
            with ThreadPoolExecutor(1) as thread:
                try:
                    thread.submit(asyncio.run, self._watch(offer)).result()
                finally:
                    self._stop.set()
        finally:
            if was_collecting:
                gc.enable()
        return self

    async def _watch(self, offer: Callable[[], Awaitable[object]]) -> None:
        self.began_s, cpu_s = time.perf_counter(), time.thread_time()
        offering, link, now_s = asyncio.ensure_future(offer()), self._link, 0.0
        while not self._stop.is_set():
            wanted_s = time.perf_counter() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self.lags_s.append(max(time.perf_counter() - wanted_s, 0.0))
            now_s = time.perf_counter() - self.began_s
            if link.reads + _READS_A_REQUEST * len(self.sent) > self._most_reads or link.read_bytes > _MOST_BYTES:
                self.window_s = min(self.window_s, max(now_s - self.ramp_s, _TICK_S))
            end_s = self.ramp_s + self.window_s
            oldest_s = next((each.due_s for each in self._open.values()), self._next_due_s) - self.began_s
            is_given_up = now_s > end_s + link.endpoint.timeout_s or link.read_bytes > 2 * _MOST_BYTES
            if is_given_up or min(now_s, oldest_s) >= end_s:
                break
        self.cpu_share = (time.thread_time() - cpu_s) / max(now_s, _TICK_S)
        for task in (tasks := [offering, *self._open]):
            task.cancel()
        for ended in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(ended, Exception):
                raise ended


def _allow_many_connections() -> None:
    """A shell's limit on open files is often 256 or 1,024."""
    if sys.platform == "win32":
        return
    import resource

    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 10_000 if hard < 0 else min(hard, 10_000)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
