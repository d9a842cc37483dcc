"""End-to-end figures: how latencies are spread, and how speed follows a swept setting."""

from collections import defaultdict
from collections.abc import Iterator

from infer_prof.render.charts.figure import (
    COLOURS,
    DASHES,
    SYMBOLS,
    Chart,
    Json,
    View,
    axis,
    label,
    rows_axis,
    tooltips,
)
from infer_prof.render.text import duration, number
from infer_prof.reports import names
from infer_prof.reports.figures import Metric
from infer_prof.reports.schema import PHASES, WORKLOAD_KEYS, ReportData, Run

_LATENCIES = {"ttft_s": ("Time to first token", "request"), "itl_s": ("Time between tokens", "gap")}
_LOG_RATIO = 8


def _styles(runs: list[Run]) -> dict[str, int]:
    """A runtime keeps its colour in every chart."""
    return {name: place for place, name in enumerate(dict.fromkeys(run["label"] for run in runs))}


def latencies(data: ReportData) -> Iterator[Chart]:
    runs, styles = data["runs"], _styles(data["runs"])
    for name, (title, unit) in _LATENCIES.items():
        metrics = {index: metric for index, run in enumerate(runs) if (metric := run["metrics"].get(name))}
        traces = [
            {
                "type": "box",
                "orientation": "h",
                "x": [seconds * 1e3 for seconds in metric["samples"]],
                "y0": row,
                "boxpoints": "all",
                "pointpos": 0,
                "jitter": 0.6,
                "hoveron": "points",
                "line": {"width": 1.5},
                "marker": {"color": COLOURS[styles[runs[index]["label"]] % len(COLOURS)], "size": 5, "opacity": 0.8},
                **tooltips([label(duration(seconds), _spread(metric)) for seconds in metric["samples"]]),
            }
            for row, (index, metric) in enumerate(metrics.items())
        ]
        titles = [names.title(runs, index) for index in metrics]
        layout = {"xaxis": axis("ms", rangemode="tozero"), "yaxis": rows_axis(titles), "showlegend": False}
        if traces:
            yield Chart(title, f"a dot for each {unit}", [View("", traces, layout, 100 + 32 * len(traces))])


def _spread(metric: Metric) -> str:
    return f"median {duration(metric['median'])}, p95 {duration(metric['p95'])}, of {len(metric['samples']):,}"


def sweeps(data: ReportData) -> Iterator[Chart]:
    done = [run for run in data["runs"] if run["status"] == "ok"]
    # Within one runtime: two that differ in a setting make no sweep.
    swept = [
        key
        for key in WORKLOAD_KEYS
        if any(len({run["settings"][key] for run in done if run["label"] == name}) > 1 for name in _styles(done))
    ]
    for key in swept:
        for phase in PHASES:
            if not (traces := list(_curves(data["runs"], key, swept, f"{phase}_tok_s"))):
                continue
            steps = sorted({step for trace in traces for step in trace["x"]})
            words = key.replace("_", " ")
            layout = {
                "xaxis": axis(
                    words, tickvals=steps, type="log" if 0 < steps[0] * _LOG_RATIO <= steps[-1] else "linear"
                ),
                "yaxis": axis("tokens/s", rangemode="tozero"),
                "showlegend": True,
            }
            detail = "median, with the lowest and highest repeat"
            yield Chart(f"{phase.capitalize()} speed by {words}", detail, [View("", traces, layout)])


def _curves(runs: list[Run], key: str, swept: list[str], name: str) -> Iterator[Json]:
    """One for each runtime and each mix of the other swept settings."""
    curves: dict[tuple[str, str, int], dict[int, Metric]] = defaultdict(dict)
    styles = {}
    for index, run in enumerate(runs):
        if metric := run["metrics"].get(name):
            runtime, step = names.short(runs, index), run["settings"][key]
            rest = " ".join(f"-{other[0]} {run['settings'][other]}" for other in swept if other != key)
            twin = sum(each["label"] == run["label"] and each["point"] == run["point"] for each in runs[:index])
            curves[runtime, rest, twin][step] = metric
            styles[runtime] = _styles(runs)[run["label"]]
    mixes = list(dict.fromkeys(rest for _, rest, _ in curves))
    for (runtime, rest, _), points in curves.items():
        steps, title = sorted(points), f"{runtime} {rest}".strip()
        metrics, style = [points[step] for step in steps], styles[runtime]
        yield {
            "name": label(title),
            "mode": "lines+markers",
            "x": steps,
            "y": [metric["median"] for metric in metrics],
            "error_y": {
                "array": [metric["max"] - metric["median"] for metric in metrics],
                "arrayminus": [metric["median"] - metric["min"] for metric in metrics],
                "thickness": 1,
            },
            "line": {"color": COLOURS[style % len(COLOURS)], "dash": DASHES[mixes.index(rest) % len(DASHES)]},
            "marker": {"symbol": SYMBOLS[style % len(SYMBOLS)], "size": 8},
            **tooltips(
                [label(title, f"-{key[0]} {step}: {number(points[step]['median'])} tokens/s") for step in steps]
            ),
        }
