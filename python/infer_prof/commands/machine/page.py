"""The page of `machine`."""

from collections.abc import Iterator
from typing import Any

from infer_prof.analysis import floors
from infer_prof.pages.blocks import Block, Column, Heading, bars, details, facts, label, table
from infer_prof.pages.charts import Chart, axis, log_axis, plot, series
from infer_prof.pages.text import counted, joined, number, size
from infer_prof.record.schema import Ceilings, ReportData
from infer_prof.views import overview

_KINDS = {"int8": "8-bit integers", "int6": "integers of up to 6 bits"}


def page(data: ReportData) -> Iterator[Block]:
    machine = data["machine"]
    caches = joined(*(f"{level} {size(size_bytes)}" for level, size_bytes in machine["cache_bytes"].items()))
    rows = {"Machine": overview.machine_line(machine), "System": machine["os"], "Caches": caches or "unknown"}
    yield facts([*rows.items(), ("Kernels", machine["isa"])])
    if len(every := machine["ceilings"]) == 1:
        yield from _ceilings(every[0])
    elif every:
        best = [
            {"threads": each["threads"], "read_gb_s": floors.memory_bytes_s(each) / 1e9}
            | {f"{kind}_gflop_s": peak / 1e9 for kind, peak in floors.peaks(each).items()}
            for each in every
        ]
        peaks = (Column(f"{kind}_gflop_s", kind, number) for kind in every[0]["peak"])
        yield Heading("Ceilings", "main memory, and GFLOP/s by number format")
        yield table("ceilings", best, Column("threads", "threads"), Column("read_gb_s", "GB/s", number), *peaks)
        yield from details(*map(_ceilings, every))


def _ceilings(ceilings: Ceilings) -> Iterator[Block]:
    def rates(samples: list[float], unit: str) -> dict[str, Any]:
        return {"threads": ceilings["threads"], unit: max(samples) / 1e9, f"worst_{unit}": min(samples) / 1e9}

    about = f"{counted(ceilings['threads'], 'thread')} · a ceiling is the best of its samples"
    reads = [
        rates(each["samples"], "gb_s") | {"working_set_bytes": each["working_set_bytes"]} for each in ceilings["read"]
    ]
    yield Heading("Read bandwidth", about)
    yield table(
        "bandwidth",
        reads,
        Column("working_set_bytes", "working set", size),
        *(Column("gb_s", "best GB/s", number), Column("worst_gb_s", "worst", number)),
        bars("gb_s", 30, max(row["gb_s"] for row in reads)),
        label("", of_row=lambda row: "main memory" * (row is reads[-1])),
    )
    peaks = [
        rates(samples, "gflop_s") | {"format": kind, "instruction": ceilings.get("instructions", {}).get(kind)}
        for kind, samples in ceilings["peak"].items()
    ]
    figures = Column("gflop_s", "best GFLOP/s", number), Column("worst_gflop_s", "worst", number)
    meaning = label("", of_row=lambda row: _KINDS.get(row["format"], ""))
    yield Heading("Peak arithmetic", about)
    yield table("peaks", peaks, label("format"), *figures, label("instruction", "best instruction"), meaning)


def charts(data: ReportData) -> Iterator[Chart]:
    traces = []
    for place, ceilings in enumerate(data["machine"]["ceilings"]):
        rates = {probe["working_set_bytes"]: max(probe["samples"]) / 1e9 for probe in ceilings["read"]}
        texts = (f"{size(held)}: {number(rate)} GB/s" for held, rate in rates.items())
        traces.append(series(counted(ceilings["threads"], "thread"), place, rates, rates.values(), texts))
    axes = log_axis("working set", tickformat="~s", ticksuffix="B"), axis("GB/s", rangemode="tozero")
    yield plot("Read bandwidth by working set", "the best sample", traces, *axes, is_wide=True)
