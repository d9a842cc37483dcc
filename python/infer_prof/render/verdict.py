"""The summary: what bounds each phase, and what measuring it cost."""

from collections.abc import Iterator

from rich.console import RenderableType

from infer_prof.render import widgets
from infer_prof.render.text import duration, interval, percent
from infer_prof.reports import breakdown, names
from infer_prof.reports.schema import Phase, ReportData, Run

_BOUNDS = {"memory": "reading weights and KV", "cache": "cache bandwidth", "compute": "arithmetic"}


def _bottleneck(run: Run, phase: Phase) -> str:
    rows = breakdown.by_component(phase, run["fused"])
    top, whole = rows[0], breakdown.totals(phase["spans"], phase)
    text = f"The bottleneck is {top['component']}: {percent(top['share'], 0)} of {duration(phase['seconds'])}"
    text += f", {top['bound']}-bound, at {percent(top['efficiency'], 0)} of its ceiling." if top["efficiency"] else "."
    if whole["floor_s"]:
        text += (
            f" The pass's floor, set mostly by {_BOUNDS[whole['bound']]}, is {duration(whole['floor_s'])}, or "
            f"{percent(whole['efficiency'], 0)} of its time."
        )
    return text


def _overhead(name: str, phase: Phase) -> str:
    def signed(share: float) -> str:
        return percent(share, signed=True)

    facts = [f"components cover {percent(phase['coverage'])}"]
    if phase["lap_overhead"] is not None:
        facts.append(f"{phase['laps']:,.0f} laps cost {percent(phase['lap_overhead'], 2)}")
    if overhead := phase["overhead"]:
        facts.append(f"instrumented against plain requests {signed(overhead['value'])} ({interval(overhead, signed)})")
    return f"In {name}, {'; '.join(facts)}."


def section(data: ReportData) -> Iterator[RenderableType]:
    runs = data["runs"]
    timed = [index for index, run in enumerate(runs) if run["phases"]]
    for index in timed:
        phases = runs[index]["phases"] or {}
        yield widgets.heading("Summary", names.title(runs, index) if len(runs) > 1 else "")
        rows = [(name.capitalize(), _bottleneck(runs[index], phase)) for name, phase in phases.items()]
        # Side by side, the table of components has the overheads.
        if runs[index]["lap_s"] or sum(runs[other]["point"] == runs[index]["point"] for other in timed) == 1:
            rows.append(("Overhead", "\n".join(_overhead(name, phase) for name, phase in phases.items())))
        yield widgets.facts(rows)
    if timed and data["model"] and data["model"]["random_weights"]:
        yield widgets.note("The weights are random. They cost about the time that real ones do.", "yellow")
