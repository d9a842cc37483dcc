"""The memory that one runtime takes, in a process or on a GPU that others use too."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, NamedTuple

import psutil


class Gauge(NamedTuple):
    now_bytes: Callable[[], int]
    peak_bytes: Callable[[], int]
    reset_peak: Callable[[], object]
    """As far as the system allows. That of `RESIDENT` tells whether it did."""


def status_bytes() -> dict[str, int]:
    """Linux's counts of this process's memory."""
    counts = re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {name: int(kib) << 10 for name, kib in counts}


def _resident_peak_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    elif sys.platform == "linux":
        # Not getrusage, which starts a child at its parent's peak.
        return status_bytes().get("VmHWM", 0)
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << (0 if sys.platform == "darwin" else 10)


def _reset_resident_peak() -> bool:
    with suppress(OSError):  # Only Linux has it.
        return bool(Path("/proc/self/clear_refs").write_text("5"))
    return False


RESIDENT = Gauge(lambda: int(psutil.Process().memory_info().rss), _resident_peak_bytes, _reset_resident_peak)


class PeakMemory:
    """Counts what memory grows by during the calls that it watches, and nothing that happens between them."""

    _last: ClassVar[dict[Gauge, object]] = {}

    def __init__(self, gauge: Gauge = RESIDENT) -> None:
        self._gauge, self._held_bytes, self._name = gauge, 0, object()
        self.bytes = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        gauge = self._gauge
        # Not at every call, so that the process's own peak stays true while one runtime has it alone.
        if self._last.get(gauge) is not self._name:
            self._last[gauge] = self._name
            gauge.reset_peak()
        start_bytes, earlier_peak_bytes = gauge.now_bytes(), gauge.peak_bytes()
        try:
            yield
        finally:
            end_bytes, peak_bytes = gauge.now_bytes(), gauge.peak_bytes()
            most_bytes = max(end_bytes, peak_bytes if peak_bytes > earlier_peak_bytes else 0)
            self.bytes = max(self.bytes, self._held_bytes + most_bytes - start_bytes)
            self._held_bytes = max(self._held_bytes + end_bytes - start_bytes, 0)
