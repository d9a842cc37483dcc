"""The page of `bench`."""

from collections.abc import Iterator

from rich.console import RenderableType

from infer_prof.render import overview, speed
from infer_prof.reports.schema import ReportData


def page(data: ReportData) -> Iterator[RenderableType]:
    yield from overview.section(data)
    yield from speed.section(data)
