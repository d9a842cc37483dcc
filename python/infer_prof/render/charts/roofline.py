"""Each component's rate against its arithmetic intensity, under the measured ceilings."""

import math
from collections.abc import Iterator
from typing import Any

from infer_prof.render.charts import components
from infer_prof.render.charts.figure import GREY, Chart, Json, View, label, log_axis, tooltips
from infer_prof.render.text import number
from infer_prof.reports import breakdown, floors, names
from infer_prof.reports.schema import Ceilings, ReportData, Run

_SYMBOLS = {"prefill": "diamond", "decode": "circle"}
_STROKES = {"solid": "——", "dot": "······", "dash": "– – –"}


def roofline(data: ReportData) -> Iterator[Chart]:
    runs, palette = data["runs"], components.colours(data)
    views = []
    for index, run in enumerate(runs):
        rows = [
            {**row, "phase": name, "intensity": row["flops"] / row["bytes"]}
            for name, phase in (run["phases"] or {}).items()
            for row in breakdown.by_component(phase, run["fused"])
            if row["gflop_s"] and row["bytes"]
        ]
        if rows and (ceilings := floors.ceilings_for(data["machine"], run)):
            views.append(_view(names.title(runs, index), run, rows, ceilings, palette))
    yield Chart("Roofline", "◆ prefill · ● decode · sized by time", views)


def _view(name: str, run: Run, rows: list[dict[str, Any]], ceilings: Ceilings, palette: dict[str, str]) -> View:
    spans = (span for phase in (run["phases"] or {}).values() for span in phase["spans"])
    used = {kind for span in spans for kind in span["flops_by_kind"]} & ceilings["peak"].keys()
    peaks = {kind: max(samples) / 1e9 for kind, samples in ceilings["peak"].items() if kind in used or not used}
    memory_gb_s, cache_gb_s = max(ceilings["read"][-1]["samples"]) / 1e9, floors.read_bytes_s(ceilings, 0) / 1e9
    top = max(peaks.values())
    left = min(*(row["intensity"] for row in rows), top / cache_gb_s / 4) / 2
    right = max(*(row["intensity"] for row in rows), top / memory_gb_s * 4) * 2

    roofs = [
        _roof(f"{place} {number(rate)} GB/s", [left, top / rate], [left * rate, top], dash)
        for place, rate, dash in (("memory", memory_gb_s, "solid"), ("cache", cache_gb_s, "dot"))
    ]
    roofs += [
        _roof(
            f"{kind} {number(peak)} GFLOP/s",
            [peak / cache_gb_s, right],
            [peak, peak],
            "solid" if peak == top else "dash",
        )
        for kind, peak in peaks.items()
    ]
    marks = [
        _marks(part, colour, [row for row in rows if row["component"] == part]) for part, colour in palette.items()
    ]
    marks.append(_marks(components.REST, GREY, [row for row in rows if row["component"] not in palette]))
    key = "<br>".join(f"{roof['name']} {_STROKES[roof['line']['dash']]}" for roof in reversed(roofs))
    corner = {"xref": "paper", "yref": "paper", "x": 1, "y": 0, "xanchor": "right", "yanchor": "bottom"}
    layout = {
        "xaxis": log_axis("FLOPs a byte", range=[math.log10(left), math.log10(right)]),
        "yaxis": log_axis("GFLOP/s"),
        "legend": {"itemsizing": "constant"},
        "annotations": [{"text": key, "align": "right", "showarrow": False, "font": {"size": 11}, **corner}],
    }
    return View(name, [*roofs, *(trace for trace in marks if trace["x"])], layout)


def _roof(name: str, x: list[float], y: list[float], dash: str) -> Json:
    line = {"color": GREY, "width": 1.5, "dash": dash}
    return {
        "name": label(name),
        "x": x,
        "y": y,
        "mode": "lines",
        "line": line,
        "showlegend": False,
        "hoverinfo": "skip",
    }


def _marks(name: str, colour: str, rows: list[dict[str, Any]]) -> Json:
    return {
        "name": label(name),
        "mode": "markers",
        "x": [row["intensity"] for row in rows],
        "y": [row["gflop_s"] for row in rows],
        "marker": {
            "color": colour,
            "symbol": [_SYMBOLS.get(row["phase"], "square") for row in rows],
            "size": [7 + 16 * math.sqrt(row["share"]) for row in rows],
            "opacity": 0.9,
        },
        **tooltips([components.describe(f"{row['component']} in {row['phase']}", row) for row in rows]),
    }
