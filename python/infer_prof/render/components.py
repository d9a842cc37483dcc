"""Time by component and by layer: one run against the ceilings, or several runtimes against each other."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import widgets
from infer_prof.render.text import ABSENT, duration, joined, number, percent
from infer_prof.reports import breakdown, names, stats
from infer_prof.reports.metrics import PHASE_METRICS
from infer_prof.reports.schema import COMPONENTS, PHASES, Comparison, Phase, ReportData, Run

_PASSES = {"prefill": "the whole prompt", "decode": "one token"}
_RUNS_IN_A_TABLE = 3
_EXPLAINED_SHARE = 0.8
_MOST_EXPLANATIONS = 4
_REAL_SHARE = 0.7


def efficiency_cell(efficiency: float | None) -> Text:
    style = "" if efficiency is None else "magenta" if efficiency > 1.05 else "green" if efficiency >= 0.7 else ""
    return Text(percent(efficiency, 0), style=style)


def _phases(run: Run) -> dict[str, Phase]:
    return run["phases"] or {}


def section(data: ReportData, indices: list[int]) -> Iterator[RenderableType]:
    """For runs of one workload that have phases."""
    runs = data["runs"]
    detail = names.workload(runs, indices[0]) or None
    for phase in PHASES:
        timed = [index for index in indices if phase in _phases(runs[index])]
        if len(timed) == 1:
            owner = names.short(runs, timed[0]) if len({run["label"] for run in runs}) > 1 else None
            yield widgets.heading(f"{phase.capitalize()} by component", joined(owner, detail, _PASSES[phase]))
            yield from _against_ceilings(runs[timed[0]], phase)
        elif timed:
            yield widgets.heading(f"{phase.capitalize()} by component", joined(detail, _PASSES[phase]))
            for first in range(0, len(timed), _RUNS_IN_A_TABLE):
                yield _by_runtime(runs, timed[first : first + _RUNS_IN_A_TABLE], phase)
            for each in data["comparisons"]:
                if each["run"] in timed and phase in each["differences"]:
                    yield Text.assemble("\n", _explanation(runs, each, phase))
    yield from _layers(data, indices)


def _against_ceilings(run: Run, name: str) -> Iterator[RenderableType]:
    phase = _phases(run)[name]
    rows = breakdown.by_component(phase, run["fused"])
    has_work = any(row["bytes"] for row in rows)
    table = widgets.table("component", ">time", ">share", "", *(">GB/s", ">GFLOP/s", "bound", ">ceiling") * has_work)

    def add(label: str, row: dict[str, Any], bar: Text, style: str = "") -> None:
        work = (number(row["gb_s"]), number(row["gflop_s"]), row["bound"] or ABSENT, efficiency_cell(row["efficiency"]))
        table.add_row(label, duration(row["seconds"]), percent(row["share"]), bar, *work * has_work, style=style)

    for row in rows:
        add(row["component"] + "*" * bool(row["fused"]), row, widgets.bar(row["share"], 10))
    add("total", breakdown.totals(phase["spans"], phase), Text(), "bold")
    yield table
    if fused := [f"{row['component']} includes {' and '.join(row['fused'])}" for row in rows if row["fused"]]:
        yield widgets.note(f"* Fused: {'; '.join(fused)}.")


def _by_runtime(runs: list[Run], indices: list[int], name: str) -> RenderableType:
    phases = [_phases(runs[index])[name] for index in indices]
    columns = [{row["component"]: row for row in breakdown.by_component(phase, {})} for phase in phases]
    present = dict.fromkeys(component for column in columns for component in column)
    order = [component for component in dict.fromkeys([*COMPONENTS[:-1], *present]) if component in present]
    table = widgets.table("component", *(head for index in indices for head in (f">{names.short(runs, index)}", ">")))

    def cells(run: Run, column: dict[str, dict[str, Any]], component: str) -> tuple[str, str]:
        if row := column.get(component):
            return duration(row["seconds"]), percent(row["share"], 0)
        return (f"in {run['fused'][component]}" if component in run["fused"] else ABSENT), ""

    def add(label: str, pairs: Iterable[tuple[str, str]], style: str = "") -> None:
        table.add_row(label, *(cell for time, share in pairs for cell in (time, Text(share, "dim"))), style=style)

    for component in sorted(order, key=lambda component: component == "other"):
        add(component, (cells(runs[index], column, component) for index, column in zip(indices, columns, strict=True)))
    overheads = (phase["overhead"] for phase in phases)
    plain = (runs[index]["metrics"][PHASE_METRICS[name]] for index in indices)
    add("instrumented", ((duration(phase["seconds"]), "") for phase in phases), "bold")
    add("overhead", ((percent(each["value"] if each else None, signed=True), "") for each in overheads))
    add("plain total", ((duration(metric["mean"] if metric else None), "") for metric in plain), "bold")
    return table


def _explanation(runs: list[Run], comparison: Comparison, name: str) -> str:
    sides = (comparison["run"], comparison["baseline"])
    ours, theirs = (_phases(runs[index])[name] for index in sides)
    our_name, their_name = (names.short(runs, index) for index in sides)
    gap_s = ours["seconds"] - theirs["seconds"]
    if not gap_s:
        return f"{our_name} and {their_name} take the same time."

    def more(seconds: float) -> str:
        return f"{duration(abs(seconds))} {'more' if seconds > 0 else 'less'}"

    causes: list[str] = []
    explained = 0.0
    for difference in comparison["differences"][name]:
        share = difference["share"] or 0.0
        if share > 0 and explained < _EXPLAINED_SHARE and len(causes) < _MOST_EXPLANATIONS:
            explained += share
            causes.append(f"{' + '.join(difference['components'])} ({duration(abs(difference['seconds']['value']))})")
    text = f"With instruments, {our_name} takes {more(gap_s)} than {their_name}, above all in {', '.join(causes)}."
    if not stats.differs(stats.ratio(ours["samples"], theirs["samples"]), 1.0):
        return f"{text} These repeats can't tell that from noise."
    our_plain, their_plain = (runs[index]["metrics"][PHASE_METRICS[name]] for index in sides)
    if our_plain and their_plain and (plain_gap_s := our_plain["mean"] - their_plain["mean"]) / gap_s < _REAL_SHARE:
        return f"{text} Much of that is the instruments' own cost: without them it takes {more(plain_gap_s)}."
    return text


def _layers(data: ReportData, indices: list[int]) -> Iterator[RenderableType]:
    runs = data["runs"]
    last = "decode" if all("decode" in _phases(runs[index]) for index in indices) else "prefill"
    if len(indices) == 1:
        phases = _phases(runs[indices[0]])
        detail = f"bars show {last}"
    else:
        phases = {names.short(runs, index): _phases(runs[index])[last] for index in indices}
        detail = last
    columns = [{row["layer"]: row for row in breakdown.by_layer(phase, data["model"])} for phase in phases.values()]
    layers = {layer: row for column in columns for layer, row in column.items()}
    if not layers:
        return
    has_bars, is_mixed = len(indices) == 1, any(row["attention"] == "sliding" for row in layers.values())
    longest_s = max((row["seconds"] for row in columns[-1].values()), default=0.0)
    table = widgets.table(">layer", "attention", "KV", *(f">{title}" for title in phases), *[""] * has_bars)
    for layer, row in sorted(layers.items()):
        source = row["kv_source"]
        kv = ABSENT if row["attention"] is None else "own" if source is None else f"KV←L{source}"
        times = (duration(column[layer]["seconds"] if layer in column else None) for column in columns)
        style = "magenta" if is_mixed and row["attention"] == "global" else "cyan"
        bar = widgets.bar(row["seconds"] / longest_s if longest_s else 0.0, 28, style)
        table.add_row(f"L{layer}", row["attention"] or ABSENT, kv, *times, *[bar] * has_bars)
    yield widgets.heading("Layers", detail)
    yield table
