"""The charts of a `kv` report."""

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
from infer_prof.render.kv import MIB
from infer_prof.render.text import counted, interval, number
from infer_prof.reports.figures import Estimate
from infer_prof.reports.kv_figures import grouped
from infer_prof.reports.kv_schema import BASELINE, PERPLEXITY, KvResult
from infer_prof.reports.schema import ReportData

_SCORE_COLOURS = [[0, COLOURS[5]], [0.5, "#F2E8DC"], [1, COLOURS[0]]]


def charts(data: ReportData) -> Iterator[Chart]:
    kv = data["kv"]
    by_task = grouped(kv["results"], lambda result: result["task"])
    metrics = {task["label"]: task["metric"] for task in kv["config"]["tasks"]}
    names = {policy["label"]: policy["name"] for policy in kv["config"]["policies"]}
    views = [_trade_off(task, results, names, metrics[task] == PERPLEXITY) for task, results in by_task.items()]
    yield Chart("Quality against memory", "the dashed line is the frontier · 95% intervals", views, is_wide=True)
    grids = [_grid(task, results) for task, results in by_task.items() if results[0]["cells"]]
    yield Chart("Needle by length and depth", "the score · in brackets where none finds nothing", grids, is_wide=True)


def _mib(result: KvResult) -> float:
    return result["compressed"]["held_bytes"]["mean"] / MIB


def _trade_off(task: str, results: list[KvResult], names: dict[str, str], is_text: bool) -> View:
    scale = 1 if is_text else 100

    def show(value: float) -> str:
        return number(scale * value)

    def whiskers(result: KvResult) -> Estimate:
        """Texts differ far more than policies do, so a perplexity gets the interval of its paired change."""
        quality, loss = result["quality"], result["versus"] and result["versus"]["loss"]
        if not is_text:
            return quality
        if not loss or loss["low"] is None or loss["high"] is None:
            return {**quality, "low": None, "high": None}
        exact = quality["value"] / (1 + loss["value"])
        return {**quality, "low": exact * (1 + loss["low"]), "high": exact * (1 + loss["high"])}

    def points(group: list[KvResult]) -> Json:
        return {"x": list(map(_mib, group)), "y": [scale * each["quality"]["value"] for each in group]}

    frontier = sorted((result for result in results if result["on_frontier"]), key=_mib)
    line = {"color": GREY, "dash": "dash", "shape": "hv"}
    traces = [{"name": "frontier", "mode": "lines", "line": line, "hoverinfo": "skip", **points(frontier)}]
    for place, (name, group) in enumerate(grouped(results, lambda result: names[result["policy"]]).items()):
        colour, estimates = COLOURS[place % len(COLOURS)], list(map(whiskers, group))
        ends = {
            "array": [each["high"] and scale * (each["high"] - each["value"]) for each in estimates],
            "arrayminus": [
                None if each["low"] is None else scale * (each["value"] - each["low"]) for each in estimates
            ],
        }
        texts = [
            label(
                result["policy"] + " (on the frontier)" * result["on_frontier"],
                f"{number(_mib(result))} MiB, {result['compressed']['ratio']['mean']:.2f}× smaller",
                f"{show(estimate['value'])} ({interval(estimate, show)})",
            )
            for result, estimate in zip(group, estimates, strict=True)
        ]
        traces.append(
            {
                "name": label(group[0]["policy"] if len(group) == 1 else name),
                "mode": "markers",
                "marker": {"color": colour, "symbol": SYMBOLS[place % len(SYMBOLS)], "size": 11},
                "error_y": {**ends, "color": colour, "thickness": 1},
                **points(group),
                **tooltips(texts),
            }
        )
    values = [result["quality"]["value"] for result in results]
    y_axis = axis("score (higher is better)", range=[-4, 104])
    if is_text:
        y_axis = (log_axis if max(values) > 10 * min(values) else axis)("perplexity (lower is better)")
    layout = {"xaxis": axis("KV cache, MiB", rangemode="tozero"), "yaxis": y_axis, "showlegend": True}
    return View(task, traces, layout, 420)


def _grid(task: str, results: list[KvResult]) -> View:
    """All policies in one map, so that `none` is always in sight."""
    rows = sorted({(cell["length"], place) for place, result in enumerate(results) for cell in result["cells"]})
    depths = sorted({cell["depth"] for result in results for cell in result["cells"]})
    cells = {
        (cell["length"], place, cell["depth"]): cell for place, each in enumerate(results) for cell in each["cells"]
    }
    lost = {
        (length, depth)
        for (length, place, depth), cell in cells.items()
        if results[place]["policy"] == BASELINE and cell["score"] == 0
    }
    titles = [f"{length:,} tokens · {results[place]['policy']}" for length, place in rows]
    table = [[cells.get((*row, depth)) for depth in depths] for row in rows]
    marks = [
        [
            ("({:.0f})" if (c["length"], c["depth"]) in lost else "{:.0f}").format(100 * c["score"]) if c else ""
            for c in row
        ]
        for row in table
    ]
    texts = [
        [label(title, f"depth {c['depth']}%, {counted(c['samples'], 'sample')}") if c else "" for c in row]
        for title, row in zip(titles, table, strict=True)
    ]
    trace = {
        "type": "heatmap",
        "x": [f"{depth}%" for depth in depths],
        "z": [[cell and 100 * cell["score"] for cell in row] for row in table],
        **{"zmin": 0, "zmax": 100, "colorscale": _SCORE_COLOURS, "showscale": False, "xgap": 2, "ygap": 2},
        **{"text": marks, "texttemplate": "%{text}"},
        **tooltips(texts),
    }
    layout = {"xaxis": axis("the needle's depth", type="category", showgrid=False), "yaxis": rows_axis(titles)}
    return View(task, [trace], layout, 80 + 24 * len(rows))
