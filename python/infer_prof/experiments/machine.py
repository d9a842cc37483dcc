"""This machine's ceilings."""

from collections.abc import Sequence

from infer_prof import host
from infer_prof.experiments import cautions, ceilings, plan, record
from infer_prof.reports import Report

_WORKING_SETS_BYTES = tuple(megabytes << 20 for megabytes in (2, 8, 32, 128))


def machine(*, threads: int | Sequence[int] | None = None, progress: record.Progress | None = None) -> Report:
    """Measures read bandwidth, from L1 to main memory, and the peak of each number format."""
    counts = plan.sweep("threads", host.default_threads() if threads is None else threads)
    data = record.begin("machine", {"threads": counts}, counts[0])
    ceilings.forget()
    for count in counts:
        ceilings.probe(data["machine"], count, _WORKING_SETS_BYTES, progress or record.silent)
    cautions.of_threads(data, counts)
    return record.finish(data)
