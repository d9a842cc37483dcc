"""Each component's rate against its arithmetic intensity, under the measured ceilings."""

import math
from typing import Any

from infer_prof.analysis import breakdown, floors
from infer_prof.pages.charts import GREY, Chart, Json, View, guide, label, log_axis, tooltips, view
from infer_prof.pages.text import duration, joined, number, percent, rounded
from infer_prof.record import names
from infer_prof.record.schema import Ceilings, ReportData, Run

REST = "the rest"
_SYMBOLS = {"prefill": "diamond", "decode": "circle"}
_STROKES = {"solid": "——", "dot": "······", "dash": "– – –"}


def describe(title: str, totals: dict[str, Any]) -> str:
    """The tooltip of some spans."""
    rates = (f"{number(totals[key])} {unit}" for key, unit in (("gb_s", "GB/s"), ("gflop_s", "GFLOP/s")) if totals[key])
    return label(
        title,
        f"{duration(totals['seconds'])}, {percent(totals['share'])} of the pass",
        joined(*rates),
        totals["efficiency"] and f"{totals['bound']}-bound, at {rounded(totals['efficiency'])} of peak",
        f"includes {', '.join(totals['fused'])}" if totals.get("fused") else None,
    )


def chart(data: ReportData, palette: dict[str, str]) -> Chart:
    runs, views = data["runs"], []
    for index, run in enumerate(runs):
        rows = [
            {**row, "phase": name, "intensity": row["flops"] / row["bytes"]}
            for name, phase in (run["phases"] or {}).items()
            for row in breakdown.by_component(phase, run["fused"])
            if row["gflop_s"] and row["bytes"]
        ]
        if rows and (ceilings := floors.ceilings_for(data["machine"], run)):
            views.append(_view(names.title(runs, index), run, rows, ceilings, palette))
    return Chart("Roofline", "◆ prefill · ● decode · sized by time", views)


def _view(name: str, run: Run, rows: list[dict[str, Any]], ceilings: Ceilings, palette: dict[str, str]) -> View:
    spans = (span for phase in (run["phases"] or {}).values() for span in phase["spans"])
    used = {kind for span in spans for kind in span["flops_by_kind"]} & ceilings["peak"].keys()
    peaks = {kind: peak / 1e9 for kind, peak in floors.peaks(ceilings).items() if kind in used or not used}
    memory_gb_s, cache_gb_s = floors.memory_bytes_s(ceilings) / 1e9, floors.read_bytes_s(ceilings, 0) / 1e9
    top = max(peaks.values())
    left = min(*(row["intensity"] for row in rows), top / cache_gb_s / 4) / 2
    right = max(*(row["intensity"] for row in rows), top / memory_gb_s * 4) * 2

    roofs = [
        guide(f"{place} {number(rate)} GB/s", [left, top / rate], [left * rate, top], dash)
        for place, rate, dash in (("memory", memory_gb_s, "solid"), ("cache", cache_gb_s, "dot"))
    ]
    for kind, peak in peaks.items():
        ends = [peak / cache_gb_s, right], [peak, peak]
        roofs.append(guide(f"{kind} {number(peak)} GFLOP/s", *ends, "solid" if peak == top else "dash"))
    marks = [
        _marks(part, colour, [row for row in rows if row["component"] == part]) for part, colour in palette.items()
    ]
    marks.append(_marks(REST, GREY, [row for row in rows if row["component"] not in palette]))
    key = "<br>".join(f"{roof['name']} {_STROKES[roof['line']['dash']]}" for roof in reversed(roofs))
    corner = {"xref": "paper", "yref": "paper", "x": 1, "y": 0, "xanchor": "right", "yanchor": "bottom"}
    axes = log_axis("FLOPs a byte", range=[math.log10(left), math.log10(right)]), log_axis("GFLOP/s")
    legend = {"text": key, "align": "right", "showarrow": False, "font": {"size": 11}, **corner}
    traces = [*(roof | {"showlegend": False} for roof in roofs), *(trace for trace in marks if trace["x"])]
    return view(name, traces, *axes, legend={"itemsizing": "constant"}, annotations=[legend])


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
        **tooltips([describe(f"{row['component']} in {row['phase']}", row) for row in rows]),
    }
