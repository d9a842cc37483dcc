"""What all charts share."""

import html
from dataclasses import dataclass
from typing import Any

from infer_prof.reports import names
from infer_prof.reports.schema import Phase, ReportData

Json = dict[str, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart, without their black.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
GREY = "#999999"
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "x", "triangle-down", "star")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")


@dataclass
class View:
    name: str
    traces: list[Json]
    layout: Json
    height_px: int = 360


@dataclass
class Chart:
    title: str
    detail: str
    views: list[View]
    """The reader picks one."""
    is_wide: bool = False


def label(*lines: str | None) -> str:
    """Plotly reads tags in its strings, so every string from a report goes through here."""
    return "<br>".join(html.escape(line, quote=False) for line in lines if line)


def tooltips(texts: list[str] | list[list[str]]) -> Json:
    return {"hovertext": texts, "hoverinfo": "text"}


def axis(title: str, **settings: Any) -> Json:
    return {"title": {"text": label(title)}, **settings}


def log_axis(title: str, **settings: Any) -> Json:
    return axis(title, type="log", **{"dtick": 1, "tickformat": ",~g", "minor": {"showgrid": False}, **settings})


def rows_axis(titles: list[str]) -> Json:
    """For rows at 0, 1, 2..., from the top. Plotly's categories would merge two rows of one name."""
    return {
        "tickvals": list(range(len(titles))),
        "ticktext": [label(title) for title in titles],
        "range": [len(titles) - 0.5, -0.5],
        "showgrid": False,
    }


def timed(data: ReportData, name: str) -> list[tuple[int, str, Phase]]:
    """The index, title and phase of each run that has this phase."""
    runs = data["runs"]
    return [
        (index, names.title(runs, index), run["phases"][name])
        for index, run in enumerate(runs)
        if run["phases"] and name in run["phases"]
    ]
