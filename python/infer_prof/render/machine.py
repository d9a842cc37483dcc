"""The page of `machine`."""

from collections.abc import Iterator

from rich.console import RenderableType

from infer_prof.render import overview, widgets
from infer_prof.render.text import ABSENT, counted, joined, number, size
from infer_prof.reports.schema import Machine, ReportData

_KINDS = {"int8": "8-bit integers", "int6": "integers of up to 6 bits"}


def _caches(machine: Machine) -> str:
    return joined(*(f"{level} {size(size_bytes)}" for level, size_bytes in machine["cache_bytes"].items()))


def page(data: ReportData) -> Iterator[RenderableType]:
    machine = data["machine"]
    yield overview.title(data)
    yield widgets.facts(
        [
            ("Machine", overview.machine_line(machine)),
            ("System", machine["os"]),
            ("Caches", _caches(machine) or "unknown"),
            ("Kernels", machine["isa"]),
        ]
    )
    for ceilings in machine["ceilings"]:
        detail = f"{counted(ceilings['threads'], 'thread')} · a ceiling is the best of its samples"
        table = widgets.table(">working set", ">best GB/s", ">worst", "", "")
        fastest = max(max(probe["samples"]) for probe in ceilings["read"])
        for probe in ceilings["read"]:
            best, worst = max(probe["samples"]), min(probe["samples"])
            place = "main memory" if probe is ceilings["read"][-1] else ""
            cells = (size(probe["working_set_bytes"]), number(best / 1e9), number(worst / 1e9))
            table.add_row(*cells, widgets.bar(best / fastest, 30), place)
        yield widgets.heading("Read bandwidth", detail)
        yield table
        table = widgets.table("format", ">best GFLOP/s", ">worst", "best instruction", "")
        for kind, samples in ceilings["peak"].items():
            rates = number(max(samples) / 1e9), number(min(samples) / 1e9)
            table.add_row(kind, *rates, ceilings.get("instructions", {}).get(kind, ABSENT), _KINDS.get(kind, ""))
        yield widgets.heading("Peak arithmetic", detail)
        yield table
