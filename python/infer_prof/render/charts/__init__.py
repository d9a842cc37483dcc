"""The charts of the HTML page, as figures for plotly.js. Each is drawn for any report that holds its data."""

from infer_prof.render.charts import components, others, roofline, speed
from infer_prof.render.charts.figure import Chart
from infer_prof.reports.schema import ReportData

_MAKERS = (
    components.stacks,
    components.heat_map,
    roofline.roofline,
    speed.latencies,
    speed.sweeps,
    others.bandwidth,
    others.errors,
    others.changes,
)


def of(data: ReportData) -> list[Chart]:
    return [chart for make in _MAKERS for chart in make(data) if chart.views]
