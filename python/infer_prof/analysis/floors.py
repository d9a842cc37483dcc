"""The least time that a piece of work could take on the measured machine."""

from dataclasses import dataclass

from infer_prof.record.schema import Bound, Ceilings, Machine, Run, Work


def ceilings_at(machine: Machine, threads: int | None) -> Ceilings | None:
    return next((ceilings for ceilings in machine["ceilings"] if ceilings["threads"] == threads), None)


def threads_of(run: Run) -> int:
    """A peer that keeps its own default may use other threads than the workload's."""
    return int(run["settings"].get("threads_used") or run["settings"]["threads"])


def ceilings_for(machine: Machine, run: Run) -> Ceilings | None:
    """They are the CPU's, so they say nothing of a run that is even partly elsewhere."""
    return ceilings_at(machine, threads_of(run)) if run["settings"].get("device") == "cpu" else None


def memory_bytes_s(ceilings: Ceilings) -> float:
    return max(ceilings["read"][-1]["samples"])


def peaks(ceilings: Ceilings) -> dict[str, float]:
    """Number format -> operations a second."""
    return {kind: max(samples) for kind, samples in ceilings["peak"].items()}


def cpus_of(machine: Machine) -> float:
    """The CPUs' worth of time that it may use."""
    return min(machine["usable_cpus"], machine["cpu_quota"] or machine["usable_cpus"])


def read_bytes_s(ceilings: Ceilings, working_set_bytes: int) -> float:
    """By the largest probe that is no larger than the working set, or by a larger one if that was faster."""
    sizes = [probe["working_set_bytes"] for probe in ceilings["read"]]
    nearest = max((size for size in sizes if size <= working_set_bytes), default=0)
    return max(max(probe["samples"]) for probe in ceilings["read"] if probe["working_set_bytes"] >= nearest)


@dataclass(frozen=True)
class Limits:
    """What bounds the work of one pass."""

    stream_bytes_s: float
    """For weights and KV entries, which a pass reads once, so that only a cache that holds all of them can help."""
    cache_bytes_s: float
    """For activations, which one operation hands to the next."""
    flop_s: dict[str, float]

    @classmethod
    def of(cls, ceilings: Ceilings | None, working_set_bytes: int | None) -> "Limits | None":
        if ceilings is None or working_set_bytes is None:
            return None
        return cls(read_bytes_s(ceilings, working_set_bytes), read_bytes_s(ceilings, 0), peaks(ceilings))


def set_floor(work: Work, seconds: float, limits: Limits | None) -> None:
    """Writes `floor_s`, `bound` and `efficiency`, which may exceed 1."""
    work["floor_s"] = work["bound"] = work["efficiency"] = None
    if limits is None or work["bytes"] is None or work["flops"] is None:
        return
    if work["flops"] and not (work["flops_by_kind"] and work["flops_by_kind"].keys() <= limits.flop_s.keys()):
        return
    activation_bytes = work["activation_bytes"] or 0
    floors_s: dict[Bound, float] = {
        "memory": (work["bytes"] - activation_bytes) / limits.stream_bytes_s,
        "cache": activation_bytes / limits.cache_bytes_s,
        "compute": sum(flops / limits.flop_s[kind] for kind, flops in work["flops_by_kind"].items()),
    }
    bound = max(floors_s, key=floors_s.__getitem__)
    if floors_s[bound]:
        work["floor_s"], work["bound"] = floors_s[bound], bound
        work["efficiency"] = floors_s[bound] / seconds if seconds else None
