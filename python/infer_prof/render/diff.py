"""The page of `diff`."""

import math
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import overview, widgets
from infer_prof.render.text import ABSENT, counted, duration, interval, joined, percent
from infer_prof.reports import stats
from infer_prof.reports.changes import has_failed, undecided
from infer_prof.reports.figures import Estimate
from infer_prof.reports.schema import PHASES, Change, Diff, Pair, ReportData, Side

_METRIC_TITLES = {"ttft_s": "TTFT", "tpot_s": "TPOT", "latency_s": "latency"}
_STYLES = {"slower": "bold red", "faster": "bold green"}
_SHOWN_SHARE = 0.01
_NAMED_CHANGES = 5


def page(data: ReportData) -> Iterator[RenderableType]:
    diff = data["diff"]
    yield overview.title(data)
    yield widgets.facts(
        [
            ("Old", _side(diff["old"])),
            ("New", _side(diff["new"])),
            *_allowances(diff),
        ]
    )
    for pair in diff["pairs"]:
        yield from _tables(pair)
    yield widgets.heading("Verdict")
    yield from _verdict(diff)


def _allowances(diff: Diff) -> Iterator[tuple[str, str]]:
    metrics = [change for pair in diff["pairs"] for change in pair["changes"] if change["scope"] == "metric"]
    noises = sorted(change.get("noise", diff["noise"]) for change in metrics) or [diff["noise"]]
    noise = " to ".join(dict.fromkeys(map(percent, (noises[0], noises[-1]))))
    yield "Noise", f"{noise} between processes, on top of the spread of the samples"
    if drifts := [drift for change in metrics for drift in change.get("drifts", [])]:
        yield "Drift", f"the machine's ceilings moved by up to {_signed(math.expm1(-max(drifts, key=abs)))}"


def _side(side: Side) -> str:
    return joined(side["name"], side["kind"], side["created"], side["version"], (side["commit"] or "")[:12])


def _signed(share: float) -> str:
    return percent(round(share, 2) + 0.0, 0, signed=True)  # Adding zero turns -0 into +0.


def _estimate(estimate: Estimate | None) -> str:
    return ABSENT if estimate is None else f"{_signed(estimate['value'])} ({interval(estimate, _signed)})"


def _table(first: str, changes: list[Change]) -> RenderableType:
    has_peers = any(change["relative"] for change in changes)
    table = widgets.table(first, ">old", ">new", ">change", *([">against peers"] if has_peers else []), "")
    for change in changes:
        verdict = change["verdict"]
        table.add_row(
            _METRIC_TITLES.get(change["name"], change["name"]).replace("+", " +"),
            duration(change["old_s"]),
            duration(change["new_s"]),
            _estimate(change["change"]),
            *([_estimate(change["relative"])] if has_peers else []),
            Text("" if verdict == "same" else verdict, style=_STYLES.get(verdict, "")),
        )
    return table


def _tables(pair: Pair) -> Iterator[RenderableType]:
    def of(scope: str, phase: str | None) -> list[Change]:
        return [change for change in pair["changes"] if (change["scope"], change["phase"]) == (scope, phase)]

    yield widgets.heading("Speed", pair["label"])
    yield _table("time", of("metric", None))
    for phase in PHASES:
        if components := sorted(of("component", phase), key=lambda change: -change["new_s"]):
            shown = [each for each in components if (each["share"] or 0) >= _SHOWN_SHARE or each["verdict"] in _STYLES]
            yield widgets.heading(f"{phase.capitalize()} by component", f"those of {percent(_SHOWN_SHARE, 0)} or more")
            yield _table("component", shown)
        if layers := of("layer", phase):
            changed = [layer for layer in layers if layer["verdict"] in _STYLES]
            yield widgets.note(f"{len(changed)} of {counted(len(layers), 'layer')} changed beyond noise.")
            if changed:
                yield _table("layer", changed)


def _named(change: Change) -> str:
    name = " ".join(filter(None, (change["phase"], _METRIC_TITLES.get(change["name"], change["name"]))))
    if change["relative"] and not stats.differs(change["change"], 0):
        return f"{name} {_signed(change['relative']['value'])} against its peers"
    return f"{name} {_signed(change['change']['value'])}"


def _listed(changes: list[Change]) -> str:
    """Metrics, then components, then layers, each by the time that moved."""
    scopes = ("metric", "component", "layer")
    ranked = sorted(changes, key=lambda each: (scopes.index(each["scope"]), -abs(each["new_s"] - each["old_s"])))
    rest = len(ranked) - _NAMED_CHANGES
    return ", ".join(map(_named, ranked[:_NAMED_CHANGES])) + (f" and {rest} more" if rest > 0 else "")


def _verdict(diff: Diff) -> Iterator[RenderableType]:
    for pair in diff["pairs"]:
        owner = f"{pair['label']}: " if len(diff["pairs"]) > 1 else ""
        verdicts = {change["verdict"] for change in pair["changes"]}
        for verdict, style in _STYLES.items():
            if changes := [change for change in pair["changes"] if change["verdict"] == verdict]:
                yield Text.assemble(owner, (f"{verdict.capitalize()}: ", style), f"{_listed(changes)}.")
        metrics = [change for change in pair["changes"] if change["scope"] == "metric"]
        if unknown := [change for change in metrics if change["verdict"] == "unknown"]:
            yield Text(f"{owner}Can't tell: {_left_open(unknown)}", style="yellow")
        elif not verdicts & _STYLES.keys():
            yield Text(f"{owner}No change is beyond noise.")
    for title in diff["broken"]:
        yield Text(f"{title} ran in OLD, and failed in NEW.", style="bold red")
    if diff["fail_above"] is not None:
        yield from _gate(diff, f"{100 * diff['fail_above']:g}%")


def _left_open(metrics: list[Change]) -> str:
    if any(change["change"]["high"] is None for change in metrics):
        return "there are too few repeats."
    mosts = (f"{_METRIC_TITLES[change['name']]} {_signed(change['most'] or 0)}" for change in metrics)
    return f"the samples leave open up to {', '.join(mosts)}. Measure again on a quieter machine, with more repeats."


def _gate(diff: Diff, limit: str) -> Iterator[RenderableType]:
    changes = [change for pair in diff["pairs"] for change in pair["changes"]]
    if failing := [change for change in changes if change["fails"]]:
        yield Text(f"Failed, on a real slow-down of over {limit}: {_listed(failing)}.", style="bold red")
    elif metrics := undecided(diff):
        yield Text(f"Failed, since a slow-down of over {limit} is not ruled out: {_left_open(metrics)}", "bold red")
    for message in diff.get("uncompared", []):
        yield Text(f"Failed, since not all was compared. {message}", style="bold red")
    if not has_failed(diff):
        mosts = [most for change in changes if (most := change.get("most")) is not None]
        bound = f" The samples rule out more than {_signed(max(mosts))}." if mosts else ""
        yield Text(f"Passed: no real slow-down of over {limit}.{bound}", style="bold green")
