"""The charts of reports that hold no runs."""

from collections.abc import Iterator

from infer_prof.render.charts.figure import (
    COLOURS,
    GREY,
    SYMBOLS,
    Chart,
    View,
    axis,
    label,
    log_axis,
    rows_axis,
    tooltips,
)
from infer_prof.render.text import counted, duration, interval, joined, number, percent, size
from infer_prof.reports.schema import ReportData

_VERDICT_MARKS = {"slower": (COLOURS[5], "triangle-right"), "faster": (COLOURS[0], "triangle-left")}


def bandwidth(data: ReportData) -> Iterator[Chart]:
    if data["kind"] != "machine" or not data["machine"]["ceilings"]:
        return
    traces = []
    for place, ceilings in enumerate(data["machine"]["ceilings"]):
        rates = {probe["working_set_bytes"]: max(probe["samples"]) / 1e9 for probe in ceilings["read"]}
        traces.append(
            {
                "name": counted(ceilings["threads"], "thread"),
                "mode": "lines+markers",
                "x": list(rates),
                "y": list(rates.values()),
                "marker": {"color": COLOURS[place % len(COLOURS)], "symbol": SYMBOLS[place % len(SYMBOLS)], "size": 8},
                **tooltips([f"{size(held)}: {number(rate)} GB/s" for held, rate in rates.items()]),
            }
        )
    layout = {
        "xaxis": log_axis("working set", tickformat="~s", ticksuffix="B"),
        "yaxis": axis("GB/s", rangemode="tozero"),
        "showlegend": True,
    }
    yield Chart("Read bandwidth by working set", "the best sample", [View("", traces, layout)], is_wide=True)


def errors(data: ReportData) -> Iterator[Chart]:
    if "check" not in data:
        return
    stages = data["check"]["stages"]
    titles = [stage["stage"] if stage["layer"] is None else f"L{stage['layer']}" for stage in stages]
    series = {"so far": [stage["error"] for stage in stages], "its own": [stage["own_error"] for stage in stages]}
    traces = [
        {
            "name": name,
            "mode": "lines+markers",
            "x": [label(title) for title in titles],
            "y": [value or None for value in values],  # A log axis has no 0.
            "marker": {"color": COLOURS[place], "symbol": SYMBOLS[place]},
            **tooltips(
                [label(f"{title}, {name}: {number(value)}") for title, value in zip(titles, values, strict=True)]
            ),
        }
        for place, (name, values) in enumerate(series.items())
    ]
    ends = {"x": [label(titles[0]), label(titles[-1])], "y": [data["check"]["tolerance"]] * 2}
    traces.append({"name": "limit of its own", "mode": "lines", "line": {"color": GREY, "dash": "dash"}, **ends})
    layout = {"xaxis": {"showgrid": False, "tickangle": -90}, "yaxis": log_axis("relative error", tickformat=".0e")}
    yield Chart("Error by stage", "against transformers", [View("", traces, layout)], is_wide=True)


def changes(data: ReportData) -> Iterator[Chart]:
    def signed(share: float) -> str:
        return percent(share, signed=True)

    views = []
    for pair in data["diff"]["pairs"] if "diff" in data else []:
        rows = [change for change in pair["changes"] if change["scope"] != "layer"]
        titles = [joined(row["phase"], row["name"]) for row in rows]
        estimates = [row["change"] for row in rows]
        marks = [_VERDICT_MARKS.get(row["verdict"], (GREY, "circle")) for row in rows]
        texts = [
            label(
                f"{title}: {row['verdict']}",
                f"{duration(row['old_s'])} to {duration(row['new_s'])}",
                f"{signed(row['change']['value'])} ({interval(row['change'], signed)})",
            )
            for title, row in zip(titles, rows, strict=True)
        ]
        trace = {
            "mode": "markers",
            "x": [each["value"] for each in estimates],
            "y": list(range(len(rows))),
            "error_x": {
                "array": [None if each["high"] is None else each["high"] - each["value"] for each in estimates],
                "arrayminus": [None if each["low"] is None else each["value"] - each["low"] for each in estimates],
                "color": GREY,
                "thickness": 1,
            },
            "marker": {"color": [colour for colour, _ in marks], "symbol": [symbol for _, symbol in marks], "size": 10},
            **tooltips(texts),
        }
        # A tiny component's interval can be many times as wide as the changes that matter.
        reach = max([0.25, *(1.3 * abs(each["value"]) for each in estimates)])
        x_axis = axis("change in time", tickformat="+.0%", zeroline=True, range=[max(-reach, -1), reach])
        if rows:
            views.append(
                View(pair["label"], [trace], {"xaxis": x_axis, "yaxis": rows_axis(titles)}, 80 + 20 * len(rows))
            )
    yield Chart("Changes", "▶ slower · ◀ faster · ● no clear change · with intervals", views, is_wide=True)
