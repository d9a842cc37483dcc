"""An OpenAI-style server with a known queue and known delays, which logs what it really did."""

import asyncio
import json
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Thread

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


@dataclass
class Served:
    """Its instants are those of `time.perf_counter`."""

    body: dict
    head: str
    came_s: float
    tokens_s: list[float] = field(default_factory=list)
    is_open: bool = True


@dataclass
class QueueServer:
    slots: int = 1
    prefill_s: float = 0.02
    step_s: float = 0.01
    step_a_user_s: float = 0.0
    """What each further request that decodes adds to a step."""
    prefill_s_a_word: float = 0.0
    """A prefill that takes the whole device, so that every other request stalls."""
    weight_bytes: int | None = None
    fault: object = None
    """A function from a `Served` to None, a status, "cut", "error" or "hang"."""
    log: list[Served] = field(default_factory=list)
    url: str = ""

    @property
    def runtime(self):
        return f"openai:url={self.url}"

    async def start(self, port=0):
        self._free, self._device, self._decoding = asyncio.Semaphore(self.slots), asyncio.Lock(), 0
        server = await asyncio.start_server(self._handle, "127.0.0.1", port, backlog=4096)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        return server

    async def _handle(self, reader, writer):
        with suppress(OSError, EOFError, asyncio.CancelledError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            if head.startswith("GET"):
                meta = {"meta": {"size": self.weight_bytes}} if self.weight_bytes else {}
                _reply(writer, 200, {"data": [{"id": "scripted", **meta}]})
            else:
                length = int(head.lower().partition("content-length:")[2].split()[0])
                self.log.append(
                    served := Served(json.loads(await reader.readexactly(length)), head, time.perf_counter())
                )
                # A client that leaves frees its slot.
                tasks = [asyncio.create_task(each) for each in (self._answer(served, writer), _left(reader))]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                served.is_open = False
                for task in tasks:
                    task.cancel()
        writer.close()

    async def _answer(self, served, writer):
        fault, body = self.fault and self.fault(served), served.body
        prompt, tokens = body.get("prompt") or body["messages"][0]["content"], body["max_tokens"]
        if isinstance(fault, int):
            return _reply(writer, fault, {"error": {"message": f"won't answer {prompt}"}})
        writer.write(_HEAD)
        async with self._free:
            if self.prefill_s_a_word:
                async with self._device:
                    await asyncio.sleep(self.prefill_s_a_word * len(prompt.split()))
            due_s = time.perf_counter() + self.prefill_s
            self._decoding += 1
            try:
                for index in range(tokens):
                    await asyncio.sleep(3600 if fault == "hang" else due_s - time.perf_counter())
                    if self._device.locked():
                        async with self._device:
                            due_s = time.perf_counter()
                    if fault and index == tokens // 2:
                        return _event(writer, {"error": {"message": "out of memory"}}) if fault == "error" else None
                    served.tokens_s.append(time.perf_counter())
                    _event(writer, {"choices": [{"text": " a"}]})
                    due_s += self.step_s + self.step_a_user_s * (self._decoding - 1)
            finally:
                self._decoding -= 1
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": tokens}
        _event(writer, {"choices": [{"text": "", "finish_reason": "length"}], "usage": usage})
        writer.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")


async def _left(reader):
    with suppress(OSError):
        await reader.read()


def _reply(writer, status, value):
    content = json.dumps(value).encode()
    writer.write(
        b"HTTP/1.1 %d -\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (status, len(content), content)
    )


def _event(writer, value):
    data = b"data: %s\n\n" % json.dumps({"object": "text_completion", **value}).encode()
    writer.write(b"%x\r\n%s\r\n" % (len(data), data))


@contextmanager
def serve(**settings):
    """In a thread of this process."""
    server, loop = QueueServer(**settings), asyncio.new_event_loop()
    listener = loop.run_until_complete(server.start())

    async def stop_listening():
        listener.close()

    server.stop = lambda: asyncio.run_coroutine_threadsafe(stop_listening(), loop).result()
    (thread := Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        listener.close()
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        loop.run_until_complete(asyncio.wait([*tasks, loop.create_task(asyncio.sleep(0))]))
        loop.close()
