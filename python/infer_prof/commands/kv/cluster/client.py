"""Hands out samples, one at a time to each worker, and hands out again those of a worker that is lost."""

import asyncio
import logging
import operator
import os
import pickle
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import distributed
from distributed.utils import silence_logging_cmgr
from distributed.versions import VersionMismatchWarning
from pydantic import Field

from infer_prof import host, options
from infer_prof.commands.kv.cluster import local, worker
from infer_prof.commands.kv.sampler import Finished, Origin, Planned, blank_trials
from infer_prof.commands.kv.schema import KvTrial
from infer_prof.engine.kv_policy import Policy
from infer_prof.errors import InferProfError
from infer_prof.measure.flags import Progress
from infer_prof.runtimes.protocol import Setup

_CONNECT_S = 3
_RECONNECT_S = 10
_FIRST_WORKER_S = 3
# Long enough for Dask to restart a worker that died.
_NEXT_WORKER_S = 20
_SILENT_SCHEDULER_S = 60
_POLL_S = 0.25
_FETCH_S = 30
_MOST_DEATHS = 3
# Only built-in functions and bytes are sent. So the scheduler needs no infer-prof, and a worker without it can say so,
# where a task that it could not unpickle would take it down.
_MAKE_WORKER = f"__import__('importlib').import_module('{worker.__name__}').Worker(software_sha256, job)"


@dataclass(frozen=True)
class _Local:
    workers: Annotated[int, Field(ge=1, le=256)] = 2


@contextmanager
def connected(address: str, threads: int | None, progress: Progress) -> Iterator["Cluster"]:
    """To a scheduler that has a worker."""
    with ExitStack() as stack:
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL + 1))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", VersionMismatchWarning)
        local_threads, security = 0, None
        if address.partition(":")[0] == "local":
            workers = options.build(_Local, *options.split(address)).workers
            threads = threads or max(host.default_threads() // workers, 1)
            local_threads = workers * threads
            progress("Starting the workers")
            address, security = stack.enter_context(local.started(workers, threads))
        else:
            progress("Connecting to the scheduler")
            _require_scheduler(address)
        client = distributed.Client(address, set_as_default=False, timeout=_RECONNECT_S, security=security)  # type: ignore[no-untyped-call]
        stack.callback(client.close)
        cluster = Cluster(client, threads, local_threads, progress)
        cluster.workers(_FIRST_WORKER_S)
        yield cluster


def _require_scheduler(address: str) -> None:
    """Dask's client would wait for ever on another kind of server, such as the scheduler's own dashboard."""

    async def ask() -> None:
        security = distributed.Security().get_connection_args("client")  # type: ignore[no-untyped-call]
        async with distributed.rpc(address, timeout=_CONNECT_S, connection_args=security) as server:  # type: ignore[no-untyped-call]
            if (kind := (await server.identity())["type"]) != "Scheduler":
                raise OSError(f"it is a {kind}")

    try:
        with ThreadPoolExecutor() as thread:  # The caller may have an event loop running, as in a notebook.
            thread.submit(asyncio.run, asyncio.wait_for(ask(), 1.5 * _CONNECT_S)).result()
    except Exception as error:  # Dask lets through whatever a bad address causes.
        cause = str(error.__cause__ or error).partition("\n")[0].rpartition(": ")[2] or "timed out"
        raise InferProfError(
            f"No Dask scheduler answers at {address} ({cause}). Start one with `dask scheduler` and give the "
            "address that it prints, such as tcp://HOST:8786, or use --cluster local:workers=N."
        ) from None


@dataclass
class Cluster:
    client: Any
    threads: int | None
    """Of each worker, if they are known."""
    local_threads: int
    """Of all workers together, if we started them."""
    progress: Progress
    repeated: int = 0
    """Samples that were handed out again."""

    def workers(self, patience_s: float) -> list[str]:
        """The addresses of those that can take a sample. It waits for the first."""
        deadline_s = time.monotonic() + patience_s
        while not (running := [address for address, each in self._known().items() if each["status"] == "running"]):
            if self.local_threads:
                raise InferProfError("All workers have died, which usually means that memory ran out. Use fewer.")
            if time.monotonic() > deadline_s:
                raise InferProfError(
                    "The scheduler has no worker that is running. Start one with: "
                    f"dask worker {self.client.scheduler.address} --memory-limit 0"
                )
            self.progress("Waiting for a worker")
            time.sleep(0.2)
        return running

    def _known(self) -> Any:
        with suppress(OSError, asyncio.TimeoutError, CancelledError):
            if self.client.status == "running" and (scheduler := self.client.scheduler):
                identity = self.client.sync(scheduler.identity, n_workers=-1, callback_timeout=_SILENT_SCHEDULER_S)
                return identity["workers"]
        raise InferProfError("The scheduler has stopped answering. Start it and its workers again.")

    def job(self, runtime: str, setup: Setup, policies: list[Policy], new_tokens: int, model_sha256: str) -> worker.Job:
        if setup.model and Path(setup.model).exists() and not setup.model.startswith("."):
            # Or a worker without that folder would take its name for a hub id.
            setup = replace(setup, model=os.path.join(".", setup.model))  # noqa: PTH118 (a Path drops the dot)
        return worker.Job(runtime, setup, self.threads, policies, new_tokens, model_sha256)

    def run(self, job: worker.Job, first: Origin | None, count: int, waiting: Iterator[Planned]) -> Iterator[Finished]:
        """Yields each of the `count` samples once. `first` ran the earlier ones, if there are any."""
        names = {"software_sha256": worker.software_hash(), "job": pickle.dumps(job)}
        models, busy = dict[str, Any](), dict[str, tuple[Planned, Any]]()
        again, deaths, one_is_done = list[Planned](), Counter[object](), threading.Event()
        while count:
            running = self.workers(_NEXT_WORKER_S)
            for address, (planned, future) in list(busy.items()):
                if address in running and not future.done():
                    continue
                del busy[address]
                if address in running and (answer := _answer(address, future)):
                    first = first or answer[1]
                    _require_same_arithmetic(address, answer[1], first)
                    count -= 1
                    yield Finished(planned.key, *answer)
                    continue
                future.release()
                models.pop(address).release()
                deaths[planned.key] += 1
                if deaths[planned.key] < _MOST_DEATHS:
                    again.append(planned)
                    self.repeated += 1
                else:
                    reason = f"{_MOST_DEATHS} workers were lost while they ran it. Check their memory and their logs."
                    count -= 1
                    yield Finished(planned.key, blank_trials(planned, job.policies, reason), None)
            for address in running:
                # A sample that may be what kills workers goes last.
                if address not in busy and (chosen := next(waiting, None) or (again.pop(0) if again else None)):
                    if address not in models:
                        models[address] = self._submit(address, eval, _MAKE_WORKER, names)
                    call = operator.methodcaller("run", pickle.dumps(chosen))
                    busy[address] = chosen, self._submit(address, call, models[address])
                    busy[address][1].add_done_callback(lambda _: one_is_done.set())
            if busy and one_is_done.wait(_POLL_S):
                one_is_done.clear()

    def _submit(self, address: str, *call: object) -> Any:
        return self.client.submit(*call, workers=[address], pure=False)


def _answer(address: str, future: Any) -> tuple[list[KvTrial], Origin] | None:
    """None if it was lost with its worker."""
    try:
        trials, origin = future.result(_FETCH_S)
    except (distributed.KilledWorker, asyncio.TimeoutError, CancelledError):
        return None
    except InferProfError as error:
        problem = str(error)
    except ImportError as error:
        problem = f"It lacks this version of infer-prof ({error}). Install the same one there."
    except Exception as error:
        problem = f"{type(error).__name__}: {error}. Its log says more."
    else:
        return trials, origin
    raise InferProfError(f"The worker at {address} can't take part. {problem}")


def _require_same_arithmetic(address: str, origin: Origin, first: Origin) -> None:
    """Other kernels round differently, so a sample's quality would depend on who ran it."""
    own, others = (
        {key: each["loaded"]["runtime"].get(key) for key in ("version", "isa", "weights")}
        | {"device": str(each["loaded"]["runtime"]["device"]).partition(":")[0], "source": each["software_sha256"][:12]}
        | each["loaded"]["libraries"]
        for each in (origin, first)
    )
    if key := next((key for key in own if own[key] != others.get(key)), None):
        remedy = "Set INFER_PROF_ISA on all to a kernel set that all have" if key == "isa" else "Give all the same"
        raise InferProfError(
            f"The worker at {address} can't take part. Its {key} is {own[key]}, and the samples so far ran with "
            f"{others.get(key)}, so its results could differ. {remedy}."
        )
