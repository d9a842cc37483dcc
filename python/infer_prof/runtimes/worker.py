"""Drives one runtime in this process, and adds what every runtime needs: load time, page faults, peak memory."""

import math
import mmap
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from infer_prof import host
from infer_prof.context import ContextError
from infer_prof.errors import InferProfError, UnsupportedModelError
from infer_prof.runtimes.memory import RESIDENT, PeakMemory
from infer_prof.runtimes.protocol import (
    Answer,
    Facts,
    Request,
    RunFailed,
    RuntimeSpec,
    Sample,
    Setup,
    Unavailable,
    Workload,
)

LESS_MEMORY = "Use a smaller model, weight type, batch or context."
_MAX_REASON_LENGTH = 600
_VMSTAT = Path("/proc/vmstat")


class Failure(Exception):
    """Whatever went wrong in a runtime, in a form that can cross from a worker process."""

    def __init__(
        self,
        reason: str,
        status: Literal["skipped", "failed"] = "failed",
        bad_input: InferProfError | None = None,
        crashed: bool = False,
    ) -> None:
        super().__init__(reason, status, bad_input, crashed)
        self.reason = " ".join(reason.split())
        self.status = status
        self.bad_input = bad_input
        self.crashed = crashed

    @property
    def is_final(self) -> bool:
        """Whether another request would be pointless."""
        return self.crashed or self.status == "skipped" or self.bad_input is not None


def _page_faults() -> dict[str, int]:
    if sys.platform == "win32":
        return {}
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {"major_faults": usage.ru_majflt, "minor_faults": usage.ru_minflt}


def _swapped() -> dict[str, int]:
    """Of the whole machine, so a server's too. Only Linux counts swapping apart from the reading of files."""
    pages = re.findall(r"^pswp(?:in|out) (\d+)", host.read_or_empty(_VMSTAT), re.MULTILINE)
    return {"swapped_bytes": sum(map(int, pages)) * mmap.PAGESIZE} if pages else {}


class Needs(NamedTuple):
    memory_bytes: int
    fits_device: bool
    address: str | None


class Loaded(NamedTuple):
    load_s: float
    has_laps: bool
    is_cold: bool


class LocalWorker:
    """Its interface is `call` and `stop`, as a `ProcessWorker`'s is."""

    def __init__(self, owns_process: bool = False) -> None:
        self._peak, self._start_bytes = PeakMemory(), RESIDENT.now_bytes() if owns_process else 0

    def call(self, method: str, *args: object) -> Any:
        """Calls one of the methods below, `open` first. Raises `Failure` and nothing else, apart from Ctrl-C."""
        try:
            return getattr(self, method)(*args)
        except Unavailable as error:
            raise Failure(str(error), "skipped") from error
        except InferProfError as error:
            is_beyond_it = isinstance(error, UnsupportedModelError | ContextError)
            raise Failure(str(error), "skipped" if is_beyond_it else "failed", error) from error
        except RunFailed as error:
            raise Failure(str(error)) from error
        except MemoryError as error:
            raise Failure(f"Out of memory. {LESS_MEMORY}") from error
        except Exception as error:
            raise Failure(f"{type(error).__name__}: {error}"[:_MAX_REASON_LENGTH]) from error

    def stop(self, grace_s: float) -> None:
        with suppress(Failure):
            self.call("close")

    def open(self, spec: RuntimeSpec, setup: Setup) -> Needs:
        with self._peak.watching():
            runtime = self._runtime = spec.runtime_type(spec.options, setup)
            address = runtime.address or (runtime.name if runtime.is_server else None)
            return Needs(runtime.memory_bytes(), runtime.fits_device(), address)

    def load(self) -> Loaded:
        with self._peak.watching():
            runtime, start = self._runtime, time.perf_counter()
            runtime.load()
            return Loaded(runtime.load_s or time.perf_counter() - start, runtime.has_laps, runtime.is_cold)

    def prepare(self, workload: Workload) -> None:
        with self._peak.watching():
            self._runtime.prepare(workload)

    def run(self, request: Request) -> Sample:
        with self._peak.watching():
            before = _swapped() | ({} if self._runtime.is_server else _page_faults())
            sample = self._runtime.run(request)
            after = _page_faults() | _swapped()
        sample.figures |= {name: count - before[name] for name, count in after.items() if name in before}
        sample.figures = {name: value for name, value in sample.figures.items() if math.isfinite(value)}
        if not sample.arrivals_s or not sample.new_tokens:
            raise RunFailed("The runtime gave no token.")
        return sample

    def facts(self) -> tuple[Facts, int | None]:
        """With the peak memory, which is None for a server."""
        peak_bytes = self._start_bytes + self._runtime.held_bytes + self._peak.bytes
        return self._runtime.facts(), None if self._runtime.is_server else peak_bytes

    def answer(self, text: str, new_tokens: int) -> Answer:
        return self._runtime.answer(text, new_tokens)

    def perplexity(self, text: str, most_tokens: int) -> float:
        return self._runtime.perplexity(text, most_tokens)

    def close(self) -> None:
        if hasattr(self, "_runtime"):  # It is not there if `open` failed.
            runtime = self._runtime
            del self._runtime
            runtime.close()
