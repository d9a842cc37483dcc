"""The delay that `capacity` itself adds, on one core. For Linux, with two cores.

A server on the other core writes the time into each chunk as it sends it, so the delay is known from outside.

    python benches/capacity_client.py 256:21000 1024:21000
"""

import argparse
import heapq
import json
import multiprocessing
import os
import re
import select
import socket
import time
from contextlib import suppress
from unittest import mock

import infer_prof
import numpy as np
from infer_prof.runtimes.protocol import RunFailed
from infer_prof.runtimes.servers.recorder import Exchange

NEW_TOKENS = 150
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENT = (
    b'data: {"id":"cmpl-0123456789abcdef0123456789abcdef","object":"text_completion","created":1700000000,"model":"m",'
    b'"choices":[{"index":0,"text":" @%.6f","logprobs":null,"finish_reason":null}]}\n\n'
)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def serve(listener, step_s, cpu):
    """It never sleeps, so that the chunks of different streams are not sent in batches."""
    os.sched_setaffinity(0, {cpu})
    poller, unread, streams = select.epoll(), {}, []
    poller.register(listener, select.EPOLLIN)
    while True:
        for number, _ in poller.poll(0):
            if number == listener.fileno():
                peer = listener.accept()[0]
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                unread[peer.fileno()] = peer, bytearray()
                poller.register(peer, select.EPOLLIN)
                continue
            peer, request = unread[number]
            request += (data := peer.recv(1 << 16))
            if not data or request.endswith(b"}") or request.startswith(b"GET"):
                poller.unregister(unread.pop(number)[0])
            if request.startswith(b"GET"):
                peer.close()
            elif request.endswith(b"}"):
                body, now_s = json.loads(request.partition(b"\r\n\r\n")[2]), time.perf_counter()
                peer.send(HEAD + chunk(b": came %.6f\n\n" % now_s))
                heapq.heappush(streams, (now_s + step_s, number, peer, body["max_tokens"], body))
        if streams and streams[0][0] <= time.perf_counter():
            due_s, number, peer, left, body = heapq.heappop(streams)
            with suppress(OSError):
                peer.send(chunk(EVENT % time.perf_counter()))
                if left > 1:
                    heapq.heappush(streams, (due_s + step_s, number, peer, left - 1, body))
                    continue
                usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": body["max_tokens"]}
                last = json.dumps({"choices": [{"finish_reason": "length"}], "usage": usage}).encode()
                peer.send(chunk(b"data: %s\n\ndata: [DONE]\n\n" % last) + b"0\r\n\r\n")
            peer.close()


def measure(streams, chunks_s, seconds, cpus):
    delays_s, sends_s, replay = [], [], Exchange.replay

    def watched(exchange):
        reads = []
        with suppress(RunFailed):
            reads += replay(exchange)
        stamps = [(at_s, float(sent)) for at_s, data in reads for sent in re.findall(rb"@([\d.]+)", data)]
        if len(stamps) == NEW_TOKENS:  # The burst that counts the slots asks for fewer.
            delays_s.extend(exchange.due_s + at_s - sent_s for at_s, sent_s in stamps)
            sends_s.append(float(re.search(rb": came ([\d.]+)", reads[0][1])[1]) - exchange.due_s)
        return reads

    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        server = multiprocessing.Process(target=serve, args=(listener, streams / chunks_s, cpus[1]), daemon=True)
        server.start()
        runtime = f"openai:url=http://127.0.0.1:{listener.getsockname()[1]}/v1,model=m,timeout=10"
        with mock.patch.object(Exchange, "replay", watched):
            report = infer_prof.capacity(None, runtime, users=streams, seconds=seconds, new_tokens=NEW_TOKENS)
        server.kill()
        server.join()
    (level,) = report.data["levels"]
    median, p99 = np.percentile(delays_s, (50, 99)) * 1e3
    print(
        f"| {level['most_in_flight']:,} | {level['output_tok_s']:,.0f} | {median:.2f} | {p99:.2f} "
        f"| {np.percentile(sends_s, 99) * 1e3:.2f} | {level['client_lag_s'] * 1e3:.2f} | {level['client_cpu']:.0%} "
        f"| {level['errors']} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loads", nargs="+", metavar="STREAMS:CHUNKS_A_SECOND")
    parser.add_argument("--seconds", type=float, default=8)
    arguments, cpus = parser.parse_args(), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[0]})
    print("| streams | chunks/s | delay ms, median | p99 | send ms, p99 | client_lag_s, ms | CPU | errors |")
    for load in arguments.loads:
        measure(*map(int, load.split(":")), arguments.seconds, cpus)


if __name__ == "__main__":
    main()
