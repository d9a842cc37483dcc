"""The charts of the HTML page, as figures for plotly.js. Each is drawn for any report that holds its data."""

from infer_prof.render.charts import components, draft, kv, mask, others, roofline, speed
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
_SECTION_MAKERS = {"kv": kv.charts, "mask": mask.charts, "draft": draft.charts}


def of(data: ReportData) -> list[Chart]:
    makers = (*(make for section, make in _SECTION_MAKERS.items() if section in data), *_MAKERS)
    return [chart for make in makers for chart in make(data) if chart.views]
