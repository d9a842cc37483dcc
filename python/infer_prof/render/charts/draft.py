"""The charts of a `draft` report."""

from collections.abc import Iterator

from infer_prof.render.charts.figure import (
    COLOURS,
    GREY,
    SYMBOLS,
    Chart,
    Json,
    View,
    axis,
    label,
    log_axis,
    rows_axis,
    tooltips,
)
from infer_prof.render.draft import FIELDS, GPU_METHODS, METHODS, by_group, fixed, setting, times
from infer_prof.render.text import counted, duration, interval
from infer_prof.reports.draft_schema import SWEPT, DraftCell, DraftPassCost, DraftPrompt
from infer_prof.reports.figures import Estimate
from infer_prof.reports.schema import ReportData

_LEGEND = METHODS | GPU_METHODS | {"plain": "plain scan", "simd": "SIMD scan", "index_moving": "index, moving"}
_COLOURS = (*COLOURS[:6], GREY, COLOURS[6])


def charts(data: ReportData) -> Iterator[Chart]:
    section = data["draft"]
    for group, cells in by_group(section).items():
        yield _group(group, cells)
    if section["prompts"]:
        yield _speedups(section["prompts"])
    if section["pass_costs"]:
        yield _pass_costs(section["pass_costs"])


def _errors(points: list[tuple[float | None, float, float | None]]) -> Json:
    """From (low, value, high)."""
    return {
        "array": [None if high is None else high - value for _, value, high in points],
        "arrayminus": [None if low is None else value - low for low, value, _ in points],
        "thickness": 1,
    }


def _group(group: int, cells: list[DraftCell]) -> Chart:
    traces, field = [], SWEPT[group]
    for place, (name, title) in enumerate(_LEGEND.items()):
        timed = {
            column: cell["timings"][name] for column, cell in enumerate(cells) if cell["timings"][name]["median_s"]
        }
        points = [
            (1e6 * (timing["p25_s"] or 0), 1e6 * (timing["median_s"] or 0), 1e6 * (timing["p75_s"] or 0))
            for timing in timed.values()
        ]
        if timed:
            traces.append(
                {
                    "name": title,
                    "mode": "markers" if field == "hit" else "lines+markers",
                    "x": list(timed),
                    "y": [median for _, median, _ in points],
                    "error_y": _errors([*points]),
                    "marker": {"color": _COLOURS[place], "symbol": SYMBOLS[place], "size": 8},
                    **tooltips([label(f"{title}: {duration(timing['median_s'])}") for timing in timed.values()]),
                }
            )
    ticks = {"tickvals": list(range(len(cells))), "ticktext": [label(setting(cell)) for cell in cells]}
    layout = {
        "xaxis": axis(FIELDS[field], showgrid=False, **ticks),
        "yaxis": log_axis("µs a step", tickformat=",~r"),
        "showlegend": True,
    }
    return Chart(f"Search time by {FIELDS[field]}", f"group {group} · {fixed(cells[0])}", [View("", traces, layout)])


def _speedups(prompts: list[DraftPrompt]) -> Chart:
    series: dict[str, list[Estimate | None]] = {
        "decode only": [prompt["decode_speedup"] for prompt in prompts],
        "with prefill": [prompt["total_speedup"] for prompt in prompts],
    }
    traces = []
    for place, (name, estimates) in enumerate(series.items()):
        known = {row: estimate for row, estimate in enumerate(estimates) if estimate}
        texts = [label(f"{name}: {times(each['value'])} ({interval(each, times)})") for each in known.values()]
        traces.append(
            {
                "name": name,
                "type": "bar",
                "orientation": "h",
                "x": [each["value"] for each in known.values()],
                "y": list(known),
                "error_x": _errors([(each["low"], each["value"], each["high"]) for each in known.values()])
                | {"color": GREY},
                "marker": {"color": COLOURS[place]},
                **tooltips(texts),
            }
        )
    plain = {
        "type": "line",
        "x0": 1,
        "x1": 1,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": GREY, "dash": "dash"},
    }
    layout = {
        "xaxis": axis("speed over plain greedy", ticksuffix="×", rangemode="tozero"),
        "yaxis": rows_axis([prompt["name"] for prompt in prompts]),
        "barmode": "group",
        "shapes": [plain],
        "showlegend": True,
    }
    return Chart("Speed-up by prompt", "with 95% intervals", [View("", traces, layout)])


def _pass_costs(costs: list[DraftPassCost]) -> Chart:
    texts = [
        label(f"{counted(cost['tokens'], 'token')}: {times(cost['relative'])}", counted(cost["passes"], "step"))
        for cost in costs
    ]
    trace = {
        "mode": "lines+markers",
        "x": [cost["tokens"] for cost in costs],
        "y": [cost["relative"] for cost in costs],
        "marker": {"color": COLOURS[0], "size": 8},
        **tooltips(texts),
    }
    layout = {
        "xaxis": axis("tokens in the pass", dtick=1, showgrid=False),
        "yaxis": axis("time over a plain step", ticksuffix="×", rangemode="tozero"),
        "showlegend": False,
    }
    return Chart("Cost of a step", "a draft pays if its step yields more tokens than this", [View("", [trace], layout)])
