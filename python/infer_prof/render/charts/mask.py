"""The charts of a `mask` report."""

from collections.abc import Callable, Iterator

from infer_prof.render.charts.figure import COLOURS, GREY, SYMBOLS, Chart, Json, View, axis, label, log_axis, tooltips
from infer_prof.render.mask import RULES
from infer_prof.render.text import duration, percent, size
from infer_prof.reports.mask_schema import MaskCell, MaskGeneration, MaskGrid
from infer_prof.reports.schema import ReportData


def charts(data: ReportData) -> Iterator[Chart]:
    if grid := data["mask"]["grid"]:
        yield Chart("A mask step", "dotted: its floor", _by_batch(grid, lambda cell: cell["step_s"], "µs a step", True))
        yield Chart("Fused with argmax", "", _by_batch(grid, lambda cell: cell["argmax_row_s"], "µs a row", False))
        yield from _scaling(grid)
    if generation := data["mask"]["generation"]:
        yield from _outcomes(generation)


def _line(name: str, place: int, x: list[int], y: list[float], texts: list[str]) -> Json:
    colour = COLOURS[place % len(COLOURS)]
    return {
        "name": label(name),
        "mode": "lines+markers",
        "x": x,
        "y": y,
        "line": {"color": colour},
        "marker": {"color": colour, "symbol": SYMBOLS[place % len(SYMBOLS)], "size": 8},
        **tooltips([label(f"{name}, {text}") for text in texts]),
    }


def _by_batch(grid: MaskGrid, seconds_of: Callable[[MaskCell], float], unit: str, has_floor: bool) -> list[View]:
    def line(name: str, place: int, cells: list[MaskCell], figure: Callable[[MaskCell], float]) -> Json:
        texts = [f"batch {cell['batch']}: {duration(figure(cell))}" for cell in cells]
        return _line(name, place, [cell["batch"] for cell in cells], [figure(cell) * 1e6 for cell in cells], texts)

    views = []
    for vocab_size in sorted({cell["vocab_size"] for cell in grid["cells"]}, reverse=True):
        cells = [cell for cell in grid["cells"] if cell["vocab_size"] == vocab_size]
        traces = []
        for place, name in enumerate(dict.fromkeys(cell["name"] for cell in cells)):
            own = [cell for cell in cells if cell["name"] == name]
            traces.append(line(name, place, own, seconds_of) | {"legendgroup": str(place)})
            if has_floor:
                floor = line(f"{name} floor", place, own, lambda cell: cell["floor_s"])
                floor["line"]["dash"] = "dot"
                traces.append(floor | {"mode": "lines", "legendgroup": str(place), "showlegend": False})
        batches = sorted({cell["batch"] for cell in cells})
        ends = {"x": [batches[0], batches[-1]], "y": [grid["target_s"] * 1e6] * 2}
        traces.append({"name": "target", "mode": "lines", "line": {"color": GREY, "dash": "dash"}, **ends})
        y_axis = log_axis(unit) if has_floor else axis(unit, rangemode="tozero")
        layout = {"xaxis": log_axis("batch", tickvals=batches), "yaxis": y_axis, "showlegend": True}
        views.append(View(f"{vocab_size:,} tokens", traces, layout))
    return views


def _scaling(grid: MaskGrid) -> Iterator[Chart]:
    builds = grid["scaling"]
    states = [build["states"] for build in builds]
    texts = [f"{each['states']:,} states: {duration(each['seconds'])}, {size(each['peak_bytes'])}" for each in builds]
    for title, unit, values in (
        ("Time to build", "ms", [build["seconds"] * 1e3 for build in builds]),
        ("Memory to build", "kB, at most", [build["peak_bytes"] / 1e3 for build in builds]),
    ):
        view = View(
            "",
            [_line("sparse", 0, states, values, texts)],
            {"xaxis": log_axis("states"), "yaxis": axis(unit, rangemode="tozero")},
        )
        yield Chart(title, "a sparse automaton", [view] if builds else [])


def _outcomes(generation: MaskGeneration) -> Iterator[Chart]:
    bars, points = [], []
    for place, rule in enumerate(generation["rules"]):
        name, shares = RULES.get(rule["name"], rule["name"]), [rule["complete"], rule["valid"]]
        bars.append(
            {
                "type": "bar",
                "name": label(name),
                "x": ["complete", "valid"],
                "y": shares,
                "text": [percent(share, 0) for share in shares],
                "textposition": "outside",
                "marker": {"color": COLOURS[place]},
                **tooltips([label(f"{name}: {percent(share, 0)} of {rule['outputs']}") for share in shares]),
            }
        )
        outputs = (output for output in generation["outputs"] if output["rule"] == rule["name"])
        steps = [step for output in outputs for step in enumerate(output["mask_samples"], 2)]
        texts = [f"token {token}: {duration(seconds)}" for token, seconds in steps]
        trace = _line(name, place, [token for token, _ in steps], [seconds * 1e6 for _, seconds in steps], texts)
        points += [trace | {"mode": "markers", "opacity": 0.6}] if steps else []
    layout = {"yaxis": axis("of the outputs", tickformat=".0%", range=[0, 1.1]), "showlegend": True}
    yield Chart("Outputs within the budget", "", [View("", bars, layout)])
    layout = {"xaxis": axis("token"), "yaxis": log_axis("µs"), "showlegend": True}
    yield Chart("The mask's time in each step", "slow ones build a mask", [View("", points, layout)] if points else [])
