"""Where the time goes: by component for each runtime, and by layer and component."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from infer_prof.analysis import breakdown
from infer_prof.analysis.metrics import PASSES
from infer_prof.pages.charts import COLOURS, GREY, Chart, Json, View, axis, label, plot, rows_axis, tooltips, view
from infer_prof.pages.text import duration, joined, percent
from infer_prof.record import names
from infer_prof.record.schema import PHASES, Phase, ReportData
from infer_prof.views import roofline, speed_charts
from infer_prof.views.roofline import REST, describe

_TICKS_S = [step * 10.0**power for power in range(-9, 3) for step in (1, 3)]


def _timed(data: ReportData, name: str) -> list[tuple[int, str, Phase]]:
    """The index, title and phase of each run that has this phase."""
    runs = data["runs"]
    return [(i, names.title(runs, i), (runs[i]["phases"] or {})[name]) for i in breakdown.timed(runs, name)]


def _colours(data: ReportData) -> dict[str, str]:
    """For the components with the largest shares. More colours could not be told apart."""
    shares: dict[str, float] = defaultdict(float)
    for name in PHASES:
        for _, _, phase in _timed(data, name):
            for row in breakdown.by_component(phase, {}):
                shares[row["component"]] += row["share"]
    return dict(zip(sorted(shares, key=lambda component: -shares[component]), COLOURS, strict=False))


def charts(data: ReportData) -> Iterator[Chart]:
    palette = _colours(data)
    yield from _stacks(data, palette)
    yield from _heat_map(data)
    yield roofline.chart(data, palette)
    yield from speed_charts.charts(data)


def _stacks(data: ReportData, palette: dict[str, str]) -> Iterator[Chart]:
    for name, detail in PASSES.items():
        if not (runs := _timed(data, name)):
            continue
        rows = [breakdown.by_component(phase, data["runs"][index]["fused"]) for index, _, phase in runs]
        traces = [_band(component, colour, rows) for component, colour in palette.items()]
        traces.append(_rest([[row for row in each if row["component"] not in palette] for each in rows]))
        axes = axis("ms"), rows_axis([title for _, title, _ in runs])
        layout: Json = {"barmode": "stack", "bargap": 0.3, "uniformtext": {"mode": "hide", "minsize": 11}}
        title, drawn = f"{name.capitalize()} time by component", [trace for trace in traces if trace["x"]]
        yield plot(title, f"{detail} · with instruments", drawn, *axes, height_px=130 + 44 * len(runs), **layout)


def _band(component: str, colour: str, runs: list[list[dict[str, Any]]]) -> Json:
    rows = {place: row for place, each in enumerate(runs) for row in each if row["component"] == component}
    texts = [describe(component, row) for row in rows.values()]
    return _bars(component, colour, {place: [row] for place, row in rows.items()}, texts)


def _rest(runs: list[list[dict[str, Any]]]) -> Json:
    groups = {place: rows for place, rows in enumerate(runs) if rows}
    texts = [label(*(f"{row['component']}: {duration(row['seconds'])}" for row in rows)) for rows in groups.values()]
    return _bars(REST, GREY, groups, texts)


def _bars(name: str, colour: str, groups: dict[int, list[dict[str, Any]]], texts: list[str]) -> Json:
    return {
        "type": "bar",
        "orientation": "h",
        "name": label(name),
        "y": list(groups),
        "x": [sum(row["seconds"] for row in rows) * 1e3 for rows in groups.values()],
        "text": [label(percent(sum(row["share"] for row in rows), 0)) for rows in groups.values()],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "textfont": {"color": "white" if colour == COLOURS[0] else "black"},
        "marker": {"color": colour},
        **tooltips(texts),
    }


def _heat_map(data: ReportData) -> Iterator[Chart]:
    views = [
        _heat_view(joined(name, title), phase)
        for name in reversed(PHASES)
        for _, title, phase in _timed(data, name)
        if any(span["layer"] is not None for span in phase["spans"])
    ]
    yield Chart("Time by layer and component", "log scale", views)


def _heat_view(name: str, phase: Phase) -> View:
    spans = {(span["component"], span["layer"]): span for span in phase["spans"] if span["layer"] is not None}
    components = list(dict.fromkeys(component for component, _ in spans))
    layers = sorted({layer for _, layer in spans if layer is not None})
    grid = [[spans.get((component, layer)) for layer in layers] for component in components]
    texts = [
        [
            describe(f"L{span['layer']} {span['component']}", breakdown.totals([span], phase)) if span else ""
            for span in row
        ]
        for row in grid
    ]
    trace = {
        "type": "heatmap",
        "x": layers,
        "z": [[math.log10(span["seconds"]) if span and span["seconds"] > 0 else None for span in row] for row in grid],
        "xgap": 1,
        "ygap": 1,
        "hoverongaps": False,
        "colorscale": "Viridis",
        "colorbar": {
            "thickness": 10,
            "outlinewidth": 0,
            "tickvals": [math.log10(tick) for tick in _TICKS_S],
            "ticktext": [duration(tick) for tick in _TICKS_S],
        },
        **tooltips(texts),
    }
    return view(name, [trace], axis("layer", showgrid=False, dtick=1 + len(layers) // 16), rows_axis(components))
