"""The page of `profile`."""

from collections.abc import Iterator

from rich.console import RenderableType

from infer_prof.render import components, findings, overview, speed, verdict, widgets
from infer_prof.reports import names
from infer_prof.reports.schema import ReportData


def page(data: ReportData) -> Iterator[RenderableType]:
    runs = data["runs"]
    yield from overview.section(data)
    yield from speed.section(data)
    untimed = (index for index, run in enumerate(runs) if run["status"] == "ok" and not run["phases"])
    for line in dict.fromkeys(
        f"No components for {names.short(runs, i)}. {runs[i]['missing']['phases']}" for i in untimed
    ):
        yield widgets.note(line)
    points: dict[int, list[int]] = {}
    for index, run in enumerate(runs):
        if run["phases"]:
            points.setdefault(run["point"], []).append(index)
    for indices in points.values():
        yield from components.section(data, indices)
    yield from verdict.section(data)
    yield from findings.section(data)
