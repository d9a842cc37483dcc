"""A cluster on this machine: a scheduler in this process, and workers that end with it.

They are plain subprocesses, since Dask's own would run the user's script again through `multiprocessing`.
"""

import asyncio
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
import distributed

from infer_prof.errors import InferProfError

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[4:]; import {__name__} as local; local.serve(*sys.argv[1:4])"
_START_S = 120
# In a folder that only its owner can read.
_KEY_FILE = "security.pickle"
# Dask opens an HTTP port even without a dashboard. It gets no pages.
_LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "protocol": "tls",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}
_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def started(workers: int, threads: int) -> Iterator[tuple[str, Any]]:
    """Gives the scheduler's address and its key once all workers have joined.

    A cluster runs any code that it is sent, and other users can reach a loopback port. So it asks for that key.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="infer-prof-", ignore_cleanup_errors=True))
        stack.enter_context(dask.config.set(_SETTINGS | {"temporary-directory": folder}))
        security = distributed.Security.temporary()  # type: ignore[no-untyped-call]
        Path(folder, _KEY_FILE).write_bytes(pickle.dumps(security))
        spec = {"cls": distributed.Scheduler, "options": _LOOPBACK | {"port": 0, "security": security}}
        cluster = stack.enter_context(distributed.SpecCluster(scheduler=spec, security=security))  # type: ignore[no-untyped-call]
        log = Path(folder, "workers.log")
        output = stack.enter_context(log.open("wb"))
        command = [sys.executable, "-c", _BOOTSTRAP, cluster.scheduler_address, str(threads), folder, *sys.path]
        processes = []
        for _ in range(workers):
            # In a session of its own, so that Ctrl-C reaches the client alone.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        deadline_s = time.monotonic() + _START_S
        while len(cluster.scheduler.running) < workers:
            if time.monotonic() > deadline_s or any(process.poll() is not None for process in processes):
                said = log.read_text(errors="replace").strip().rpartition("\n")[2] or "no output"
                raise InferProfError(f"A local worker did not start ({said}). Use fewer workers, or check Dask.")
            time.sleep(0.02)
        yield cluster.scheduler_address, security


def serve(address: str, threads: str, folder: str) -> None:
    """A worker's main function."""
    # The pipe moves to a private descriptor, so that no library waits on it.
    client = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def end_with_the_client() -> None:
        os.read(client, 1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    async def work() -> None:
        # Dask would pause a worker that is near its share of the memory, and a model can't be spilled.
        own = _LOOPBACK | {"security": pickle.loads(Path(folder, _KEY_FILE).read_bytes())}
        async with distributed.Worker(address, nthreads=int(threads), memory_limit=0, **own) as worker:
            await worker.finished()
        watcher.join()

    watcher = threading.Thread(target=end_with_the_client, daemon=True)
    watcher.start()
    dask.config.set(_SETTINGS | {"temporary-directory": folder})
    asyncio.run(work())
