"""Probes this machine's bandwidth and arithmetic, at the thread counts and working sets that a report needs."""

import bisect
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from infer_prof import _core, host
from infer_prof.analysis import breakdown, findings, floors, summary
from infer_prof.measure import warnings
from infer_prof.measure.flags import Progress
from infer_prof.pages.text import counted, percent
from infer_prof.record import names
from infer_prof.record.schema import Ceilings, Machine, ReportData

SUSPECT_EFFICIENCY = 1.05
_READ_SAMPLES = 5
# These are quick, and so few could all fall in one moment of other programs' load.
_PEAK_SAMPLES = 12
# Half of the smallest L1 and L2 in use today, for each thread.
_CACHE_SETS_BYTES = (16 << 10, 256 << 10)
_LEAST_MEMORY_SET_BYTES = 512 << 20
_MEMORY_BYTES_A_THREAD = 64 << 20
_REUSE_S = 120


def _period() -> int:
    """Reports made in quick succession share their probes, but a long-lived process must not keep them for ever."""
    return int(time.monotonic() // _REUSE_S)


@functools.lru_cache(maxsize=256)
def _read_samples(threads: int, size_bytes: int, is_memory: bool, period: int) -> list[float]:
    if is_memory:
        # Its lines are evicted before each reading, so the buffer need only be large enough to time.
        buffer_bytes = max(_LEAST_MEMORY_SET_BYTES, threads * _MEMORY_BYTES_A_THREAD)
        return _core.memory_bandwidth(threads, min(buffer_bytes, size_bytes), _READ_SAMPLES)
    return _core.read_bandwidth(threads, size_bytes, _READ_SAMPLES)


@functools.lru_cache(maxsize=256)
def _peak_samples(threads: int, period: int) -> tuple[dict[str, tuple[str, list[float]]], float]:
    """With the CPUs that the probe really had, which shows whether it had to share them."""
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    samples = _core.peak_flops(threads, _PEAK_SAMPLES)
    cpus = (time.process_time() - cpu_s) / (time.perf_counter() - wall_s)
    return {str(kind): rates for kind, rates in samples.items()}, cpus


def forget() -> None:
    _read_samples.cache_clear()
    _peak_samples.cache_clear()


def memory_set_bytes(machine: Machine, threads: int) -> int:
    """The working set from which caches are taken not to help, also where each four cores have an L3 of their own."""
    cache_bytes = max(machine["cache_bytes"].values(), default=0) * -(-threads // 4)
    wanted = min(max(_LEAST_MEMORY_SET_BYTES, 8 * cache_bytes), 4 << 30)
    return min(wanted, _rounded(host.available_memory_bytes() // 2))


def _rounded(size_bytes: int) -> int:
    """Down to four significant bits, so that like sizes share a probe."""
    shift = max(size_bytes.bit_length() - 4, 0)
    return size_bytes >> shift << shift


def probe(machine: Machine, threads: int, working_sets_bytes: Iterable[int], progress: Progress) -> None:
    """Adds samples to the machine's ceilings: of the caches, of memory, and of the given working sets between them."""
    progress(f"Measuring the machine's ceilings on {counted(threads, 'thread')}")
    ceilings = floors.ceilings_at(machine, threads)
    if ceilings is None:
        ceilings = Ceilings(threads=threads, read=[], peak={}, probe_cpus=0.0)
    samples = defaultdict(list, {read["working_set_bytes"]: read["samples"] for read in ceilings["read"]})
    caches = [threads * size for size in _CACHE_SETS_BYTES]
    largest = max(samples, default=0) or memory_set_bytes(machine, threads)
    if level_2_bytes := machine["cache_bytes"].get("L2"):
        resident_bytes = min(2 * threads * level_2_bytes, max(machine["cache_bytes"].values()) // 4)
        caches.append(ceilings.setdefault("resident_set_bytes", _rounded(resident_bytes)))
    sizes = {*caches, *(_rounded(size) for size in working_sets_bytes if size > caches[0])}
    for size in [*sorted(size for size in sizes if size < largest), largest]:
        samples[size] = samples[size] + _read_samples(threads, size, size == largest, _period())
    peaks, cpus = _peak_samples(threads, _period())
    ceilings["probe_cpus"] = max(ceilings["probe_cpus"], cpus)
    for kind, (instruction, rates) in peaks.items():
        if max(rates) > max(ceilings["peak"].get(kind, [0.0])):
            ceilings.setdefault("instructions", {})[kind] = instruction
        ceilings["peak"][kind] = ceilings["peak"].get(kind, []) + rates
    ceilings["read"] = [{"working_set_bytes": size, "samples": samples[size]} for size in sorted(samples)]
    if ceilings not in machine["ceilings"]:
        machine["ceilings"].append(ceilings)


def add_working_set(ceilings: Ceilings, size_bytes: int) -> None:
    """Without a probe of its own size, work would be held to the bandwidth of a far smaller one."""
    sizes, size = [read["working_set_bytes"] for read in ceilings["read"]], _rounded(size_bytes)
    if sizes[0] < size < sizes[-1] and size not in sizes:
        samples = _read_samples(ceilings["threads"], size, False, _period())
        ceilings["read"].insert(bisect.bisect(sizes, size), {"working_set_bytes": size, "samples": samples})


def measure(
    data: ReportData, progress: Progress, parts: Sequence[Any] = (), judge: Callable[[], None] = lambda: None
) -> None:
    """Probes what the report's floors need. If anything then beats its floor, it probes again, and warns.

    `parts` is work outside the runs, to which `judge` gives its floors.
    """
    machine = data["machine"]
    working_sets = {machine["threads"]: [part["working_set_bytes"] for part in parts]}
    for run in data["runs"]:
        for phase in (run["phases"] or {}).values():
            if phase["working_set_bytes"] and run["settings"]["device"] == "cpu":
                working_sets.setdefault(floors.threads_of(run), []).append(phase["working_set_bytes"])
    # To predict what the idle cores would give.
    is_profiled = any(run["phases"] and run["runtime"] == "native" for run in data["runs"])
    if is_profiled and (most := findings.most_threads(data)) > (used := max(working_sets)):
        working_sets[most] = working_sets[used]

    def probe_all(tell: Progress) -> list[str]:
        for threads, sizes in working_sets.items():
            probe(machine, threads, sizes, tell)
        summary.summarise(data)
        judge()
        return list(_above_ceiling(data, parts))

    if probe_all(progress):
        forget()
        if suspects := probe_all(lambda _: progress("Some work beat its ceiling, so probing once more")):
            message = (
                f"Above the measured ceiling, also after a second probe: {', '.join(suspects)}. The data may have come "
                "from a cache that the probe had to share. If other programs were busy, close them and run again."
            )
            warnings.add(data, "above_ceiling", message)


def _above_ceiling(data: ReportData, parts: Sequence[Any]) -> Iterator[str]:
    named = [(f"{part['name']} alone", part["efficiency"]) for part in parts]
    for index, run in enumerate(data["runs"]):
        owner = f" of {names.title(data['runs'], index)}" if len(data["runs"]) > 1 else ""
        for name, phase in (run["phases"] or {}).items():
            rows = breakdown.by_component(phase, run["fused"])
            named += [(f"{name} {row['component']}{owner}", row["efficiency"]) for row in rows]
    return (f"{name} ({percent(share, 0)})" for name, share in named if share and share > SUSPECT_EFFICIENCY)
