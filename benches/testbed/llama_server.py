"""A real llama-server of our own."""

import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

from testbed.ollama import free_address

_START_TIMEOUT_S = 60


@contextmanager
def serve(program, model, slots, *options):
    """Gives the URL that ends in /v1. It computes on one thread, which leaves a core for the client."""
    host, port = free_address().split(":")
    command = [program, "-m", model, "--host", host, "--port", port, "-np", slots, "-c", 1024 * slots, "-t", 1]
    with subprocess.Popen(
        [*map(str, command), *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _is_ready(f"http://{host}:{port}"):
                assert server.poll() is None and time.monotonic() < deadline, f"This did not start: {server.args}"
                time.sleep(0.05)
            yield f"http://{host}:{port}/v1"
        finally:
            server.kill()


def _is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", timeout=5, trust_env=False).is_success
    return False
