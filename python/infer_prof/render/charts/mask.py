"""The charts of a `mask` report."""

from collections.abc import Iterator

from infer_prof.render.charts.figure import Chart
from infer_prof.reports.schema import ReportData


def charts(data: ReportData) -> Iterator[Chart]:
    yield from ()
